"""kernelbench.com's format: a KernelBench file, its shapes, and `problem.yaml`.

Its solutions name their class `Model`.
"""

import ast
import contextlib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from kettle.common.errors import UsageError
from kettle.common.syntax import parse
from kettle.problems.formats.arithmetic import calculate
from kettle.problems.formats.documents import Document, load_yaml, spelled, validated
from kettle.problems.formats.format import (
    LIMIT_BYTES,
    Format,
    ProblemFile,
    Score,
    folder_name,
    marked_folders,
)
from kettle.problems.replies import defines
from kettle.problems.source import read_source, read_text
from kettle.records.formats import PassRule
from kettle.records.job import Problem, Workload
from kettle.records.result import Timing, geomean

ABOUT, SHAPES, REFERENCE = "problem.yaml", "shapes.py", "reference.py"
_TOLERANCES = {"float16": 1e-2, "bfloat16": 1e-2, "float8_e4m3fn": 0.1, "float8_e5m2": 0.1}
_TOLERANCES |= dict.fromkeys(("int8", "int32", "int64"), 0)


class _Card(NamedTuple):
    """The peaks that the site scores against."""

    name: str
    gb_s: float
    tflops: tuple[float, ...]  # for each of _PEAK_KEYS


_PEAK_KEYS = ("fp32", "tf32", "fp16", "bf16", "fp8", "int8")
_CARDS = {
    "H100": _Card("H100 PCIe", 2039, (51, 378, 756, 756, 1513, 1513)),
    "H100_SXM": _Card("H100 SXM", 3350, (67, 494.7, 989.5, 989.5, 1979, 1979)),
    "B200": _Card("B200", 8000, (80, 1100, 2250, 2250, 4500, 4500)),
    "RTX_PRO_6000": _Card("RTX PRO 6000", 1800, (125, 250, 500, 500, 1000, 1000)),
}


class _Bounds(Document):
    atol: float = 0
    rtol: float = 0


class _About(Document):
    world_size: int | None = None
    regime: str = "compute"
    flops_formula: str | float | None = None
    bytes_formula: str | float | None = None
    hardware: tuple[str, ...] = ()
    peak_tflops_key: str = ""
    tolerance: dict[str, float | _Bounds | tuple[float, float]] | None = None
    forbidden: tuple[str, ...] | None = None


class _Shapes(Document):
    SHAPES: tuple[dict[str, object], ...] = Field(min_length=1)


@functools.lru_cache(maxsize=8)
def _about(text: str, name: str = ABOUT) -> _About:
    return validated(_About, load_yaml(text, name), name)


def shapes_in(text: str, name: str = SHAPES) -> dict[str, dict[str, object]]:
    try:
        declared = _literals(parse(text)).get("SHAPES")
    except SyntaxError as error:
        line = f", line {error.lineno}" if error.lineno else ""
        raise UsageError(f"{name}{line}: this is not valid Python ({error.msg}).") from None
    if declared is None:
        raise UsageError(f"{name} must spell SHAPES out as a list, since kettle does not run it.")
    shapes = validated(_Shapes, {"SHAPES": declared}, name).SHAPES
    return {str(number): shape for number, shape in enumerate(shapes, 1)}


def _literals(tree: ast.Module) -> dict[str, object]:
    """The globals that are literals, in which earlier ones and arithmetic may stand."""
    known: dict[str, object] = {}

    def value_of(node: ast.expr | None) -> object:
        match node:
            case ast.List(items) | ast.Tuple(items):
                return [value_of(item) for item in items]
            case ast.Dict(keys, values):
                return {value_of(k): value_of(v) for k, v in zip(keys, values, strict=True)}
            case ast.Call(ast.Name("dict"), [], keywords):
                return {keyword.arg: value_of(keyword.value) for keyword in keywords}
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in known and not isinstance(known[name], list | dict):
                return known[name]
        return calculate(ast.unparse(node) if node else "", known)

    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                ast.Name(name), _, ast.expr() as value
            ):
                known.pop(name, None)
                with contextlib.suppress(ValueError, TypeError, RecursionError):
                    known[name] = value_of(value)
            case ast.AugAssign(ast.Name(name)):
                known.pop(name, None)
    return known


