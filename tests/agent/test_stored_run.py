"""A run folder of format version 1 stays readable. Never regenerate it to make this pass."""

import shutil
from pathlib import Path
from typing import get_args

import pytest

from kettle.common.errors import UsageError
from kettle.records.events import ContextTrimmed, EpisodeResumed, Event
from kettle.report.site import write_report
from kettle.runs.events_file import read_events
from kettle.runs.folder import RunFolder
from kettle.runs.run_file import Run

RUN = Path(__file__).parents[1] / "fixtures" / "run_v1"


def test_it_opens_and_holds_every_kind_of_event():
    run = Run.model_validate_json((RUN / "run.json").read_bytes())
    (log,) = RunFolder(RUN).logs()
    events = read_events(log)

    assert set(map(type, events)) | {EpisodeResumed, ContextTrimmed} == set(
        get_args(get_args(Event)[0])
    )
    assert (run.format_version, run.model) == (1, events[0].model)
    assert events[-1].result.timing.speedup > 0
    assert events[-1].solution == (log.parent / "solution.py").read_text()


def test_a_gpus_records_open_and_reach_the_page(tmp_path):
    run = RUN.with_name("run_v1_gpu")
    (log,) = RunFolder(run).logs()
    outcomes = {e.outcome.kind: e.outcome for e in read_events(log) if getattr(e, "outcome", None)}

    assert set(outcomes) == {"compilation", "profile", "disassembly", "result"}
    assert outcomes["profile"].kernels[0].counters.stalls[0].reason == "long_scoreboard"
    write_report([run], tmp_path)
    pages = "".join(page.read_text() for page in tmp_path.rglob("*.html"))
    assert "long scoreboard" in pages and "1,663" in pages  # the reference's millijoules


def test_it_gives_a_report(tmp_path):
    assert "masked_sum" in write_report([RUN], tmp_path).read_text()


def test_a_torn_last_line_is_harmless_and_a_bad_whole_one_is_named(tmp_path):
    (log,) = RunFolder(shutil.copytree(RUN, tmp_path / "run")).logs()
    whole, events = log.read_bytes(), read_events(log)

    log.write_bytes(whole[:-20])
    assert read_events(log) == events[:-1]
    log.write_bytes(whole[:-20] + b"\n")
    with pytest.raises(UsageError, match=f"line {len(events)}"):
        read_events(log)
