"""What a judge answers. Units are in the names, and what was not measured is None."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, TypeAdapter, model_validator

from kettle.records.analysis import CompiledReference, Disassembly, Profile, Sanitization
from kettle.records.base import Record
from kettle.records.baselines import OTHER_BASELINES, OtherBaseline
from kettle.records.description import Description
from kettle.records.device import Environment, Machine
from kettle.records.formats import FormatVerdict
from kettle.records.job import Task
from kettle.records.job_record import Failure, JobRecord, TimingMethod, Verdict
from kettle.records.roofline import Floor, Roofline


class Accuracy(Record):
    """Errors against the fp64 truth, over the elements that are finite on both sides."""

    trials_passed: int
    trials_run: int
    # These three are taken on the problem's own inputs; scaled draws would swamp them.
    max_abs_error: float | None = None
    mean_abs_error: float | None = None
    max_rel_error: float | None = None  # |y - t| / (|t| + rms(t))
    reference_max_rel_error: float | None = None
    non_finite_mismatches: int = 0
    forgiven_elements: int = 0


class Times(Record):
    median_us: float
    mean_us: float
    std_us: float
    min_us: float
    samples: int
    call_us: float  # wall clock per call in a loop, so host overhead shows
    samples_us: tuple[float, ...] = ()
    # With a backward pass: the two parts of the median.
    forward_us: float | None = None
    backward_us: float | None = None


class BaselineTiming(Record):
    times: Times
    speedup: float
    speedup_ci: tuple[float, float]


class Timing(Record):
    method: TimingMethod
    speedup: float
    speedup_ci: tuple[float, float]
    sol: float | None = None  # the floor over the device time
    floor: Floor | None = None
    solution: Times
    reference: Times
    compiled: BaselineTiming | None = None  # torch.compile, where asked for
    autotuned: BaselineTiming | None = None  # the same under max-autotune
    start: BaselineTiming | None = None  # the kernel that the work started from

    @property
    def others(self) -> dict[OtherBaseline, BaselineTiming]:
        """The baselines that were timed beside eager PyTorch."""
        return {row: timed for row in OTHER_BASELINES if (timed := getattr(self, row.field))}


class WorkloadResult(Record):
    name: str | None  # None: the problem as it is written
    verdict: Verdict | None  # None: grading stopped before it
    timing: Timing | None = None


class Gain(NamedTuple):
    """A speedup over one baseline, across all the workloads that were timed."""

    speedup: float
    speedup_ci: tuple[float, float]


def geomean(values: Iterable[float]) -> float:
    """Exact for a single value."""
    each = list(values)
    return statistics.geometric_mean(each) if len(each) > 1 and min(each) > 0 else min(each)


def _gain_of(parts: Sequence[Timing | BaselineTiming]) -> Gain:
    """The interval takes all to err the same way, which is on the safe side."""
    low, high = (geomean(part.speedup_ci[end] for part in parts) for end in (0, 1))
    return Gain(geomean(part.speedup for part in parts), (low, high))


class Memory(Record):
    """Peak device memory above the inputs during one call."""

    solution_bytes: int
    reference_bytes: int


class Energy(Record):
    """What the whole GPU uses for one call, in a loop of calls."""

    solution_mj: float
    reference_mj: float


class Launches(Record):
    """Kernels in one call (None on the CPU), and the share of its time in the solution's own."""

    solution: int | None
    reference: int | None
    own_time_share: float | None


class Classic(Record):
    """KernelBench's own protocol, for comparison with papers."""

    passed: bool
    solution_mean_us: float | None = None
    reference_mean_us: float | None = None
    speedup: float | None = None


