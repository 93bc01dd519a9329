import shutil
from pathlib import Path

import pytest

from kettle.authoring.export.candidates import find_candidates

RUN = Path(__file__).parents[1] / "fixtures" / "run_v1"


def test_an_unreadable_log_is_named_and_the_others_are_exported(tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run")
    (broken := run / "episodes" / "broken").mkdir()
    (broken / "events.jsonl").write_text("not an event\n")

    with pytest.warns(UserWarning, match="broken/events.jsonl"):
        found = find_candidates(run, None)
    assert found == find_candidates(RUN, None) and any(found.values())
