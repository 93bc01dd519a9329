"""KernelBench's format, with PopcornBench's variants and sizes: one Python file with `Model`.

The format `function` is the same file with `run` in its place, and `hub` one that loads a
Hugging Face model, as those of level 4 do.
"""

import ast
import inspect
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from kettle.common.syntax import try_parse
from kettle.problems import hub
from kettle.problems.files import link_files
from kettle.problems.formats.format import (
    LIMIT_BYTES,
    RUN,
    Format,
    Parts,
    ProblemFile,
    files_in,
    name_within,
)
from kettle.problems.replies import defines
from kettle.problems.source import declared_keys, read_source
from kettle.records.job import Problem, Workload

_LEVEL = re.compile(r"level(\d+)")
_NUMBER = re.compile(r"(\d+)_")
# PopcornBench keeps each size of `levelN/VARIANT/FILE` as `COPIES/SIZE/levelN/VARIANT/FILE`.
_COPIES = ("stress_refs", "stress_refs2")
_COPIED_SIZES = ("large", "awkward", "xl")


def _find(place: Path) -> list[ProblemFile]:
    if not place.is_dir():  # any file that no other format takes
        return [_located(place, place.parent)]
    # A checkout's other folders hold prompt examples and tests that look like problems.
    if any(place.glob("KernelBench/level*")):
        place /= "KernelBench"
    found = [_located(path, place) for path in files_in(place, ".py", _COPIES) if _is_problem(path)]
    uses = Counter(file.name for file in found)
    return [f if uses[f.name] == 1 else replace(f, name=name_within(place, f.path)) for f in found]


def _is_problem(path: Path) -> bool:
    # Leniently, so that a problem in another encoding is found, and refused by name when read.
    with path.open(encoding="ascii", errors="ignore") as file:
        source = file.read(LIMIT_BYTES).replace("\0", "")
    return defines(source, "get_inputs") and (defines(source, "Model") or _is_function(source))


def format_of(source: str) -> str:
    if _is_function(source):
        return FUNCTION.name
    return HUB.name if hub.named_models(source) else KERNELBENCH.name


def _is_function(source: str) -> bool:
    """Beside a `Model`, even an imported one, `run` is only a helper."""
    if defines(source, "Model") or not re.search(
        rf"(?m)^(?:def[ \t]+{RUN}\b|{RUN}[ \t]*=)", source
    ):
        return False
    nodes = ast.walk(tree) if (tree := try_parse(source)) else ()
    imported = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    return "Model" not in imported and not ("*" in imported and defines(source, "get_init_inputs"))


def _level_folder(path: Path) -> Path | None:
    return next((folder for folder in path.parents[:3] if _LEVEL.fullmatch(folder.name)), None)


def _located(path: Path, folder: Path) -> ProblemFile:
    number = int(found[1]) if (found := _NUMBER.match(path.name)) else None
    level = variant = None
    if level_folder := _level_folder(path):
        folder, level = level_folder.parent, int(level_folder.name.removeprefix("level"))
        variant = name_within(level_folder, path.parent) if path.parent != level_folder else None
    return ProblemFile(KERNELBENCH.name, path, name_within(folder, path), level, number, variant)


def _read(file: ProblemFile) -> Problem:
    source = read_source(file.path, LIMIT_BYTES)
    link_files(source, file.path.parent)
    level_folder = _level_folder(file.path)
    return Problem(
        name=file.name,
        source=source,
        level=file.level,
        number=file.number,
        variant=file.variant,
        sized_sources=_sized_sources(file.path, level_folder.parent) if level_folder else {},
        format=format_of(source),
    )


def _sized_sources(path: Path, root: Path) -> dict[str, str]:
    return {
        size: read_source(copy, LIMIT_BYTES)
        for copies in _COPIES
        for size in _COPIED_SIZES
        if (copy := root / copies / size / path.relative_to(root)).is_file()
    }


def _workloads(problem: Problem) -> dict[str, Workload]:
    """A size is an entry of `SIZES`, or a whole rescaled file."""
    keys, files = declared_keys(problem.source, "SIZES"), problem.sized_sources
    entries = {key: Workload(name=key, source=problem.source, sizes_key=key) for key in keys}
    return entries | {name: Workload(name=name, source=files[name]) for name in files}


def module_parts(module: ModuleType, sizes_key: str | None) -> Parts:
    _resize(module, sizes_key)
    return _parts(module, module.Model, module.get_init_inputs)


def _function_parts(module: ModuleType, sizes_key: str | None) -> Parts:
    _resize(module, sizes_key)
    return _parts(module, module.run, list)


def _resize(module: ModuleType, sizes_key: str | None) -> None:
    if sizes_key is not None:
        vars(module).update(module.SIZES[sizes_key])


def _parts(
    module: ModuleType, reference: Callable[..., Any], draw_arguments: Callable[[], object]
) -> Parts:
    fixed, least_bytes = getattr(module, "FIXED_INPUTS", ()), getattr(module, "least_bytes", None)
    scratch = getattr(module, "SCRATCH_INPUTS", ())
    parts = Parts(reference, draw_arguments, module.get_inputs, fixed, least_bytes, scratch)
    return replace(parts, check=_check_of(module))


def _check_of(module: ModuleType) -> Callable[[Any, Any], object] | None:
    """A helper of that name with other parameters is the problem's own business."""
    check = getattr(module, "check", None)
    if inspect.isfunction(check) and len(inspect.signature(check).parameters) == 2:
        return check
    return None


KERNELBENCH = Format(
    name="kernelbench",
    find=_find,
    read=_read,
    workloads=_workloads,
    definitions=("Model", "get_inputs", "get_init_inputs"),
    parts=module_parts,
)
FUNCTION = replace(
    KERNELBENCH,
    name="function",
    find=lambda _: (),  # these files are found with the others, and told apart when they are read
    definitions=(RUN, "get_inputs"),
    parts=_function_parts,
    entry_name=RUN,
    is_function=True,
)
HUB = replace(KERNELBENCH, name=hub.FORMAT, find=FUNCTION.find, parts=None)