class Result(JobRecord):
    kind: Literal["result"] = "result"
    format_version: Literal[1] = 1
    verdict: Verdict
    reason: str | None
    message: str
    flags: tuple[str, ...] = ()
    backend: str | None = None
    classic_pass: bool | None = None
    classic: Classic | None = None
    format_verdict: FormatVerdict | None = None  # where the problem is another benchmark's
    accuracy: Accuracy | None = None
    inputs: tuple[tuple[str, ...], ...] = ()  # each list of types and shapes that it passed on
    eval_mode: bool = False  # both modules were judged after .eval()
    timing: Timing | None = None  # of the last workload, as are memory, energy and launches
    workloads: tuple[WorkloadResult, ...] = ()
    speedup_geomean: float | None = None  # over the timed workloads, against eager
    memory: Memory | None = None
    energy: Energy | None = None
    launches: Launches | None = None
    environment: Environment | None = None
    seconds: float | None = None  # from source to verdict

    @property
    def failure(self) -> Failure | None:
        """In the shape that the records of other tasks have."""
        if self.verdict == "correct" or self.reason is None:
            return None
        return Failure(verdict=self.verdict, reason=self.reason, message=self.message)

    @property
    def timings(self) -> list[Timing]:
        """Of each workload that was timed. Results of older releases list no workloads."""
        earlier = [each.timing for each in self.workloads[:-1] if each.timing]
        return [*earlier, self.timing] if self.timing else []

    @property
    def gain(self) -> Gain | None:
        """Over eager PyTorch. Scores, rewards and the choice of the best kernel go by it."""
        return _gain_of(self.timings) if self.timing else None

    @property
    def speedup(self) -> float | None:
        return gain.speedup if (gain := self.gain) else None

    @property
    def medians_us(self) -> tuple[float, float]:
        """Of a timed result: the solution's and the reference's, whose ratio is the speedup."""
        ours = geomean(timing.solution.median_us for timing in self.timings)
        return ours, geomean(timing.reference.median_us for timing in self.timings)

    @property
    def other_gains(self) -> dict[OtherBaseline, Gain]:
        """Over each further baseline that was timed on all of those workloads."""
        others = [timing.others for timing in self.timings]
        rows = [row for row in OTHER_BASELINES if others and all(row in each for each in others)]
        return {row: _gain_of([each[row] for each in others]) for row in rows}

    @property
    def gain_over_start(self) -> Gain | None:
        return next((gain for row, gain in self.other_gains.items() if row.field == "start"), None)

    @property
    def lacks_quiet_timing(self) -> bool:
        """It is correct, and untimed only because other work disturbed the machine."""
        return self.verdict == "correct" and not self.timing and "timing_disturbed" in self.flags

    @model_validator(mode="after")
    def _only_a_pass_is_timed(self) -> Self:
        if (self.verdict == "correct") != (self.reason is None):
            raise ValueError("a result has a reason exactly when it is not correct")
        if self.timing is not None and self.verdict != "correct":
            raise ValueError("only a correct result has a timing")
        return self


class Compilation(JobRecord):
    """Whether a solution loads and gets through one call, which triggers lazy builds."""

    kind: Literal["compilation"] = "compilation"
    failure: Failure | None = None


class ProblemCheck(JobRecord):
    """Whether a problem's reference passes the judge's own draws and comparison."""

    kind: Literal["problem_check"] = "problem_check"
    failure: Failure | None = None
    flags: tuple[str, ...] = ()


Outcome = Annotated[
    Result
    | Compilation
    | Profile
    | Disassembly
    | Sanitization
    | Roofline
    | ProblemCheck
    | Description
    | CompiledReference,
    Field(discriminator="kind"),
]
_RECORD_OF_TASK: dict[Task, Callable[..., Outcome]] = {
    "compile": Compilation,
    "profile": Profile,
    "disassemble": Disassembly,
    "sanitize": Sanitization,
    "roofline": Roofline,
    "check_problem": ProblemCheck,
    "describe": Description,
    "compile_reference": CompiledReference,
}


def failed_outcome(task: Task, failure: Failure) -> Outcome:
    """The record of a job that got nowhere."""
    if task == "evaluate":
        return Result(verdict=failure.verdict, reason=failure.reason, message=failure.message)
    return _RECORD_OF_TASK[task](failure=failure)


# What a judge sends to the executor that started it. In the other direction go jobs.


class Greeting(Record):
    type: Literal["greeting"] = "greeting"
    machine: Machine


class Refusal(Record):
    """In place of a greeting: this judge cannot work here."""

    type: Literal["refusal"] = "refusal"
    message: str


class Progressed(Record):
    type: Literal["progress"] = "progress"
    text: str


class Finished(Record):
    type: Literal["finished"] = "finished"
    outcome: Outcome


JudgeMessage = Annotated[Greeting | Refusal | Progressed | Finished, Field(discriminator="type")]


@cache
def judge_messages() -> TypeAdapter[JudgeMessage]:
    return TypeAdapter(JudgeMessage)
