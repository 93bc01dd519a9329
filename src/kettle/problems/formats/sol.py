"""SOL-ExecBench's format, and flashinfer-bench's, from which it grew: a definition and workloads.

The reference is a function `run` inside the definition. Each workload gives values to its axes.
"""

import functools
import json
import os
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt

from kettle.common.errors import UsageError
from kettle.common.text import plain_lines, well_formed
from kettle.problems.files import link_blob
from kettle.problems.formats.arithmetic import calculate
from kettle.problems.formats.documents import Document, load_json, spelled, validated
from kettle.problems.formats.format import (
    LIMIT_BYTES,
    RUN,
    Format,
    ProblemFile,
    Score,
    files_in,
    folder_name,
    marked_folders,
)
from kettle.problems.source import read_text
from kettle.records.formats import PassRule
from kettle.records.job import Problem, Workload
from kettle.records.result import Timing

DEFINITION, WORKLOADS = "definition.json", "workload.jsonl"

Dtype = Literal[
    "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1",
    "float4_e2m1fn_x2", "int64", "int32", "int16", "int8", "bool",
]  # fmt: skip


class Constant(Document):
    type: Literal["const"]
    value: NonNegativeInt


class Variable(Document):
    type: Literal["var"]


class Expression(Document):
    type: Literal["expr"]
    expression: str


class Argument(Document):
    shape: tuple[str | NonNegativeInt, ...] | None  # None: a Python number
    dtype: Dtype
    description: str | None = None


class Definition(Document):
    name: str
    description: str | None = None
    op_type: str | None = None
    axes: dict[str, Annotated[Constant | Variable | Expression, Field(discriminator="type")]]
    inputs: dict[str, Argument]
    outputs: dict[str, Argument] = Field(min_length=1)
    reference: str
    custom_inputs_entrypoint: str | None = None


class Input(Document):
    type: Literal["random", "scalar", "custom", "safetensors"] = "random"
    value: bool | int | float | None = None
    path: str = ""
    tensor_key: str = ""


class Tolerance(Document):
    max_atol: float = 0.01
    max_rtol: float = 0.01
    required_matched_ratio: float = 0.99
    max_error_cap: float | None = None
    allow_negative_inf: bool = False


class Case(Document):
    axes: dict[str, NonNegativeInt]
    inputs: dict[str, Input] = Field(default_factory=dict)
    tolerance: Tolerance | None = None


@functools.lru_cache(maxsize=8)
def definition_in(text: str) -> Definition:
    return validated(Definition, load_json(text, DEFINITION), DEFINITION)


