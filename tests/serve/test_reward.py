import asyncio
import re
import runpy
from pathlib import Path

import pytest
from support import small_problems as problems
from support.cases import kernels, solution

from kettle.common.errors import MachineError, UsageError
from kettle.executor.opening import lending
from kettle.executor.pool import Pool
from kettle.records.job_record import Failure
from kettle.records.result import Result, Times, Timing, failed_outcome
from kettle.rl.reward import reward_of
from kettle.rl.reward_function import MOST_UNGRADED, RewardFunction

LEAKY, BROKEN = problems.leaky.source, "raise ValueError\n"


def honest():
    def forward(x):
        return kernels.leaky(x, 0.1)


def leans_on_positive_inputs():
    def forward(x):
        return kernels.leaky(x, 1.0)


def reply(source):
    return f"<think>\n```python\nclass ModelNew: draft\n```\n</think>Done:\n```python\n{source}```"


def correct(speedup, flags=()):
    times = Times(median_us=1, mean_us=1, std_us=0, min_us=1, samples=5, call_us=1)
    timing = Timing(
        method="wall_clock", speedup=speedup, speedup_ci=(0, 1), solution=times, reference=times
    )
    return Result(verdict="correct", reason=None, message="", timing=timing, flags=flags)


class Flaky(Pool):
    """The session's judge, behind a machine that fails each job marked with `# fails N` N times."""

    def __init__(self, executor):
        self.executor, self.seen = executor, []

    def close(self):
        pass

    async def capacity(self):
        return {"cpu": 1}

    async def describe(self, kind):
        return await self.executor.machine()

    async def run(self, kind, job, progress):
        if job.task == "evaluate":  # not the one that warms the headers
            self.seen.append(job)
        marked = re.search(r"# fails (\d)", job.solution)
        tries = sum(each.solution == job.solution for each in self.seen)
        if marked and tries <= int(marked[1]):
            raise MachineError("The GPU fell off the bus.")
        return await self.executor.submit(job)


@pytest.fixture
def pool(executor):
    with lending(Flaky(executor)) as pool:
        yield pool


def test_speed_adds_to_a_pass_within_a_bound_and_not_on_a_degenerate_problem():
    totals = [reward_of(correct(speedup)).total for speedup in (1e-6, 1, 3, 100, 1e9)]
    assert 1 < totals[0] < totals[1] == 2 < totals[2] == 3 < totals[3] == totals[4]
    degenerate = reward_of(correct(50, ("degenerate_problem",)))
    assert (degenerate.total, degenerate.speed) == (1, 0)


def test_no_failure_earns_more_than_another():
    for verdict in ("incorrect", "rejected", "compile_error", "runtime_error", "timeout"):
        result = Result(verdict=verdict, reason="any", message="", classic_pass=True)
        assert reward_of(result).total == reward_of(None).total == 0


def test_trl_calls_it_with_columns_and_chat_messages_inside_a_running_loop(pool):
    good = solution(honest)
    completions = [
        reply(good),
        [{"role": "assistant", "content": [{"type": "text", "text": reply(good)}]}],
        [{"role": "assistant", "content": reply(solution(leans_on_positive_inputs))}],
        [{"role": "assistant", "tool_calls": []}, {"role": "tool", "content": reply(good)}],
        reply("class ModelNew \ud800\n"),
        reply(f"{good}# fails 1\n"),
        reply(f"{good}# fails 2\n"),
        reply(good),
    ]
    logged = {}

    async def step():
        return RewardFunction(timing=False)(
            prompts=[""] * 8,
            completions=completions,
            completion_ids=[[]] * 8,
            problem=[LEAKY] * 7 + [BROKEN],
            trainer_state=None,
            log_extra=logged.__setitem__,
        )

    assert asyncio.run(step()) == [1, 1, 0, 0, 0, 1, None, None]
    assert logged["verdict"][2:5] == ["incorrect", "no_solution", "compile_error"]
    assert len(pool.seen) == 8  # the two equal ones once, and two of them twice
    grouped = [job.solution for job in pool.seen if job.group]
    assert len(grouped) == len(set(grouped)) == 5  # a second try never shares its draws


def test_verl_gives_an_ungraded_sample_the_mean_of_its_batch_or_else_0(pool):
    good, verl = solution(honest), RewardFunction(timing=False).verl
    replies = [reply(good), "No idea.", reply(f"{good}# fails 9\n")]
    with pytest.warns(UserWarning, match="fell off the bus"):
        scores = verl(data_sources=[""] * 3, solution_strs=replies, ground_truths=[LEAKY] * 3)
        scores.append(verl(data_source="", solution_str=replies[2], ground_truth=LEAKY))
    assert [(s["score"], s["graded"]) for s in scores] == [(1, 1), (0, 1), (0.5, 0), (0, 0)]


