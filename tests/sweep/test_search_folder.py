"""`kettle run` resuming into a folder that someone has been at."""

from codecs import BOM_UTF8

import pytest
from support.episodes import PROBLEM
from support.model_server import ModelServer
from support.model_wire import Chat, call
from support.paper_judge import PaperJudge, kernel

from kettle.executor.opening import lending
from kettle.runs.folder import RunFolder


@pytest.fixture
def run(command, tmp_path):
    def start(*names, status=0):
        for name in names:
            (tmp_path / name).write_text(PROBLEM.source)
        options = ["--model", "chat/a", "--base-url", server.url, "--out", tmp_path / "run"]
        return command("run", *(tmp_path / name for name in names), *options, status=status)

    script = [call("submit_kernel", kernel(400))] * 2
    with ModelServer(Chat(), script) as server, lending(PaperJudge()):
        start("first.py")
        yield start


@pytest.mark.parametrize("line", [0, 1])
def test_an_unreadable_log_is_named_and_the_other_problems_go_on(run, tmp_path, line):
    folder = RunFolder(tmp_path / "run")
    lines = (log := folder.log_path("first")).read_text().splitlines(keepends=True)
    lines[line] = "not an event\n"
    log.write_text("".join(lines))

    assert f"first is held up: {log}" in run("first.py", "second.py", status=2).err
    assert folder.statuses()[0]["second"].outcome == "correct"
    assert log.read_text() == "".join(lines)


def test_a_byte_order_mark_in_the_run_file_changes_nothing(run, tmp_path):
    record = tmp_path / "run" / "run.json"
    record.write_bytes(BOM_UTF8 + record.read_bytes())

    assert "Resuming: 1 of 1" in run("first.py").err


def test_a_page_of_the_users_is_refused_before_any_request(run, tmp_path):
    (page := tmp_path / "run" / "report" / "index.html").write_text("mine")

    assert "kettle did not write" in run("first.py", "second.py", status=2).err
    assert page.read_text() == "mine" and len(RunFolder(tmp_path / "run").logs()) == 1
