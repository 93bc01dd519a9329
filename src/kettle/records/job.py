"""What a judge is asked to do. A job carries source text, never paths."""

from typing import Literal, get_args

from pydantic import Field, PositiveFloat, PositiveInt

from kettle.records.base import Record

Baseline = Literal["eager", "compile"]
Precision = Literal["fp32", "tf32", "fp16", "bf16"]
SanitizerCheck = Literal["memcheck", "racecheck", "initcheck", "synccheck"]
Task = Literal[
    "compile", "evaluate", "profile", "disassemble", "sanitize", "roofline", "check_problem"
]

MIB = 2**20


class Problem(Record):
    """A problem file's text, and where it stands in its suite."""

    name: str
    source: str
    level: int | None = None
    number: int | None = None
    variant: str | None = None
    # Sizes kept as whole rescaled files, as PopcornBench does; `SIZES` in the source needs none.
    sized_sources: dict[str, str] = Field(default_factory=dict)
    format: str = "kernelbench"  # its row in problems/formats/table.py


class Workload(Record):
    """A problem at one size."""

    name: str | None  # None: the problem as it is written
    source: str
    sizes_key: str | None = None  # the entry of `SIZES` whose values replace the source's globals


class Limits(Record):
    """What one solution may use."""

    source_bytes: PositiveInt = MIB
    build_s: PositiveFloat = 600
    run_s: PositiveFloat = 120
    memory_bytes: PositiveInt | None = None  # None: three quarters of the host's memory
    processes: PositiveInt = 128
    scratch_bytes: PositiveInt = 2048 * MIB
    output_bytes: PositiveInt = 8 * MIB
    message_bytes: PositiveInt = 8 * MIB


class Settings(Record):
    """How a solution is graded. The device belongs to the executor."""

    precision: Precision = "fp32"
    sizes: tuple[str, ...] = ()  # none: the problem as written
    seed: int | None = Field(default=None, ge=0)  # None: a new secret for each evaluation
    timing: bool = True
    baselines: tuple[Baseline, ...] = ("eager",)
    classic: bool = False
    strict: bool = False  # forbid PyTorch's computing operators altogether
    world_size: int = Field(default=1, ge=1, le=64)
    energy: bool = False
    stock_build: bool = False  # build as PyTorch alone would
    require_sandbox: bool = False
    limits: Limits = Limits()


class Inspection(Record):
    """What the profiler, the disassembler or the sanitizer is to look at."""

    of_reference: bool = False
    kernel: str = ""  # part of a kernel's name
    listing: Literal["sass", "ptx"] = "sass"
    checks: tuple[SanitizerCheck, ...] = get_args(SanitizerCheck)


class Job(Record):
    task: Task
    problem: Problem
    solution: str = ""
    start: str | None = None  # a kernel to time as a further baseline
    inspection: Inspection = Inspection()
    settings: Settings = Settings()
