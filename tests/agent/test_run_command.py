"""`kettle run`, as a process."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.episodes import FIXED, PROBLEM, SLOW, all_text, only_log
from support.model_server import KEY, ModelServer, Silence, Status
from support.model_wire import Chat, Messages, Say, call

COMMAND = [sys.executable, "-m", "kettle", "run", "--device", "cpu"]
NASTY = "\x1b]0;title\x07[bold]x[/oops]"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """An empty folder with a problem in it."""
    monkeypatch.chdir(tmp_path)
    Path("sum.py").write_text(PROBLEM.source)


def against(server, *options):
    return [
        *COMMAND,
        "sum.py",
        "--model",
        server.spec,
        "--base-url",
        server.url,
        "--tools",
        "popcorn",
        *options,
    ]


def finish(command):
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_it_shows_progress_and_ends_with_a_table_and_the_report():
    done = finish([*COMMAND, "collectives/masked_sum", "--model", "shipped", "--tools", "single"])

    assert done.returncode == 0, done.stderr
    assert "submit_kernel ok" in done.stderr and "\x1b" not in done.stderr + done.stdout
    assert "shipped (no language model)" in done.stdout
    row, best = [line.split() for line in done.stdout.splitlines() if "masked_sum" in line]
    assert best[:2] == ["Best", "kernel"] and "ModelNew" in Path(best[-1]).read_text()
    assert row[1] == "correct" and row[2].endswith("×")
    report = Path(done.stdout.splitlines()[-1].removeprefix("Report: "))
    assert report.parts[0] == "runs" and "masked_sum" in report.read_text()


def test_json_is_all_of_stdout_and_a_providers_fault_is_status_3():
    Path("old.py").write_text(f"Mine:\n```python\n{SLOW}```\n")
    script = [Say(text=NASTY), call("submit_kernel", FIXED), Status(500)]
    options = ["--prices", "input=2,output=10", "--start-from", "old.py", "--source-gpu", "Old 7"]
    with ModelServer(Messages, script) as server:
        done = finish(
            against(
                server, "sum.py", "--json", "--max-retries", "0", *options, "--concurrency", "1"
            )
        )

    assert done.returncode == 3, done.stderr
    document = json.loads(done.stdout)
    graded, failed = document["episodes"]
    assert graded["result"]["timing"]["start"]["speedup"] > 1 and "Old 7" in server.told(0)[0]
    assert "Mine:" not in server.told(0)[0]
    assert graded["totals"]["cost_usd"] == pytest.approx(0.005) and graded["totals"]["device_s"] > 0
    assert Path(graded["solution"]).read_text() == FIXED and Path(document["report"]).is_file()
    assert (failed["ending"], failed["result"]) == ("provider_error", None)
    assert "[bold]x[/oops]" in done.stderr and "\x1b" not in done.stderr


def test_a_wrong_key_is_status_2_and_is_shown_nowhere(tmp_path):
    with ModelServer(Chat, [Status(401, f"Bad key {KEY}")]) as server:
        done = finish(against(server, "--key-variable", "OPENAI_API_KEY"))

    assert done.returncode == 2 and "OPENAI_API_KEY" in done.stderr
    assert KEY not in done.stdout + done.stderr + all_text(tmp_path)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--max-turns", "0"], "max_turns"),
        (["--episode-timeout", "nan"], "episode_timeout"),
        (["--extra-body", "[1]"], "JSON object"),
        (["--prices", "input=1"], "prices.output is missing"),
        (["--source-gpu", "A100"], "needs --start-from"),
        (["absent.py"], "absent.py"),
    ],
)
def test_bad_usage_is_status_2_and_leaves_nothing(options, words):
    done = finish([*COMMAND, "sum.py", "--model", "shipped", *options])

    assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr
    assert not Path("runs").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_on_a_terminal_keeps_its_log_and_report(number):
    terminal, child_end = pty.openpty()
    shown, deadline = b"", time.monotonic() + 120
    with (
        ModelServer(Chat, [Say(text=NASTY), Silence()]) as server,
        subprocess.Popen(
            against(server, "--out", "out"),
            stdout=child_end,
            stderr=child_end,
            env={**os.environ, "TERM": "xterm"},
            # A test run in the background would pass on its ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
    ):
        has_signalled = False
        while process.poll() is None and time.monotonic() < deadline:
            if select.select([terminal], [], [], 0.1)[0]:
                shown += os.read(terminal, 65536)
            if b"turn 2: waiting" in shown and not has_signalled:
                process.send_signal(number)
                has_signalled = True
        process.kill()
    os.close(terminal)
    os.close(child_end)

    assert process.returncode == 130, shown
    assert b"\x1b]0;" not in shown and b"\x1b[?25h" in shown  # the cursor is back
    assert only_log(Path("out"))[-1].ending == "interrupted"
    assert Path("out/report/index.html").is_file()
