"""What the record of every job holds, whatever its task."""

from typing import Literal, Self

from kettle.records.base import Record

FailedVerdict = Literal[
    "incorrect",
    "rejected",
    "compile_error",
    "runtime_error",
    "timeout",
    "problem_error",
    "harness_error",
]
Verdict = Literal["correct"] | FailedVerdict
TimingMethod = Literal["cupti_held", "cupti_unheld", "cuda_events", "wall_clock"]

# These two never count against a model.
BLAMELESS: tuple[Verdict, ...] = ("problem_error", "harness_error")


class Failure(Record):
    verdict: FailedVerdict
    reason: str
    message: str


class JobFailed(Exception):
    """How a step ends a job."""

    def __init__(self, verdict: FailedVerdict, reason: str, message: str) -> None:
        super().__init__(message)
        self.failure = Failure(verdict=verdict, reason=reason, message=message)


class Build(Record):
    path: Literal["fast", "stock", "cached", "none"] = "none"
    seconds: float = 0.0
    fallback_reason: str | None = None  # why the fast path could not take it


class Spent(Record):
    """Where a job's time went, beside its build."""

    queue_s: float = 0.0  # waiting for a judge, or for the device
    device_s: float = 0.0  # holding the device; on the CPU, the judge's time apart from building


class JobRecord(Record):
    build: Build = Build()
    spent: Spent | None = None

    def after_waiting(self, queue_s: float) -> Self:
        spent = self.spent or Spent()
        longer = Spent(queue_s=spent.queue_s + queue_s, device_s=spent.device_s)
        return self.model_copy(update={"spent": longer})
