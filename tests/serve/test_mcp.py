"""`kettle mcp`, as a process, through the official client."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import benchmarks
from support.episodes import FIXED, PROBLEM, SLOW, UNFINISHED, only_log

from kettle.common.errors import UsageError
from kettle.compiler.fast.shared import ONCE
from kettle.records.events import ModelReplied, ToolFinished
from kettle.records.job import Settings
from kettle.records.job_record import Failure
from kettle.records.result import failed_outcome
from kettle.runs.events_file import read_events
from kettle.runs.folder import RunFolder
from kettle.sandbox.policy import left_exposed
from kettle.serve.mcp.session import McpSession
from kettle.tools.table import TOOLS

mcp = pytest.importorskip("mcp")

from kettle.serve.mcp.server import annotations  # noqa: E402

EXAMPLE = Path(__file__).parents[2] / "examples" / "mcp_client.py"
CUDA = FIXED.replace("functions=", "with_cuda=True, functions=")
ENDLESS = "import time\n\ntime.sleep(600)\n"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sum.py").write_text(PROBLEM.source)


async def work(client, layers):
    lines = []

    async def note(count, total, message):
        lines.append(message)

    async def use(name, fails=False, **arguments):
        result = await client.call_tool(name, arguments, progress_callback=note)
        assert result.is_error == fails, result.content[0].text
        return result.content[0].text

    tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    assert list(tools) == ["list_problems", "open_problem", *TOOLS]
    assert "kernel_path" in tools["submit_kernel"].input_schema["properties"]
    assert [name for name in tools if tools[name].annotations.read_only_hint] == ["list_problems"]
    assert tools["submit_kernel"].annotations.destructive_hint is bool(left_exposed(layers))
    assert "collectives/masked_sum" in await use("list_problems")
    assert "absent.py" in await use("open_problem", fails=True, problem="absent.py")
    task = await use("open_problem", problem="sum.py")
    assert PROBLEM.source in task and "as often as you like" in task

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(1):
            await use("compile_kernel", kernel_code=ENDLESS)
    Path("my kernel.py").write_text(FIXED)
    lines.clear()
    first_try = asyncio.create_task(use("submit_kernel", kernel_path="my kernel.py"))
    while "Loading the solution" not in lines and not first_try.done():
        await asyncio.sleep(0.01)
    assert first_try.cancel()
    await asyncio.wait([first_try])
    fast = await use("submit_kernel", kernel_path="my kernel.py")
    assert lines.count("turn 2: submit_kernel") and "turn 3: submit_kernel" not in lines
    assert "Speedup over eager PyTorch" in fast and len(set(lines)) > 3
    assert "Best submission so far: k1" in await use("submit_kernel", kernel_code=SLOW)
    await use("static_check", kernel_id="k2")
    return Path(fast.rpartition("Report: ")[2])


def test_an_agents_work_is_graded_and_logged_even_if_the_server_is_terminated(layers):
    server = mcp.StdioServerParameters(
        command="sh",
        args=[
            "-c",
            'echo $$ > pid; exec "$0" -m kettle mcp --device cpu --out out',
            sys.executable,
        ],
        env=dict(os.environ),
    )

    # The example speaks the newest protocol, and this the older one that most agents use.
    async def session():
        async with asyncio.timeout(400), mcp.Client(server, mode="legacy") as client:
            report = await work(client, layers)
            os.kill(int(Path("pid").read_text()), signal.SIGTERM)
            while only_log(Path("out"))[-1].type != "episode_ended":
                await asyncio.sleep(0.05)
        return report

    report = asyncio.run(session())
    events = only_log(Path("out"))
    assert events[0].model.startswith("mcp/") and events[0].model in report.read_text()
    assert (events[-1].ending, events[-1].solution) == ("submitted", FIXED)
    assert "my kernel.py" not in str([e for e in events if isinstance(e, ModelReplied)])


def test_a_client_that_dies_is_no_bug_of_the_servers():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as nobody:
        done = subprocess.run(
            [sys.executable, "-m", "kettle", "mcp", "--device", "cpu"],
            input='{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n' * 20,
            stdout=nobody,
            stderr=subprocess.PIPE,
            text=True,
            timeout=120,
        )
    assert done.returncode == 0 and "bug" not in done.stderr, done.stderr


@pytest.mark.slow
def test_the_example_runs():
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=400)

    assert done.returncode == 0 and "Speedup over eager PyTorch" in done.stdout, done.stderr
    (run,) = Path("runs").iterdir()
    assert only_log(run)[-1].result.verdict == "correct" and (run / "report/index.html").exists()


def call(session, name, **arguments):
    return asyncio.run(session.call(name, arguments, lambda line: None))


@pytest.fixture
def session(executor):
    return McpSession(executor, Settings(), None, "default", Path("out"))


@pytest.mark.parametrize(
    ("layers", "is_risky"),
    [(["namespaces"], False), (["landlock", "seccomp"], False), (["seccomp"], True), ([], True)],
)
def test_running_code_is_called_harmless_only_where_the_sandbox_holds(layers, is_risky):
    hints = annotations("compile_kernel", layers)
    assert (hints.destructive_hint, hints.open_world_hint) == (is_risky, is_risky)


class Held:
    """A judge whose jobs each report one line, and fail to compile once they are let go."""

    def __init__(self, executor, line):
        self.machine, self.line = executor.machine, line
        self.begun, self.go, self.finished = asyncio.Queue(), asyncio.Event(), []

    async def submit(self, job, progress):
        progress(self.line)
        self.begun.put_nowait(progress)
        await self.go.wait()
        self.finished.append(job.solution)
        failure = Failure(verdict="compile_error", reason="build_failed", message=job.solution)
        return failed_outcome(job.task, failure)


def after_a_cancelled_call(executor, line, then):
    async def play():
        judge = Held(executor, line)
        session = McpSession(judge, Settings(), None, "default", Path("out"))

        def build(code):
            arguments = {"problem": "sum.py", "kernel_code": code}
            return asyncio.create_task(session.call("compile_kernel", arguments, lambda _: None))

        async with asyncio.timeout(120):
            first = build("a = 1")
            progress = await judge.begun.get()
            first.cancel()
            await asyncio.wait([first])
            await then(judge, build, progress)
        return judge.finished

    return asyncio.run(play())


def test_the_answer_to_a_cancelled_call_waits_for_one_retry(executor):
    async def then(judge, build, _):
        judge.go.set()
        while not isinstance(only_log(Path("out"))[-1], ToolFinished):
            await asyncio.sleep(0.01)
        assert "a = 1" in (await build("a = 1")).text and judge.finished == ["a = 1"]
        await build("a = 1")

    assert after_a_cancelled_call(executor, "Timing", then) == ["a = 1", "a = 1"]


@pytest.mark.parametrize(
    ("lines", "finished"),
    [
        (["Timing"], ["b = 2"]),
        ([f"Precompiling{ONCE}"], ["a = 1", "b = 2"]),
        ([f"Precompiling{ONCE}", "Timing"], ["b = 2"]),
    ],
)
def test_another_call_ends_a_cancelled_one_but_not_amid_the_first_build(executor, lines, finished):
    async def then(judge, build, progress):
        other = build("b = 2")
        await asyncio.sleep(0.2)
        for line in lines[1:]:
            progress(line)
        if "a = 1" not in finished:
            await judge.begun.get()
        judge.go.set()
        assert "b = 2" in (await other).text

    assert after_a_cancelled_call(executor, lines[0], then) == finished


def test_a_starting_kernel_loses_its_fence(session):
    Path("start.py").write_text(f"Try this:\n```python\n{FIXED}```\n")
    for _ in range(2):
        assert call(session, "open_problem", problem="sum.py", start_path="start.py").ok
    session.close()
    assert only_log(Path("out"))[0].start.source.strip() == FIXED.strip()


def test_a_call_that_cannot_run_says_why_and_leaves_nothing(session):
    os.mkfifo("pipe.py")
    Path("notes.txt").write_text("x = 1")
    Path("link.py").symlink_to("notes.txt")

    assert call(session, "get_gpu_specs").ok
    assert "open_problem" in call(session, "compile_kernel", kernel_code="x = 1").text
    assert "no tool 'profile_kernel'" in call(session, "profile_kernel").text
    assert "`problem` is missing" in call(session, "open_problem").text
    assert "give one of" in call(session, "static_check", kernel_path="sum.py", kernel_id="k1").text
    for path in ("pipe.py", "notes.txt", "link.py", "absent.py", "nul\0.py"):
        with pytest.raises(UsageError, match=r"not an existing \.py file"):
            call(session, "static_check", kernel_path=path)
    for path in ("notes.txt", "link.py", "pipe.py"):
        for tool, argument in (("open_problem", "problem"), ("list_problems", "path")):
            with pytest.raises(UsageError, match=r"not an existing \.py file"):
                call(session, tool, **{argument: path})
    session.close()
    assert not Path("out").exists()


def test_another_benchmarks_problem_takes_a_folder_as_its_solution(session):
    benchmarks.write(Path(), benchmarks.GPU_MODE | {"mine/submission.py": "custom_kernel = (\n"})
    task = call(session, "open_problem", problem="gap_py/task.yml").text
    assert "def custom_kernel(data):\n    a, b = data\n" in task and "Square the gap" in task
    assert "- test-1: size=7 (not timed)\n- benchmark-1: size=64\n" in task
    assert "syntax_error" in call(session, "static_check", kernel_path="mine").text


def test_each_problem_and_each_session_adds_its_own_episode(session, executor):
    call(session, "submit_kernel", problem="sum.py", kernel_code=UNFINISHED)
    call(session, "open_problem", problem="collectives/logsumexp")
    assert "no kernel 'k1'" in call(session, "static_check", kernel_id="k1").text
    assert "line 1" in call(session, "static_check", problem="sum.py", kernel_id="k1").text
    assert read_events(Path("out/episodes/sum/events.jsonl"))[-1].ending == "submitted"
    session.close()
    later = McpSession(executor, Settings(), None, "default", Path("out"))
    call(later, "open_problem", problem="sum.py")
    later.close()

    endings = {
        log.parent.name: read_events(log)[-1].ending for log in RunFolder(Path("out")).logs()
    }
    assert endings == {"sum": "submitted", "collectives-logsumexp": "gave_up", "sum-2": "gave_up"}


def test_a_backend_binds_only_if_it_was_named(session):
    pytest.importorskip("triton")
    assert (
        "wrong_backend"
        not in call(session, "submit_kernel", problem="sum.py", kernel_code=CUDA).text
    )
    call(session, "open_problem", problem="sum.py", backend="cpp")
    assert "wrong_backend" in call(session, "submit_kernel", kernel_code=CUDA).text
    call(session, "open_problem", problem="sum.py", backend="triton")
    assert "asks for Triton" in call(session, "run_correctness", kernel_code=FIXED).text


def test_a_listed_name_can_be_opened(session):
    Path("bench/level1").mkdir(parents=True)
    Path("bench/level1/7_Sum.py").write_text(PROBLEM.source)

    name = call(session, "list_problems", path="bench").text
    assert PROBLEM.source in call(session, "open_problem", problem=name).text


def test_another_kind_of_run_is_not_added_to(session):
    Path("out").mkdir()
    Path("out/run.json").write_text("{}")

    with pytest.raises(UsageError, match="another kind of run"):
        call(session, "open_problem", problem="sum.py")
