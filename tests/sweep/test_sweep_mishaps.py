"""Sweeps and regrades among the user's files, with damaged logs, a lost terminal or scheduler."""

import os
import pty
import signal
import socket
import subprocess
import threading
from contextlib import suppress

import pytest
from support.dask_cluster import Cluster, running, wait_for
from support.model_server import KEY, Status
from support.model_wire import call
from support.sweeps import (
    LINT,
    REFUSE,
    SUBMIT,
    SweepServer,
    endings,
    in_turn,
    start_kettle,
    write_sweep,
)

from kettle.runs.events_file import read_events
from kettle.runs.folder import RunFolder

HANGS = "import time\ntime.sleep(600)\nclass ModelNew: pass\n"


def test_a_converted_sweep_keeps_the_vendors_key_from_another_server(kettle, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    (problems := tmp_path / "KernelBench" / "level1" / "original").mkdir(parents=True)
    write_sweep(tmp_path, [])
    (tmp_path / "problems" / "level1" / "1_Sum.py").rename(problems / "1_Sum.py")
    with SweepServer(None, probe=lambda model: Status(401)) as server:
        (old := tmp_path / "old.toml").write_text(
            '[run]\nname = "a"\nlevels = [1]\n'
            f'[[models]]\nname = "a"\napi_kind = "openai_chat"\nbase_url = "{server.url}"\n'
        )
        (new := tmp_path / "new.toml").write_text(kettle("sweep", old, "--convert").out)
        assert "key_variable" in kettle("sweep", new, status=2).err
    assert server.keys == {"none"}


def test_edited_logs_are_read_and_an_unreadable_one_is_named_and_kept(kettle, tmp_path):
    run, again = tmp_path / "run", tmp_path / "again"
    with SweepServer(in_turn(LINT, REFUSE)) as server:
        config = write_sweep(tmp_path, [server.entry("a")], 3)
        kettle("sweep", config)
        broken, unfinished, finished = RunFolder(run).logs()
        broken.write_text("junk")
        for log, count in ((unfinished, 2), (finished, None)):
            log.write_bytes(
                b"\xef\xbb\xbf" + b"\r\n \r\n".join(log.read_bytes().splitlines()[:count])
            )
        done = kettle("sweep", config, "--json", status=2)
    assert str(broken) in done.err and done.json["finished"] == 2 and len(server.asked) == 7

    done = kettle("regrade", run, "--out", again, "--json")
    assert str(broken) in done.err and done.json["finished"] == 2
    (also_broken := RunFolder(again).logs()[0]).write_text("junk")
    assert str(also_broken) in kettle("regrade", run, "--out", again, status=2).err
    assert broken.read_text() == also_broken.read_text() == "junk"


def test_the_users_files_in_a_run_folder_stay(kettle, tmp_path):
    (run := tmp_path / "run").mkdir()
    mine = [run / name for name in (".lock", ".lock-holder", ".run.json.draft")]
    for file in mine:
        file.write_text("mine")
    with SweepServer(lambda *_: Status(422)) as server:
        kettle("sweep", write_sweep(tmp_path, [server.entry("a")]), status=3)
        mine += [RunFolder(run).logs()[0].with_name(name) for name in ("notes.txt", "solution.py")]
        for file in mine[-2:]:
            file.write_text("mine")
        # With another budget, the episode begins again.
        config = write_sweep(tmp_path, [server.entry("a")], budget={"max_turns": 2})
        kettle("sweep", config, status=3)
        (page := run / "report" / "index.html").write_text("mine")
        assert str(page) in kettle("sweep", config, status=2).err
    assert len(server.asked) == 2 and {file.read_text() for file in (*mine, page)} == {"mine"}


@pytest.mark.parametrize(
    "how",
    ["run", "nohup", *(pytest.param(how, marks=pytest.mark.slow) for how in ("sweep", "regrade"))],
)
def test_a_terminal_that_hangs_up(tmp_path, how):
    run, release = tmp_path / "run", threading.Event()
    with SweepServer(lambda *_: release.wait(300) and REFUSE) as server:
        config, problems = write_sweep(tmp_path, [server.entry("a")]), tmp_path / "problems"
        (tmp_path / "files").mkdir()
        (tmp_path / "files" / "1_Sum.py").write_text(HANGS)
        arguments = {
            "run": ["run", problems, "--model", "chat/a", "--base-url", server.url],
            "regrade": ["regrade", tmp_path / "files", "--problems", problems],
        }.get(how, ["sweep", config])
        terminal, end = pty.openpty()
        # A session's leader that opens a terminal makes it its own, and is hung up with it.
        trap = 'trap "" HUP; ' if how == "nohup" else ""
        through = ["sh", "-c", f'{trap}exec "$@" <>{os.ttyname(end)} >&0 2>&0', "sh"]
        process = start_kettle(
            *arguments,
            *("--device", "cpu", "--out", run),
            through=["env", "--default-signal=HUP", "TERM=xterm", *through],
        )
        os.set_blocking(terminal, False)

        def has_begun():
            with suppress(BlockingIOError):
                os.read(terminal, 2**16)
            return not running(process) or any(map(read_events, RunFolder(run).logs()))

        try:
            wait_for(has_begun)
            os.close(end)
            os.close(terminal)
            if how == "nohup":
                wait_for(lambda: server.asked or not running(process))
                process.send_signal(signal.SIGHUP)
                release.set()
            status = process.wait(120)
        finally:
            release.set()
            if running(process):
                process.kill()
    ending = read_events(RunFolder(run).logs()[0])[-1].ending
    assert (status, ending) == ((0, "gave_up") if how == "nohup" else (130, "interrupted"))
    assert (run / "report" / "index.html").is_file()


def test_an_absent_scheduler_gets_one_line(tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "1s")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        process = start_kettle(
            "sweep", write_sweep(tmp_path, [{"model": "shipped"}], scheduler=address)
        )
        (line,) = process.communicate(timeout=120)[0].splitlines()
    assert process.returncode == 3 and address in line and "`dask scheduler`" in line


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
@pytest.mark.slow
def test_a_lost_scheduler_stops_a_sweep_that_then_resumes(kettle, tmp_path, monkeypatch, how):
    distributed = pytest.importorskip("distributed")
    (tmp_path / "cluster").mkdir()
    slow = call("submit_kernel", "import time\ntime.sleep(2)\nclass ModelNew: pass\n")
    with (
        Cluster(tmp_path / "cluster") as cluster,
        SweepServer(lambda model, problem, turn: slow if problem == 1 else SUBMIT) as server,
    ):
        cluster.wait_until_joined(cluster.add_worker())
        config = write_sweep(tmp_path, [server.entry("a")], 4, concurrency=2)
        with distributed.Client(cluster.address, set_as_default=False) as client:
            monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "3s")
            process = start_kettle(
                "sweep", config, "--scheduler", cluster.address, stderr=subprocess.PIPE
            )
            wait_for(lambda: any(client.processing().values()) or not running(process))
        cluster.scheduler.send_signal(how)
        *progress, last = process.communicate(timeout=120)[1].splitlines()
        assert process.returncode == 3 and "`dask scheduler`" in last and "again to go on" in last
        assert all(line.startswith((str(tmp_path), "chat-a-", "  ")) for line in progress), progress
        assert kettle("sweep", config, "--json").json["finished"] == 4
    assert {end.ending for end in endings(tmp_path / "run").values()} == {"submitted"}
