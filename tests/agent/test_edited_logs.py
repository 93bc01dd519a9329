"""Logs as editors leave them, and files that users put in a run folder."""

import shutil
from codecs import BOM_UTF8
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kettle.common.errors import UsageError
from kettle.records.events import EpisodeEnded, EpisodeResumed
from kettle.runs.episode_log import EpisodeLog
from kettle.runs.events_file import append_event, read_ends, read_events
from kettle.runs.folder import RunFolder
from kettle.runs.run_file import Run

RUN = Path(__file__).parents[1] / "fixtures" / "run_v1"
(LOG,) = RunFolder(RUN).logs()
EVENTS = read_events(LOG)
BLANKS = st.lists(st.sampled_from([b"", b" \t", b" " * 40_000]), max_size=2)


@given(
    st.sampled_from([b"", BOM_UTF8]),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.tuples(BLANKS, BLANKS, BLANKS),
    st.sampled_from([1, len(EVENTS)]),
    st.lists(st.just(b'{"type": "mod'), max_size=1),
)
def test_what_an_editor_leaves_changes_nothing(tmp_path_factory, bom, end, blanks, count, torn):
    log, events = tmp_path_factory.mktemp("log") / "events.jsonl", EVENTS[:count]
    first, *rest = LOG.read_bytes().splitlines()[:count]
    log.write_bytes(bom + end.join([*blanks[0], first, *blanks[1], *rest, *blanks[2], *torn]))

    assert read_events(log) == events and read_ends(log) == (events[0], events[-1])
    append_event(log, added := EpisodeResumed())
    assert read_events(log) == [*events, added]


@pytest.mark.parametrize("content", [b"my notes", b'{"type": "from_the_future"}'])
def test_what_is_no_torn_event_is_named_even_with_no_line_end(tmp_path, content):
    (tmp_path / "events.jsonl").write_bytes(content)

    for read in (read_events, read_ends):
        with pytest.raises(UsageError, match=r"events\.jsonl"):
            read(tmp_path / "events.jsonl")


def test_an_ending_replaces_only_a_solution_that_kettle_wrote(tmp_path):
    folder = shutil.copytree(LOG.parent, tmp_path / "episode")
    log = EpisodeLog.read(folder / LOG.name)

    def end(solution):
        log.record(EpisodeEnded(ending="machine_error", message="", solution=solution))
        return {file.name: file.read_text() for file in folder.glob("*.py")}

    assert end("new") == {"solution.py": "new"} and end(None) == {}
    (folder / "solution.py").write_text("mine")
    assert end(None) == {"solution.py": "mine"}
    assert end("newer") == {"solution.py": "newer", "solution_yours.py": "mine"}


def test_another_programs_run_file_is_left_alone(tmp_path):
    run = Run.model_validate_json((RUN / "run.json").read_bytes())
    (tmp_path / "run.json").symlink_to("elsewhere")

    for use in (RunFolder.check_unused, lambda folder: folder.join(run)):
        with pytest.raises(UsageError):
            use(RunFolder(tmp_path))
    assert [path.is_symlink() for path in tmp_path.iterdir()] == [True]
