"""`tune_kernel` and `kettle tune`."""

import asyncio
import json
import subprocess
import sys

import pytest
from support.episodes import PROBLEM, play
from support.model_wire import Chat, Say, edit
from support.paper_judge import PaperJudge

from kettle.common.units import duration
from kettle.executor.grader import Grader
from kettle.problems.catalog import find_problem, shipped_solution
from kettle.records.events import ToolFinished
from kettle.records.job import Settings
from kettle.tools.table import call_tool
from kettle.tools.workbench import Workbench


class TimesByName(PaperJudge):
    """T20_0 takes 20 μs, and is wrong when it is graded again."""

    async def submit(self, job, progress=None):
        source = job.solution.replace("= T", "= ").replace("_", " ").replace("S U", "S_U")
        return await super().submit(job.model_copy(update={"solution": source}), progress)


def tuning(*values, source="TIMES_US = 100\n"):
    return {"kernel_code": source, "constants": [{"name": "TIMES_US", "values": values}]}


def tuned(arguments, judge=None, settings=None, **bench):
    bench = Workbench(Grader(judge or TimesByName()), PROBLEM, settings or Settings(), **bench)
    return asyncio.run(call_tool(bench, "tune_kernel", arguments))


def test_the_fastest_that_passes_twice_wins_and_is_the_episodes_best(tmp_path):
    script = [
        Say(calls=(("tune_kernel", tuning(200, 0, "T20_0", "T40_50")),)),
        edit("benchmark_kernel", "k1", "T40_50", "300"),
    ]
    played = play(TimesByName(), tmp_path, Chat, script, budget={"max_turns": 2}, tools="all")
    answer = played.of(ToolFinished)[0]

    assert answer.ok and (answer.kernel_id, answer.solution) == ("k1", "TIMES_US = T40_50\n")
    assert [each.time_us for each in answer.variants] == [20, 40, 100, 200, None]
    assert answer.outcome.timing.solution.median_us == 50
    assert "TIMES_US=T20_0 then failed on new draws: incorrect" in answer.text
    assert f"{duration(100)}  (as given)" in answer.text
    assert "Against the kernel as given: 2.00× as fast, faster." in answer.text
    assert played.ended.best.solution == answer.solution


def test_only_the_winner_meets_the_other_baselines_and_on_another_seed():
    judge, settings = TimesByName(), Settings(seed=5, baselines=("eager", "compile"))
    tuned(tuning(50, 100), judge, settings)

    seen = [(job.settings.seed, job.settings.baselines) for job in judge.jobs]
    assert seen == [(5, ("eager",)), (5, ("eager",)), (6, ("eager", "compile"))]


def test_a_hidden_speedup_stays_hidden():
    text = tuned(tuning(50), hide_speedup=True).text
    assert "50.0" in text and not any(secret in text for secret in ("777", "7.77", "15.5"))


def test_with_no_passing_variant_the_given_kernels_failure_is_told():
    result = tuned(tuning("T0", source="TIMES_US = 0\n"))
    assert not result.ok and result.solution == "TIMES_US = 0\n"
    assert "As given: incorrect (wrong_output): It is off by one." in result.text


@pytest.mark.parametrize(
    ("arguments", "ok", "words"),
    [
        ({"kernel_code": "A = 1\r\nB = 2\r\n"}, True, "constants are A = 1, B = 2."),
        (tuning(1, source="A = 1"), False, "constants are A = 1. Call it with"),
        (tuning(1, source="A = ("), False, "not valid Python"),
    ],
)
def test_nothing_is_graded_without_a_constant_to_change(arguments, ok, words):
    result = tuned(arguments, judge := TimesByName())
    assert (result.ok, judge.jobs) == (ok, []) and words in result.text


def tune_command(folder, backend, device, *options):
    source = shipped_solution(find_problem("collectives/mean"), backend)
    (folder / "mine.py").write_text(source)
    command = ["tune", "collectives/mean", "mine.py", "--device", device, "--size", "small"]
    return source, subprocess.run(
        [sys.executable, "-m", "kettle", *command, *options],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=400,
    )


@pytest.mark.idle_cores
def test_the_command_drops_what_does_not_build_and_writes_the_winner(tmp_path):
    options = ["--set", "kTile=1, oops", "--out", "best.py", "--json", "--jobs", "1"]
    source, done = tune_command(tmp_path, "cpp", "cpu", *options)

    assert done.returncode == 0, done.stderr
    told = json.loads(done.stdout)
    ranked = [(each["values"]["kTile"], each["verdict"]) for each in told["variants"]]
    assert ranked == [("2048", "correct"), ("1", "correct"), ("oops", "compile_error")]
    assert (tmp_path / "best.py").read_text() == told["solution"] == source


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--set", "kTile"], "--set takes NAME=A,B"),
        (["--set", "kTile=1", "--out", "mine.py"], "Give --overwrite"),
    ],
)
def test_the_command_refuses_a_slip_before_it_grades(tmp_path, options, words):
    source, done = tune_command(tmp_path, "cpp", "cpu", *options)
    assert done.returncode == 2 and words in done.stderr
    assert (tmp_path / "mine.py").read_text() == source
