"""What a tool works on, and what it gives back."""

from dataclasses import dataclass, field, replace

from kettle.executor.base import Progress
from kettle.executor.grader import Grader, OutcomeT
from kettle.records.analysis import Profile
from kettle.records.events import Variant
from kettle.records.job import Inspection, Job, Problem, Settings, Task
from kettle.records.result import Outcome

START_ID = "start"


@dataclass(frozen=True)
class ToolResult:
    ok: bool
    text: str  # for the model, or the terminal
    outcome: Outcome | None = None  # the judge's record, if a job ran
    solution: str | None = None  # the whole source that the tool was given, or that it made
    kernel_id: str | None = None
    variants: tuple[Variant, ...] = ()


@dataclass(frozen=True)
class Workbench:
    """One problem, how it is graded, and where its jobs run."""

    grader: Grader
    problem: Problem
    settings: Settings
    progress: Progress | None = None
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

    def with_new_draws(self) -> "Workbench":
        if (seed := self.settings.seed) is None:  # every draw is new
            return self
        return replace(self, settings=self.settings.model_copy(update={"seed": seed + 1}))

    async def run_job(
        self,
        task: Task,
        solution: str,
        expected: type[OutcomeT],
        inspection: Inspection | None = None,
    ) -> OutcomeT:
        job = Job(
            task=task,
            problem=self.problem,
            solution=solution,
            start=self.start,
            inspection=inspection or Inspection(),
            settings=self.settings,
        )
        return await self.grader.run(job, expected, self.progress)
