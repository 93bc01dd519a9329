"""An episode's best kernel, beside the one that it submitted."""

import pytest
from support.episodes import play
from support.model_wire import Chat, call
from support.paper_judge import PaperJudge, kernel

from kettle.authoring.export.candidates import find_candidates
from kettle.records.job import Settings
from kettle.records.result import Result

LUCKY, FLAKY, FAST, PLAIN = kernel(10, 90), kernel(5, 0), kernel(40, 41), kernel(60)


def episode(folder, benchmarked, submitted, judge=None, **plan):
    script = [*(call("benchmark_kernel", s) for s in benchmarked), call("submit_kernel", submitted)]
    return play(judge or PaperJudge(), folder, Chat, script, tools="default", **plan).ended


def test_luck_does_not_pick_the_best_and_the_submission_stays_the_result(tmp_path):
    judge = PaperJudge()
    tried = [LUCKY, kernel(70), FLAKY, FAST]
    ended = episode(tmp_path, tried, PLAIN, judge, settings=Settings(seed=7))

    assert (ended.solution, ended.fallback, ended.result.timing.solution.median_us) == (
        PLAIN,
        False,
        60,
    )
    best = ended.best
    assert (best.solution, best.result.timing.solution.median_us, best.confirmed) == (
        FAST,
        41,
        True,
    )
    assert [(job.solution, job.settings.seed != 7) for job in judge.jobs[5:]] == [
        (FLAKY, True),
        (LUCKY, True),
        (FAST, True),
    ]
    files = {file.name: file.read_text() for file in tmp_path.glob("episodes/*/*.py")}
    assert files == {"solution.py": PLAIN, "best.py": FAST}
    assert find_candidates(tmp_path, None)["masked_sum"][0].solution == FAST


def test_a_submission_that_is_the_fastest_costs_no_further_grading(tmp_path):
    judge = PaperJudge()
    best = episode(tmp_path, [PLAIN, FAST], FAST, judge).best

    assert (best.solution, best.confirmed, len(judge.jobs)) == (FAST, True, 3)


@pytest.mark.parametrize("fallback", [True, False])
def test_a_kernel_that_failed_once_is_not_the_best(tmp_path, fallback):
    ended = episode(tmp_path, [FLAKY, FAST], FLAKY, fallback=fallback)

    assert (ended.best.solution, ended.best.confirmed) == (FAST, fallback)
    assert ended.solution == (FAST if fallback else FLAKY)


def test_a_machine_that_fails_at_the_end_loses_neither_kernel(tmp_path):
    class Failing(PaperJudge):
        async def submit(self, job, progress=None):
            if len(self.jobs) < 2:
                return await super().submit(job)
            return Result(verdict="harness_error", reason="disk_full", message="It is full.")

    ended = episode(tmp_path, [FAST], PLAIN, Failing())

    assert (ended.ending, ended.solution) == ("submitted", PLAIN)
    assert (ended.best.solution, ended.best.confirmed) == (FAST, False)
