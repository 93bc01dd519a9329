"""What a problem format is."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from kettle.records.job import MIB, Problem, Timed, Workload
from kettle.records.result import Timing

MODEL_NEW = "ModelNew"  # what a solution defines, unless its problem's format says otherwise
RUN = "run"  # what both sides define, where the problem is a function
LIMIT_BYTES = 4 * MIB  # of each of a problem's text files


@dataclass(frozen=True)
class ProblemFile:
    """What a file's path says about it."""

    format: str
    path: Path
    name: str
    level: int | None = None
    number: int | None = None
    variant: str | None = None


@dataclass(frozen=True)
class Parts:
    """What the worker takes from a problem's imported module."""

    reference: Callable[..., Any]  # the counterpart of a solution's entry
    draw_arguments: Callable[[], object]  # to construct either with
    draw_inputs: Callable[[], object]
    fixed_inputs: Iterable[int] = ()  # the positions of those whose values must not be varied
    least_bytes: Callable[[Any], int] | None = None
    scratch_inputs: Iterable[int] = ()  # the positions of those whose final contents nobody reads
    check: Callable[[Any, Any], object] | None = None  # of the inputs and the outputs
    format_check: Callable[[Any, Any], object] | None = None  # the same, beside the verdict


class Score(NamedTuple):
    value: float
    name: str  # reads well after the number


@dataclass(frozen=True)
class Format:
    name: str  # stored with each problem
    find: Callable[[Path], Iterable[ProblemFile]]  # in a file or a folder; runs none of its code
    read: Callable[[ProblemFile], Problem]
    workloads: Callable[[Problem], dict[str, Workload]]  # by name, in the problem's own order
    definitions: tuple[str, ...]  # what a workload's source must define
    # Given the workload's `sizes_key`. None: that needs torch, and is in worker/formats.
    parts: Callable[[ModuleType, str | None], Parts] | None = None
    entry_name: str = MODEL_NEW
    timed: Timed = "last"  # which workloads, unless the user says
    is_function: bool = False  # either side's entry is called on the inputs, and not constructed
    # The rest is for another benchmark's problems, which are graded on all their workloads.
    benchmark: str = ""  # its name
    from_files: Callable[[Mapping[str, str]], Problem | None] | None = None  # None: not its files
    shared_as: str | None = (
        None  # solutions may import the problem's files, its source by this name
    )
    takes_one_argument: bool = False  # all inputs together
    prefers_native: bool = False  # a CUDA solution is a .cu file, and not Python that builds one
    cuda_flags: tuple[str, ...] = ()  # for such a file
    score: Callable[[Problem, Mapping[str, Timing]], Score | None] | None = None
    notes: Callable[[Problem], str] | None = None  # what a model must know beside the source


def files_in(
    folder: Path, suffix: str | tuple[str, ...], skipped: Collection[str] = ()
) -> Iterator[Path]:
    skipped = {*skipped, "node_modules", "site-packages"}
    for parent, folders, files in os.walk(folder):
        folders[:] = [f for f in folders if f[0] not in "._" and f not in skipped]
        paths = (Path(parent, name) for name in files if name.endswith(suffix) and name[0] != ".")
        yield from (path for path in paths if path.is_file())


def marked_folders(place: Path, marker: str, parts: Collection[str]) -> list[Path]:
    """Those with a file named `marker`. That file, or one of `parts`, stands for its folder."""
    if place.is_dir():
        return [path.parent for path in files_in(place, marker) if path.name == marker]
    is_part = place.name in (marker, *parts) and place.with_name(marker).is_file()
    return [place.parent] if is_part else []


def folder_name(place: Path, folder: Path) -> str:
    return name_within(place if place in folder.parents else folder.parent, folder)


def name_within(base: Path, path: Path) -> str:
    name = path.relative_to(base).as_posix().removesuffix(".py")
    return os.fsencode(name).decode(errors="replace")  # a file's name need not be valid UTF-8
