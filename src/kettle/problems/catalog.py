"""Finding and naming problems: built in, single files, and folders such as KernelBench."""

import difflib
import functools
import os
from collections.abc import Callable, Collection
from pathlib import Path

from kettle.common.errors import UsageError
from kettle.problems.formats.format import LIMIT_BYTES, ProblemFile, name_within
from kettle.problems.formats.kernelbench import KERNELBENCH
from kettle.problems.formats.table import FORMATS
from kettle.problems.source import declared_value, read_source
from kettle.records.job import Problem

SUITE = Path(__file__).resolve().parents[1] / "suite"
# Variants of one operation share the solution that is named after the first.
_SOLVED_AS = {
    "core/geglu_gate": "swiglu_gate",
    "core/geglu_tanh_gate": "swiglu_gate",
    "core/layer_norm_residual": "layer_norm",
    "core/rms_norm_residual": "rms_norm",
    "core/rotary_query_key": "rotary_embedding",
}


def find_problems(
    spec: str,
    *,
    levels: Collection[int] = (),
    variant: str | None = None,
    ids: Collection[int] = (),
    skip: Callable[[UsageError], None] | None = None,
) -> list[Problem]:
    """The problems of a file, folder, suite or built-in name that pass the filters; never none.

    With `skip`, that hears of each unreadable one among several, and the others are returned.
    """
    entries = _entries(spec)
    chosen = [
        entry
        for entry in entries
        if (not levels or entry.level in levels)
        and (not ids or entry.number in ids)
        # PopcornBench's name for KernelBench's own files, which have no variant folder.
        and variant in (None, entry.variant or "original")
    ]
    if not chosen:
        raise UsageError(f"No problem in {spec} fits that selection. {_describe(entries)}")
    if missing := sorted(set(ids) - {entry.number for entry in chosen}):
        raise UsageError(f"The selection from {spec} has no problem with id {_listed(missing)}.")
    problems: list[Problem] = []
    for entry in chosen:
        try:
            problems.append(_load(entry))
        except UsageError as error:
            if skip is None or (entry is chosen[-1] and not problems):
                raise
            skip(error)
    return problems


def find_problem(spec: str) -> Problem:
    """The one problem that `spec` names."""
    first, *others = _entries(spec)
    if others:
        example = first.name if first.path.is_relative_to(SUITE) else first.path
        raise UsageError(f"{spec} holds {len(others) + 1} problems. Name one, such as {example}.")
    return _load(first)


def is_benchmark_file(path: Path) -> bool:
    """Whether it stands for a problem of another benchmark, as a `task.yml` does."""
    return any(any(form.find(path)) for form in FORMATS.values() if form.benchmark)


def builtin_problems() -> list[Problem]:
    return [_load(entry) for entry in _builtin_entries()]


def shipped_solution(problem: Problem, backend: str) -> str | None:
    """The tuned solution of a built-in problem. It is known by its text, as names can clash."""
    for entry in _builtin_entries():
        stem = _SOLVED_AS.get(entry.name, entry.path.stem)
        path = entry.path.parent / "solutions" / f"{stem}.{backend}.py"
        if path.is_file() and read_source(entry.path, LIMIT_BYTES) == problem.source:
            return read_source(path, LIMIT_BYTES)
    return None


def _builtin_entries() -> list[ProblemFile]:
    return [_builtin_entry(path) for path in sorted(SUITE.glob("*/*.py"))]


@functools.cache
def _builtin_entry(path: Path) -> ProblemFile:
    level = declared_value(read_source(path, LIMIT_BYTES), "LEVEL")
    name = name_within(SUITE, path)
    return ProblemFile(KERNELBENCH.name, path, name, level if isinstance(level, int) else None)


def _entries(spec: str) -> list[ProblemFile]:
    # These os.path functions never raise, whatever the text.
    location = os.path.expanduser(spec)  # noqa: PTH111
    builtin = [e for e in _builtin_entries() if spec.rstrip("/") in (e.name, e.path.parent.name)]
    if os.path.isdir(location):  # noqa: PTH112
        if entries := _found_in(Path(location).resolve()) or builtin:
            return entries
        raise UsageError(
            f"{spec} holds no problem: no Python file defines Model and get_inputs, "
            "or run and get_inputs, and no folder has another benchmark's format."
        )
    if os.path.exists(location):  # noqa: PTH110
        return _found_in(Path(os.path.abspath(location)))  # noqa: PTH100
    if builtin:
        return builtin
    raise UsageError(f"{spec!r} is not a file, a folder or a built-in problem. {_advice(spec)}")


def _found_in(place: Path) -> list[ProblemFile]:
    found = {entry.path: entry for each in FORMATS.values() for entry in each.find(place)}
    # In a benchmark's folder, other files that look like problems are copies or solutions.
    taken = {path.parent for path, entry in found.items() if FORMATS[entry.format].benchmark}
    found = {p: e for p, e in found.items() if FORMATS[e.format].benchmark or p.parent not in taken}
    entries = [_builtin_entry(p) if p.parent.parent == SUITE else e for p, e in found.items()]
    return sorted(entries, key=lambda e: (e.level or 0, e.variant or "", e.number or 0, e.name))


def _load(entry: ProblemFile) -> Problem:
    return FORMATS[entry.format].read(entry)


def _advice(spec: str) -> str:
    """The nearest built-in name, or the nearest file beside the one that was asked for."""
    choices: dict[str, str] = {}
    for entry in _builtin_entries():
        suite = entry.path.parent.name
        choices |= {suite: suite, entry.name: entry.name, entry.path.stem: entry.name}
    nearest = [choices[name] for name in difflib.get_close_matches(spec, choices, n=1)]
    folder, name = os.path.split(spec)
    try:
        beside = os.listdir(folder or ".")  # noqa: PTH208
    except (OSError, ValueError):
        beside = []
    nearest += [str(Path(folder, near)) for near in difflib.get_close_matches(name, beside, n=1)]
    if nearest:
        return f"Did you mean {' or '.join(nearest)}?"
    return "`kettle problems` lists the built-in ones."


def _describe(entries: list[ProblemFile]) -> str:
    levels = sorted({entry.level for entry in entries if entry.level is not None})
    variants = sorted({entry.variant for entry in entries if entry.variant})
    numbers = [entry.number for entry in entries if entry.number is not None]
    ids = f"{min(numbers)} to {max(numbers)}" if numbers else "none"
    return f"Levels: {_listed(levels)}. Variants: {_listed(variants)}. Ids: {ids}."


def _listed(values: Collection[object]) -> str:
    return ", ".join(map(str, values)) or "none"