def records_in(text: str) -> Iterator[tuple[int, Any]]:
    """Each workload as it is written, with its line. flashinfer-bench wraps it in a trace."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            record = load_json(line, WORKLOADS, number)
            yield number, record.get("workload", record) if isinstance(record, dict) else record


@functools.lru_cache(maxsize=8)
def cases_in(definition_text: str, text: str) -> dict[str, Case]:
    definition, cases = definition_in(definition_text), list[Case]()
    for number, record in records_in(text):
        where = f"{WORKLOADS}, line {number}"
        cases.append(validated(Case, record, where))
        try:
            _check(definition, cases[-1])
        except ValueError as error:
            raise UsageError(f"{where}: {error}.") from None
    return {str(number): case for number, case in enumerate(cases, 1)}


def _check(definition: Definition, case: Case) -> None:
    axes = axis_values(definition, case)
    for argument in (*definition.inputs.values(), *definition.outputs.values()):
        shape_of(argument, axes)
    for name, given in case.inputs.items():
        if name not in definition.inputs:
            raise ValueError(f"the definition has no input {name!r:.60}")
        needs = {
            "scalar": (given.value is not None, "a `value`"),
            "safetensors": (given.path and given.tensor_key, "a `path` and a `tensor_key`"),
            "custom": (definition.custom_inputs_entrypoint, "a `custom_inputs_entrypoint`"),
        }
        has, what = needs.get(given.type, (True, ""))
        if not has:
            raise ValueError(f"the {given.type} input {name} needs {what}")


def axis_values(definition: Definition, case: Case) -> dict[str, int]:
    axes = definition.axes.items()
    values = {name: axis.value for name, axis in axes if isinstance(axis, Constant)} | case.axes
    for name, axis in axes:
        if isinstance(axis, Expression):
            value = calculate(axis.expression, values)
            if value != int(value) or value < 0:
                raise ValueError(f"the axis {name} comes to {value}, which is no size")
            values[name] = int(value)
    return values


def shape_of(argument: Argument, axes: Mapping[str, int]) -> tuple[int, ...]:
    names = [str(axis) for axis in argument.shape or ()]
    if unknown := [name for name in names if not name.isdecimal() and name not in axes]:
        raise ValueError(f"the axis {unknown[0]!r:.60} has no value")
    return tuple(int(name) if name.isdecimal() else axes[name] for name in names)


def _find_sol(place: Path) -> Iterator[ProblemFile]:
    for folder in marked_folders(place, DEFINITION, (WORKLOADS, "reference.py")):
        yield ProblemFile(SOL.name, folder / DEFINITION, folder_name(place, folder))


def _find_flashinfer(place: Path) -> Iterator[ProblemFile]:
    for path in files_in(place, ".json") if place.is_dir() else [place]:
        if path.suffix == ".json" and path.name != DEFINITION and _data_set_of(path):
            yield ProblemFile(FLASHINFER.name, path, path.stem)


def _data_set_of(path: Path) -> Path | None:
    roots = (folder.parent for folder in path.parents[:3] if folder.name == "definitions")
    return next((root for root in roots if (root / "workloads").is_dir()), None)


def _read_sol(file: ProblemFile) -> Problem:
    return _read(file, file.path.with_name(WORKLOADS), file.path.parent)


def _read_flashinfer(file: ProblemFile) -> Problem:
    root = _data_set_of(file.path)
    assert root is not None
    within = file.path.relative_to(root / "definitions").with_suffix(".jsonl")
    return _read(file, root / "workloads" / within, root)


def _read(file: ProblemFile, workloads: Path, root: Path) -> Problem:
    files = {DEFINITION: read_text(file.path, LIMIT_BYTES)}
    files[WORKLOADS] = read_text(workloads, LIMIT_BYTES) if workloads.exists() else ""
    try:
        problem = _assemble(file.format, files)
    except UsageError as error:
        name, path = (WORKLOADS, workloads) if WORKLOADS in str(error) else (DEFINITION, file.path)
        raise UsageError(str(error).replace(name, str(path), 1)) from None
    wanted = {path for case in _cases(problem).values() for path in _blob_paths(case)}
    found = {path: blob for path in sorted(wanted) if (blob := _locate(path, root))}
    blobs = {path: digest for path, blob in found.items() if (digest := link_blob(blob))}
    return problem.model_copy(update={"name": file.name, "blobs": blobs})


def _assemble(name: str, files: Mapping[str, str]) -> Problem:
    kept = {DEFINITION: files[DEFINITION], WORKLOADS: files.get(WORKLOADS, "")}
    cases_in(*kept.values())
    definition = definition_in(files[DEFINITION])
    source = well_formed(plain_lines(definition.reference))
    return Problem(name=well_formed(definition.name), source=source, files=kept, format=name)


def _from_files(files: Mapping[str, str]) -> Problem | None:
    if DEFINITION not in files:
        return None
    first = load_json(files.get(WORKLOADS, "").strip().partition("\n")[0] or "{}", WORKLOADS)
    is_trace = isinstance(first, dict) and "workload" in first
    return _assemble(FLASHINFER.name if is_trace else SOL.name, files)


def _cases(problem: Problem) -> dict[str, Case]:
    return cases_in(problem.files[DEFINITION], problem.files[WORKLOADS])


def _blob_paths(case: Case) -> list[str]:
    return [given.path for given in case.inputs.values() if given.type == "safetensors"]


def _locate(path: str, own: Path) -> Path | None:
    """A path may repeat its root's folders. It stays inside, as the problem's code may read it."""
    data_set = os.environ.get("FLASHINFER_TRACE_DIR")
    roots = [own, Path(data_set)] if data_set else [own]
    parts = [part for part in path.split("/") if part not in ("", "..")]
    places = (root.joinpath(*parts[start:]) for root in roots for start in range(len(parts)))
    blobs = (place for place in places if os.path.isfile(place))  # noqa: PTH113 (never raises)
    return next((blob for blob in blobs if _is_safetensors(blob)), None)


def _is_safetensors(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy"):
            return True
    except (SafetensorError, OSError):
        return False


def _workloads(problem: Problem) -> dict[str, Workload]:
    definition, workloads = definition_in(problem.files[DEFINITION]), {}
    for name, case in _cases(problem).items():
        paths = _blob_paths(case)
        scalars = {key: each.value for key, each in case.inputs.items() if each.type == "scalar"}
        workloads[name] = Workload(
            name=name,
            source=problem.source,
            sizes_key=name,
            values=spelled({**case.axes, **scalars}),
            blobs={path: problem.blobs[path] for path in paths if path in problem.blobs},
            obstacle=_obstacle(problem, definition, paths),
            rule=_sol_rule(case) if problem.format == SOL.name else _flashinfer_rule(definition),
        )
    return workloads


def _obstacle(problem: Problem, definition: Definition, paths: list[str]) -> tuple[str, str] | None:
    if missing := [path for path in paths if path not in problem.blobs]:
        return "missing_file", (
            f"The workload reads {missing[0]:.300}, which is missing or is no safetensors file. "
            "Put it in its data set, or name that with FLASHINFER_TRACE_DIR. In a Git LFS "
            "checkout, run `git lfs pull`."
        )
    if problem.format == FLASHINFER.name and definition.op_type == "sampling":
        return "unsupported", "Sampling is judged by its distribution, which kettle does not do."
    return None


def _sol_rule(case: Case) -> PassRule:
    given = case.tolerance or Tolerance()
    return PassRule(
        atol=given.max_atol,
        rtol=given.max_rtol,
        matched_ratio=given.required_matched_ratio,
        error_cap=given.max_error_cap,
        allow_negative_inf=given.allow_negative_inf,
        refuses_zeros=True,
    )


def _flashinfer_rule(definition: Definition) -> PassRule | None:
    if definition.name.startswith("dsa_"):  # their checkers are no part of the data set
        return None
    return PassRule(either=True, matched_ratio=0.95 if definition.op_type == "moe" else 1)


def _mean_speedup(_problem: Problem, timings: Mapping[str, Timing]) -> Score:
    return Score(statistics.fmean(t.speedup for t in timings.values()), "mean speedup")


def _notes(problem: Problem) -> str:
    written = json.loads(problem.files[DEFINITION])
    keys = ("description", "axes", "constraints", "inputs", "outputs")
    lines = (f"{key}: {json.dumps(written[key])}" for key in keys if written.get(key))
    return "\n".join(["Its definition gives the inputs and the outputs, in order:", *lines])


SOL = Format(
    name="sol",
    benchmark="SOL-ExecBench",
    find=_find_sol,
    read=_read_sol,
    from_files=_from_files,
    workloads=_workloads,
    definitions=(RUN,),
    entry_name=RUN,
    timed="all",
    is_function=True,
    prefers_native=True,
    notes=_notes,
)
FLASHINFER = replace(
    SOL,
    name="flashinfer",
    benchmark="flashinfer-bench",
    find=_find_flashinfer,
    read=_read_flashinfer,
    score=_mean_speedup,
)
