"""Finding and naming problems: built in, single files, and folders such as KernelBench."""

import difflib
import functools
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kettle.common.errors import UsageError
from kettle.problems.files import link_files
from kettle.problems.source import declared_value, read_source
from kettle.records.job import MIB, Problem

SUITE = Path(__file__).resolve().parents[1] / "suite"

_LIMIT_BYTES = 4 * MIB
_LEVEL = re.compile(r"level(\d+)")
_NUMBER = re.compile(r"(\d+)_")
# Matched on the text, so that a problem with a syntax error is still found and reported broken.
_DEFINITIONS = (
    re.compile(rb"^[ \t]*(?:class[ \t]+Model\b|Model[ \t]*=)", re.MULTILINE),
    re.compile(rb"^[ \t]*(?:def[ \t]+get_inputs\b|get_inputs[ \t]*=)", re.MULTILINE),
)
# PopcornBench keeps each size of `levelN/VARIANT/FILE` as `COPIES/SIZE/levelN/VARIANT/FILE`.
_COPIES = ("stress_refs", "stress_refs2")
_COPIED_SIZES = ("large", "awkward", "xl")
_SKIPPED_FOLDERS = {*_COPIES, "node_modules", "site-packages"}


@dataclass(frozen=True)
class _Entry:
    """What a file's path says about it."""

    path: Path
    name: str
    level: int | None = None
    number: int | None = None
    variant: str | None = None
    root: Path | None = None  # the folder that holds `levelN`


def find_problems(
    spec: str,
    *,
    levels: Collection[int] = (),
    variant: str | None = None,
    ids: Collection[int] = (),
) -> list[Problem]:
    """The problems of a file, folder, suite or built-in name that pass the filters; never none."""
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
    return [_load(entry) for entry in chosen]


def find_problem(spec: str) -> Problem:
    """The one problem that `spec` names."""
    first, *others = _entries(spec)
    if others:
        example = first.name if first.path.is_relative_to(SUITE) else first.path
        raise UsageError(f"{spec} holds {len(others) + 1} problems. Name one, such as {example}.")
    return _load(first)


def builtin_problems() -> list[Problem]:
    return [_load(entry) for entry in _builtin_entries()]


def shipped_solution(problem: Problem, backend: str) -> str | None:
    """The tuned solution of a built-in problem. It is known by its text, as names can clash."""
    for entry in _builtin_entries():
        path = entry.path.parent / "solutions" / f"{entry.path.stem}.{backend}.py"
        if path.is_file() and read_source(entry.path, _LIMIT_BYTES) == problem.source:
            return read_source(path, _LIMIT_BYTES)
    return None


def _builtin_entries() -> list[_Entry]:
    paths = sorted(SUITE.glob("*/*.py"))
    return [_builtin_entry(path) for path in paths]


@functools.cache
def _builtin_entry(path: Path) -> _Entry:
    level = declared_value(read_source(path, _LIMIT_BYTES), "LEVEL")
    return _Entry(path, _name(path, SUITE), level if isinstance(level, int) else None)


def _entries(spec: str) -> list[_Entry]:
    # These os.path functions never raise, whatever the text.
    location = os.path.expanduser(spec)  # noqa: PTH111
    builtin = [e for e in _builtin_entries() if spec.rstrip("/") in (e.name, e.path.parent.name)]
    if os.path.isdir(location):  # noqa: PTH112
        if entries := _folder_entries(Path(location).resolve()) or builtin:
            return entries
        raise UsageError(f"{spec} holds no problem: no Python file defines Model and get_inputs.")
    if os.path.exists(location):  # noqa: PTH110
        path = Path(os.path.abspath(location))  # noqa: PTH100
        return [_entry(path, path.parent)]
    if builtin:
        return builtin
    raise UsageError(f"{spec!r} is not a file, a folder or a built-in problem. {_advice(spec)}")


def _folder_entries(folder: Path) -> list[_Entry]:
    # A checkout's other folders hold prompt examples and tests that look like problems.
    if any(folder.glob("KernelBench/level*")):
        folder /= "KernelBench"
    entries = [_entry(path, folder) for path in _python_files(folder) if _is_problem(path)]
    uses = Counter(entry.name for entry in entries)
    entries = [
        entry if uses[entry.name] == 1 else replace(entry, name=_name(entry.path, folder))
        for entry in entries
    ]
    return sorted(entries, key=lambda e: (e.level or 0, e.variant or "", e.number or 0, e.name))


def _python_files(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = [f for f in folders if f[0] not in "._" and f not in _SKIPPED_FOLDERS]
        paths = (Path(parent, name) for name in files if name.endswith(".py") and name[0] != ".")
        yield from (path for path in paths if path.is_file())


def _is_problem(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            data = file.read(_LIMIT_BYTES)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    # With all but ASCII dropped, the same patterns fit UTF-16 and a byte order mark.
    text = data.translate(None, bytes([0, *range(128, 256)])).replace(b"\r", b"\n")
    return all(definition.search(text) for definition in _DEFINITIONS)


def _name(path: Path, base: Path) -> str:
    name = path.relative_to(base).as_posix().removesuffix(".py")
    return os.fsencode(name).decode(errors="replace")  # a file's name need not be valid UTF-8


def _entry(path: Path, folder: Path) -> _Entry:
    if path.parent.parent == SUITE:
        return _builtin_entry(path)
    number = int(found[1]) if (found := _NUMBER.match(path.name)) else None
    for level_folder in path.parents[:3]:
        if level := _LEVEL.fullmatch(level_folder.name):
            root = level_folder.parent
            variant = _name(path.parent, level_folder) if path.parent != level_folder else None
            return _Entry(path, _name(path, root), int(level[1]), number, variant, root)
    return _Entry(path, _name(path, folder), number=number)


def _load(entry: _Entry) -> Problem:
    source = read_source(entry.path, _LIMIT_BYTES)
    link_files(source, entry.path.parent)
    return Problem(
        name=entry.name,
        source=source,
        level=entry.level,
        number=entry.number,
        variant=entry.variant,
        sized_sources=_sized_sources(entry.path, entry.root) if entry.root else {},
    )


def _sized_sources(path: Path, root: Path) -> dict[str, str]:
    return {
        size: read_source(copy, _LIMIT_BYTES)
        for copies in _COPIES
        for size in _COPIED_SIZES
        if (copy := root / copies / size / path.relative_to(root)).is_file()
    }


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


def _describe(entries: list[_Entry]) -> str:
    levels = sorted({entry.level for entry in entries if entry.level is not None})
    variants = sorted({entry.variant for entry in entries if entry.variant})
    numbers = [entry.number for entry in entries if entry.number is not None]
    ids = f"{min(numbers)} to {max(numbers)}" if numbers else "none"
    return f"Levels: {_listed(levels)}. Variants: {_listed(variants)}. Ids: {ids}."


def _listed(values: Collection[object]) -> str:
    return ", ".join(map(str, values)) or "none"
