"""What the grader tries again, with a scripted executor."""

import asyncio

import pytest
from support import small_problems
from support.event_logs import correct, failed

from kettle.executor.grader import Grader
from kettle.records.job import Job, Settings
from kettle.records.result import Result
from kettle.rl.reward import reward_of

DISTURBED = correct(timing=None, flags=("timing_disturbed",))
BROKEN = failed("harness_error", "machine_fault")


class Scripted:
    def __init__(self, *results):
        self.results, self.jobs = list(results), []

    async def submit(self, job, progress):
        self.jobs.append(job)
        return self.results.pop(0)

    def grade(self, settings=None, **options):
        settings = settings or Settings()
        job = Job(task="evaluate", problem=small_problems.leaky, solution="x", settings=settings)
        result = asyncio.run(Grader(self, **options).run(job, Result))
        assert not self.results
        return result


@pytest.mark.parametrize(
    ("later", "parts"),
    [
        ([correct(250, 750)], (3, 1, 2)),
        ([DISTURBED, DISTURBED], (None, 1, None)),
        ([BROKEN, BROKEN], (None, 1, None)),
        ([failed("incorrect", "wrong_output")], (0, 0, 0)),
    ],
)
def test_a_disturbed_timing_is_repeated_for_a_reward_and_never_guessed(later, parts):
    reward = reward_of(Scripted(DISTURBED, *later).grade(for_rewards=True))
    assert (reward.total, reward.correct, reward.speed) == parts


def test_other_callers_get_a_disturbed_result_as_it_is():
    assert Scripted(DISTURBED).grade() == DISTURBED


def test_a_baseline_gives_way_when_memory_runs_out():
    executor = Scripted(failed("harness_error", "out_of_memory"), correct())
    result = executor.grade(Settings(baselines=("eager", "autotune")))
    assert executor.jobs[-1].settings.baselines == ("eager",)
    assert (result.verdict, result.flags) == ("correct", ("autotune_baseline_failed",))
