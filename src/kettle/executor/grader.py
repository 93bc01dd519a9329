"""The one way to have a job graded: with a typed answer, a second try, and the final blame."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from kettle.backends.table import BACKENDS
from kettle.executor.base import Executor, Progress
from kettle.executor.groups import group_names, side_by_side, terms_key
from kettle.records.baselines import OTHER_BASELINES
from kettle.records.job import Job
from kettle.records.job_record import Failure
from kettle.records.reasons import party_of, row_of
from kettle.records.result import Outcome, Result, failed_outcome

OutcomeT = TypeVar("OutcomeT", bound=Outcome)

_MORE_TIMINGS = 2
_OWN_LACK_OF_MEMORY = Failure(
    verdict="runtime_error",
    reason="out_of_memory",
    message="The solution ran out of memory twice, where the problem's reference did not.",
)


@dataclass(frozen=True)
class Grader:
    executor: Executor
    backend: str | None = None  # what the task asks for, if there is a task
    backend_required: bool = False  # else any that the machine has will do
    # A solution could escape its 0 by making the machine look full, and a pass needs its speed.
    for_rewards: bool = False
    group: str | None = None  # from `group_names`, for a solution that was written by then

    async def run(
        self, job: Job, expected: type[OutcomeT], progress: Progress | None = None
    ) -> OutcomeT:
        if self.backend_required:
            job = job.model_copy(update={"backend": self.backend})
        # Only the first try shares its draws, which a later one has seen.
        first = job.model_copy(update={"group": self.group}) if self.group else job
        outcome = await self.executor.submit(first, progress)
        if (failure := outcome.failure) and row_of(failure).retry:
            if progress:
                progress(f"trying once more after: {failure.message}")
            outcome = await self._retry(job, failure, progress)
        if self.for_rewards:
            outcome = await self._time_again(job, outcome, progress)
        if job.task in ("compile", "evaluate") and (failure := self._off_task(outcome.failure)):
            outcome = failed_outcome(job.task, failure)
        assert isinstance(outcome, expected), "an executor answers with its task's record"
        return outcome

    async def grade_many(
        self, jobs: Sequence[Job], on_result: Callable[[int, Result], None] | None = None
    ) -> list[Result]:
        """One result for each evaluation, in order. `on_result` hears of each as it comes."""
        groups = group_names([terms_key(job.problem, job.settings) for job in jobs])
        results: dict[int, Result] = {}

        async def grade(index: int) -> None:
            results[index] = await replace(self, group=groups[index]).run(jobs[index], Result)
            if on_result:
                on_result(index, results[index])

        tasks = [asyncio.create_task(grade(index)) for index in side_by_side(groups)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return [results[index] for index in range(len(jobs))]

    async def _retry(self, job: Job, first: Failure, progress: Progress | None) -> Outcome:
        problem_fits = False
        if self.for_rewards and job.solution and _blames_memory(first):
            alone = Job(task="check_problem", problem=job.problem, settings=job.settings)
            problem_fits = not (await self.executor.submit(alone, progress)).failure
        if _blames_memory(first):
            outcome = await self._submit_without_baselines(job, progress)
        else:
            outcome = await self.executor.submit(job, progress)
        is_its_own = problem_fits and _blames_memory(outcome.failure)
        return failed_outcome(job.task, _OWN_LACK_OF_MEMORY) if is_its_own else outcome

    async def _submit_without_baselines(self, job: Job, progress: Progress | None) -> Outcome:
        """Each has a copy of the inputs and weights, and must not cost the solution its verdict."""
        dropped = {row.failed_flag for row in OTHER_BASELINES if row.name in job.settings.baselines}
        if dropped:
            settings = job.settings.model_copy(update={"baselines": ("eager",)})
            job = job.model_copy(update={"settings": settings})
        outcome = await self.executor.submit(job, progress)
        if isinstance(outcome, Result) and outcome.timing:
            return outcome.model_copy(update={"flags": tuple(sorted({*outcome.flags, *dropped}))})
        return outcome

    async def _time_again(self, job: Job, outcome: Outcome, progress: Progress | None) -> Outcome:
        """A pass stands if the machine then fails, but not if the solution does."""
        for _ in range(_MORE_TIMINGS):
            if not (isinstance(outcome, Result) and outcome.lacks_quiet_timing):
                break
            again = await self.executor.submit(job, progress)
            outcome = outcome if party_of(again.failure) in ("machine", "problem") else again
        return outcome

    def _off_task(self, failure: Failure | None) -> Failure | None:
        """The machine is not to blame for lacking a backend that the task did not ask for."""
        if not (self.backend and failure and party_of(failure) == "request"):
            return None
        asked = BACKENDS[self.backend]
        if asked.device != "cpu" and failure.reason == asked.missing_reason:
            return None
        message = f"The task asks for the {self.backend} backend. {failure.message}"
        if self.backend_required:
            return Failure(verdict="rejected", reason="wrong_backend", message=message)
        return Failure(verdict="compile_error", reason=failure.reason, message=message)


def _blames_memory(failure: Failure | None) -> bool:
    return bool(failure and (failure.verdict, failure.reason) == ("harness_error", "out_of_memory"))