def _find(place: Path) -> Iterator[ProblemFile]:
    for folder in marked_folders(place, ABOUT, (REFERENCE,)):
        if (folder / REFERENCE).is_file() and (folder / SHAPES).is_file():
            yield ProblemFile(KERNELBENCH_COM.name, folder / REFERENCE, folder_name(place, folder))


def _read(file: ProblemFile) -> Problem:
    folder = file.path.parent
    files = {name: read_source(folder / name, LIMIT_BYTES) for name in (REFERENCE, SHAPES)}
    files[ABOUT] = read_text(folder / ABOUT, LIMIT_BYTES)
    return _assemble(file.name, files, folder)


def _assemble(name: str, files: Mapping[str, str], folder: Path = Path()) -> Problem:
    _about(files[ABOUT], str(folder / ABOUT))
    shapes_in(files[SHAPES], str(folder / SHAPES))
    others = {each: files[each] for each in (ABOUT, SHAPES)}
    return Problem(name=name, source=files[REFERENCE], files=others, format=KERNELBENCH_COM.name)


def _from_files(files: Mapping[str, str]) -> Problem | None:
    return _assemble("problem", files) if {ABOUT, SHAPES, REFERENCE} <= files.keys() else None


def _workloads(problem: Problem) -> dict[str, Workload]:
    about, obstacle = _about(problem.files[ABOUT]), None
    if about.regime == "throughput" or not defines(problem.source, "get_inputs"):
        message = "Only its own check.py can run this problem: it is not one call on get_inputs()."
        obstacle = "unsupported", message
    bounds = {dtype: (bound, bound) for dtype, bound in _TOLERANCES.items()}
    for dtype, bound in (about.tolerance or {}).items():
        if isinstance(bound, _Bounds):
            bounds[dtype.removeprefix("torch.")] = bound.atol, bound.rtol
        elif isinstance(bound, float):
            bounds[dtype.removeprefix("torch.")] = bound, bound
    rule = PassRule(
        atol=1e-4,
        rtol=1e-4,
        by_dtype=bounds,
        size_of="solution",
        any_dtype=True,
        forbidden=about.forbidden or (),
    )
    return {
        name: Workload(
            name=name,
            source=problem.source,
            sizes_key=name,
            values=spelled(shape),
            obstacle=obstacle,
            world_size=about.world_size,
            rule=None if about.world_size else rule,  # those have another, in their own code
        )
        for name, shape in shapes_in(problem.files[SHAPES]).items()
    }


def _score(problem: Problem, timings: Mapping[str, Timing]) -> Score | None:
    about, shapes = _about(problem.files[ABOUT]), shapes_in(problem.files[SHAPES])
    if not about.hardware or (card := _CARDS.get(about.hardware[0])) is None:
        return None
    try:
        formula, per_us = about.bytes_formula, card.gb_s * 1e3
        if about.regime == "compute":
            tflops = card.tflops[_PEAK_KEYS.index(about.peak_tflops_key)]
            formula, per_us = about.flops_formula, tflops * 1e6
        share = geomean(
            calculate(str(formula), shapes[name]) / timing.solution.median_us / per_us
            for name, timing in timings.items()
        )
    except (ValueError, ZeroDivisionError):
        return None
    return Score(share, f"of the {card.name}'s peak")


def _notes(problem: Problem) -> str:
    notes = "Each size sets the file's globals of those names, in either case."
    if forbidden := _about(problem.files[ABOUT]).forbidden:
        notes += f" Your file must not contain any of: {', '.join(forbidden)}."
    return notes


KERNELBENCH_COM = Format(
    name="kernelbench_com",
    benchmark="kernelbench.com",
    find=_find,
    read=_read,
    from_files=_from_files,
    workloads=_workloads,
    definitions=("Model", "get_inputs", "get_init_inputs"),
    entry_name="Model",
    timed="all",
    shared_as=REFERENCE,
    score=_score,
    notes=_notes,
)
