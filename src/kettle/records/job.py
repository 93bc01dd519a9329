"""What a judge is asked to do. A job carries source text, never paths."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from kettle.records.base import Record
from kettle.records.baselines import Baseline
from kettle.records.formats import PassRule
from kettle.records.options import Option, choices, read_names, read_pairs

Precision = Literal["fp32", "tf32", "fp16", "bf16"]
Timed = Literal["last", "all"]
SanitizerCheck = Literal["memcheck", "racecheck", "initcheck", "synccheck"]
Task = Literal[
    "compile",
    "evaluate",
    "profile",
    "disassemble",
    "sanitize",
    "roofline",
    "check_problem",
    "describe",
    "compile_reference",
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
    files: dict[str, str] = Field(default_factory=dict)  # its other texts, by name
    blobs: dict[str, str] = Field(default_factory=dict)  # the SHA-256 of each data file it names


class Workload(Record):
    """A problem at one size."""

    name: str | None  # None: the problem as it is written
    source: str
    sizes_key: str | None = None  # the entry of `SIZES` whose values replace the source's globals
    values: str = ""  # what sets it apart, in words, where the source does not show that
    timed: bool = True  # False: a test, which is timed only if it comes last
    blobs: dict[str, str] = Field(default_factory=dict)  # those of the problem's that it reads
    world_size: int | None = None  # the ranks that it needs
    obstacle: tuple[str, str] | None = None  # the reason and the message, if it cannot be run
    rule: PassRule | None = None  # of the benchmark that it comes from


class Limits(Record):
    """What one solution may use."""

    source_bytes: PositiveInt = MIB
    build_s: PositiveFloat = 600
    run_s: Annotated[
        PositiveFloat, Option("The solution's running time, builds aside.", "SECONDS", "timeout")
    ] = 120
    memory_bytes: PositiveInt | None = None  # None: three quarters of the host's memory
    processes: PositiveInt = 128
    scratch_bytes: PositiveInt = 2048 * MIB
    output_bytes: PositiveInt = 8 * MIB
    message_bytes: PositiveInt = 8 * MIB


class Settings(Record):
    """How a solution is graded."""

    precision: Annotated[
        Precision, Option("The precision contract.", choices(Precision), http=True)
    ] = "fp32"
    sizes: Annotated[
        tuple[str, ...],
        Option("Sizes to pass.", "NAME[,NAME]|all", "size", read=read_names, http=True),
    ] = ()  # none: the problem as written
    timed: Annotated[
        Timed | None, Option("Which of them are timed.", choices(Timed), default="last", http=True)
    ] = None  # None: as the problem's format has it
    seed: Annotated[
        NonNegativeInt | None, Option("Repeat an earlier evaluation's draws.", http=True)
    ] = None  # None: a new secret for each evaluation
    backward: Annotated[bool, Option("Grade and time the backward pass too.", http=True)] = False
    timing: Annotated[bool, Option("Check correctness only.", http=True)] = True
    baselines: Annotated[
        tuple[Baseline, ...],
        Option(
            "What to time against.",
            choices(Baseline, ","),
            "baseline",
            default="eager; on a GPU, run and export add autotune",
            read=read_names,
            http=True,
        ),
    ] = ("eager",)
    classic: Annotated[bool, Option("Also run KernelBench's own protocol.", http=True)] = False
    strict: Annotated[bool, Option("Forbid PyTorch's computing operators.", http=True)] = False
    world_size: Annotated[int, Field(ge=1, le=64), Option("Ranks, each with its own GPU.")] = 1
    energy: Annotated[bool, Option("Also measure the GPU's energy for a call.", http=True)] = False
    stock_build: Annotated[bool, Option("Build as PyTorch alone would.")] = False
    require_sandbox: Annotated[bool, Option("Stop if this host lacks a confinement layer.")] = False
    limits: Annotated[
        Limits,
        Option(
            "Change a limit, such as build_s=900.",
            "NAME=VALUE",
            flag="limit",
            read=read_pairs,
            repeats=True,
        ),
    ] = Limits()

    def updated(self, changes: "Settings") -> "Settings":
        """With what was given for `changes`, even where that is a default."""
        given = changes.model_dump(exclude_unset=True)
        limits = self.limits.model_copy(update=given.pop("limits", {}))
        return self.model_copy(update=given | {"limits": limits})


class Placement(Record):
    """Where jobs run. It is no part of a job, and is neither stored nor taken over HTTP."""

    device: Annotated[
        str, Option("A GPU if there is one, unless this names a device.", "cpu|cuda[:N]")
    ] = "auto"
    readable: Annotated[
        tuple[Path, ...], Option("A package of yours that workers may import.", "DIR", repeats=True)
    ] = ()
    scheduler: Annotated[str | None, Option("Grade on this Dask cluster's workers.", "ADDRESS")] = (
        None
    )
    jobs: Annotated[
        Annotated[int, Field(ge=1, le=1024)] | None,
        Option("Evaluations at a time.", default="what suits the host"),
    ] = None


class Inspection(Record):
    """What the profiler, the disassembler or the sanitizer is to look at."""

    of_reference: bool = False
    counters: bool = True  # reading them takes most of a profile's time
    kernel: str = ""  # part of a kernel's name
    listing: Literal["sass", "ptx"] = "sass"
    checks: tuple[SanitizerCheck, ...] = get_args(SanitizerCheck)


class Job(Record):
    task: Task
    problem: Problem
    solution: str = ""
    start: str | None = None  # a kernel to time as a further baseline
    backend: str | None = None  # if the solution must be written in that one
    # Evaluations with the same name share their draws, so all were written before the first ran.
    group: str | None = None
    inspection: Inspection = Inspection()
    settings: Settings = Settings()