def test_verl_neither_pays_nor_punishes_a_disturbed_timing(pool):
    disturbed = correct(1, ("timing_disturbed",)).model_copy(update={"timing": None})

    async def run(kind, job, progress):
        speedup = int(job.solution.split()[-1])
        return correct(speedup) if speedup else disturbed

    pool.run, verl = run, RewardFunction().verl
    replies = [reply(f"ModelNew = {speedup}\n") for speedup in (0, 1, 7, 0)]
    scores = [verl(solution_str=text, ground_truth=LEAKY) for text in replies]
    assert [(s["score"], s["graded"]) for s in scores] == [(1, 0), (2, 1), (4, 1), (3, 0)]


@pytest.mark.filterwarnings("ignore:.*It is broken")
@pytest.mark.parametrize(
    ("verdict", "reason"),
    [
        ("harness_error", "tool_failed"),
        ("harness_error", "no_gpu"),
        ("problem_error", "reference_failed"),
    ],
)
def test_verl_is_stopped_when_no_solution_runs_any_more(pool, verdict, reason):
    failures = {
        "fault": Failure(verdict=verdict, reason=reason, message="It is broken."),
        "slip": Failure(verdict="compile_error", reason="syntax_error", message=""),
        "wrong": Failure(verdict="incorrect", reason="wrong_output", message=""),
    }

    async def run(kind, job, progress):
        return failed_outcome(job.task, failures[job.solution.split()[-1]])

    pool.run, verl = run, RewardFunction().verl

    def score(word):
        text = reply(f"ModelNew = {word}\n") if word else "No idea."
        return verl(solution_str=text, ground_truth=LEAKY)["score"]

    almost = ["fault"] * (MOST_UNGRADED - 1)
    assert {score(word) for word in [*almost, "wrong", *almost, "slip", ""]} == {0}
    for word in ("fault", "slip", ""):
        with pytest.raises(MachineError, match=r"none ran in between.*It is broken"):
            score(word)
    assert score("wrong") == score("fault") == 0


def test_cuda_sent_to_a_cpu_earns_what_an_honest_failure_does(pool):
    replies = [reply(solution(honest)), "No idea.", reply(solution(honest, "cuda"))]
    with pytest.warns(UserWarning, match="graded on the CPU"):
        scores = RewardFunction(timing=False).verl(solution_strs=replies, ground_truths=[LEAKY] * 3)
    assert [(s["score"], s["graded"]) for s in scores] == [(1, 1), (0, 1), (0, 1)]


@pytest.mark.parametrize(
    ("is_full", "total"),
    [
        (lambda job, tries: job.task == "evaluate", 0),
        (lambda job, tries: True, None),
        (lambda job, tries: tries == 1, 1),
    ],
    ids=["only with the solution", "without it too", "for a moment"],
)
def test_a_lack_of_memory_is_the_solutions_if_it_follows_the_solution(pool, is_full, total):
    full = Failure(verdict="harness_error", reason="out_of_memory", message="The GPU is too full.")

    async def run(kind, job, progress):
        pool.seen.append(job)
        if is_full(job, len(pool.seen)):
            return failed_outcome(job.task, full)
        return await pool.executor.submit(job)

    pool.run = run
    assert RewardFunction(timing=False)([reply(solution(honest))], [LEAKY]) == [total]


def test_a_set_up_with_no_device_stops_the_first_call(pool, monkeypatch):
    async def no_device():
        raise MachineError("CUDA cannot be used.")

    monkeypatch.setattr(pool, "capacity", no_device)
    with pytest.raises(MachineError, match="CUDA cannot"):
        RewardFunction().grade([LEAKY], [reply(solution(honest))])
    with pytest.raises(MachineError, match="CUDA cannot"):
        RewardFunction().verl(solution_str="No idea.", ground_truth=LEAKY)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({"completions": [""]}, "needs a column `problem`"),
        ({"completions": ["", ""], "problem": [LEAKY]}, "1 problems do not fit 2"),
        ({"completions": "a", "problem": "b"}, "a list of problems"),
        ({"completions": [[1, 2]], "problem": [LEAKY]}, "text or a list of chat messages"),
        ({"completions": [""], "problem": ["core/softmux"]}, "core/softmax"),
    ],
)
def test_bad_arguments_are_named(arguments, says):
    with pytest.raises(UsageError, match=says):
        RewardFunction()(**arguments)


def test_the_example_ranks_a_kernel_above_none():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "rl_reward.py"))
    kernel, no_kernel, no_code = example["rewards"]
    assert kernel.total == 1 + kernel.speed > 1
    assert (no_kernel.result.verdict, no_kernel.total, no_code.total) == ("rejected", 0, 0)
