"""Telling a machine's lack of memory from a solution's, which would else escape its reward."""

from dataclasses import dataclass

from kettle.executor.base import Executor, Progress
from kettle.records.device import Machine
from kettle.records.job import Job
from kettle.records.job_record import Failure
from kettle.records.result import Outcome, failed_outcome
from kettle.tools.workbench import failure_of

_ITS_OWN = Failure(
    verdict="runtime_error",
    reason="out_of_memory",
    message="The solution ran out of memory twice, where the problem's reference did not.",
)


@dataclass(frozen=True)
class MemorySceptic:
    """An executor that tries the problem alone before it believes that the machine was full."""

    executor: Executor

    async def machine(self) -> Machine:
        return await self.executor.machine()

    async def submit(self, job: Job, progress: Progress | None = None) -> Outcome:
        outcome = await self.executor.submit(job, progress)
        if not job.solution or not _blames_memory(outcome):
            return outcome
        alone = Job(task="check_problem", problem=job.problem, settings=job.settings)
        if failure_of(await self.executor.submit(alone, progress)):
            return outcome
        outcome = await self.executor.submit(job, progress)
        return failed_outcome(job.task, _ITS_OWN) if _blames_memory(outcome) else outcome


def _blames_memory(outcome: Outcome) -> bool:
    failure = failure_of(outcome)
    return bool(failure and (failure.verdict, failure.reason) == ("harness_error", "out_of_memory"))
