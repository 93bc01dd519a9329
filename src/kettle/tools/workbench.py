"""What a tool works on, and what it gives back."""

from dataclasses import dataclass, field
from typing import TypeVar

from kettle.backends.table import BACKENDS, MISSING_REASONS
from kettle.executor.base import Executor, Progress
from kettle.records.analysis import Profile
from kettle.records.job import Inspection, Job, Problem, Settings, Task
from kettle.records.job_record import Failure
from kettle.records.result import Outcome, Result, failed_outcome

Answer = TypeVar("Answer", bound=Outcome)

START_ID = "start"


@dataclass(frozen=True)
class ToolResult:
    ok: bool
    text: str  # for the model, or the terminal
    outcome: Outcome | None = None  # the judge's record, if a job ran
    solution: str | None = None  # the whole source that the tool was given
    kernel_id: str | None = None


@dataclass(frozen=True)
class Workbench:
    """One problem, how it is graded, and where its jobs run."""

    executor: Executor
    problem: Problem
    settings: Settings
    progress: Progress | None = None
    backend: str | None = None  # what the task asks for, if there is a task
    start: str | None = None  # a kernel to time as a second baseline
    hide_speedup: bool = False  # the tools' text leaves out the reference's time and the speedup
    history: list[ToolResult] = field(default_factory=list)  # the earlier calls, oldest first

    @property
    def outcomes(self) -> list[Outcome]:
        return [result.outcome for result in self.history if result.outcome]

    @property
    def kernels(self) -> dict[str, str]:
        """Each source so far, by its id."""
        kernels = {START_ID: self.start} if self.start else {}
        return kernels | {
            r.kernel_id: r.solution for r in self.history if r.kernel_id and r.solution
        }

    def id_of(self, source: str) -> str:
        ids = {known: kernel_id for kernel_id, known in self.kernels.items()}
        return ids.get(source) or f"k{len(set(ids.values()) - {START_ID}) + 1}"

    def profile_of(self, source: str) -> Profile | None:
        """The latest that worked."""
        outcomes = (r.outcome for r in reversed(self.history) if r.ok and r.solution == source)
        return next((outcome for outcome in outcomes if isinstance(outcome, Profile)), None)

    async def run_job(
        self,
        task: Task,
        solution: str,
        expected: type[Answer],
        inspection: Inspection | None = None,
    ) -> Answer:
        job = Job(
            task=task,
            problem=self.problem,
            solution=solution,
            start=self.start,
            inspection=inspection or Inspection(),
            settings=self.settings,
        )
        outcome = await self.executor.submit(job, self.progress)
        if task in ("compile", "evaluate") and (failure := self._off_task(outcome)):
            outcome = failed_outcome(task, failure)
        assert isinstance(outcome, expected), (
            "an executor answers with the record of the job's task"
        )
        return outcome

    def _off_task(self, outcome: Outcome) -> Failure | None:
        """The machine is not to blame for lacking a backend that the task did not ask for."""
        failure = failure_of(outcome)
        if not (self.backend and failure and failure.reason in MISSING_REASONS):
            return None
        asked = BACKENDS[self.backend]
        if failure.reason == asked.missing_reason and asked.device != "cpu":
            return None
        message = f"The task asks for the {self.backend} backend. {failure.message}"
        return Failure(verdict="compile_error", reason=failure.reason, message=message)


def failure_of(outcome: Outcome) -> Failure | None:
    """What went wrong, in one shape for every kind of record."""
    if not isinstance(outcome, Result):
        return outcome.failure
    if outcome.verdict == "correct" or outcome.reason is None:
        return None
    return Failure(verdict=outcome.verdict, reason=outcome.reason, message=outcome.message)
