"""A function with several sizes and a backward pass, through each way in."""

import asyncio
from pathlib import Path

import pytest
from support.model_wire import call
from support.sweeps import SweepServer, endings, in_turn, write_sweep
from support.training import PROBLEM, RIGHT, WRONG_WHEN_WIDE

from kettle.records.job import Settings
from kettle.records.result import Result, geomean
from kettle.rl.reward_function import RewardFunction
from kettle.runs.episode_log import EpisodeLog
from kettle.runs.folder import RunFolder
from kettle.serve.mcp.session import McpSession

SETTINGS = {"sizes": ["all"], "backward": True, "timing": False}
WRONG = "At size wide: the gradient of inputs[1] is wrong"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gap.py").write_text(PROBLEM)
    Path("right.py").write_text(RIGHT)


def test_a_sweep(kettle, tmp_path):
    with SweepServer(in_turn(call("submit_kernel", WRONG_WHEN_WIDE))) as server:
        kettle("sweep", write_sweep(tmp_path, [server.entry("a")], 1, PROBLEM, settings=SETTINGS))
    (ended,) = endings(tmp_path / "run").values()
    assert ended.result.message.startswith(WRONG)
    system = server.requests[0]["messages"][0]["content"]
    assert "upstream gradient" in system and RIGHT in system


def test_the_reward(pool):
    replies = [f"```python\n{source}```" for source in (RIGHT, WRONG_WHEN_WIDE)]
    reward = RewardFunction(size="all", backward=True, timing=False)
    assert reward(replies, problem=[PROBLEM] * 2) == [1, 0]


def test_mcp(executor):
    session = McpSession(executor, Settings(**SETTINGS), None, "all", Path("out"))

    def use(name, **arguments):
        return asyncio.run(session.call(name, arguments, lambda line: None)).text

    task = use("open_problem", problem="gap.py")
    assert "inputs[1]: float32[4, 24]" in task and "inputsthe" not in task
    assert WRONG in use("submit_kernel", kernel_code=WRONG_WHEN_WIDE)
    profile = use("profile_kernel", kernel_path="right.py")
    assert "gap_backward" in profile and "Fuse" not in profile  # one function for each pass


def assert_timed_at_each_size(result, field):
    if result.lacks_quiet_timing:
        pytest.skip(result.message)
    timings = [each.timing for each in result.workloads]
    assert result.speedup == result.speedup_geomean == geomean(each.speedup for each in timings)
    for timing in timings:
        for times in (timing.solution, timing.reference, getattr(timing, field).times):
            assert times.forward_us > 0
            assert times.forward_us + times.backward_us == pytest.approx(times.median_us)


def test_a_run_from_a_starting_kernel(kettle):
    with SweepServer(in_turn(call("submit_kernel", f"{RIGHT}# mine\n"))) as server:
        model = ["--model", "chat/a", "--base-url", server.url, "--key-variable", "SWEEP_TEST_KEY"]
        options = ["--backward", "--size", "all", "--timed", "all", "--start-from", "right.py"]
        kettle("run", "gap.py", *model, *options, "--tools", "popcorn", "--out", "run")
    (log,) = map(EpisodeLog.read, RunFolder(Path("run")).logs())
    assert_timed_at_each_size(log.result, "start")


@pytest.mark.slow
def test_eval_against_torch_compile(kettle):
    options = ["--backward", "--size", "all", "--timed", "all", "--baseline", "eager,compile"]
    result = Result.model_validate(kettle("eval", "gap.py", "right.py", *options, "--json").json)
    assert_timed_at_each_size(result, "compiled")
