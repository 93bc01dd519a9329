"""Importing a solution: one Python file, several, or an extension in C++ or CUDA."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.utils import cpp_extension

from kettle.problems.formats.format import MODEL_NEW, Format
from kettle.problems.solutions import CompileOptions, SolutionFiles, solution_files
from kettle.worker.formats.adapter import Entry
from kettle.worker.programs.loading import (
    SOLUTION_FOLDER,
    MissingDefinition,
    import_source,
    lay_out,
)
from kettle.worker.programs.popcorn import Popcorn
from kettle.worker.tracing.own_calls import OwnCalls


def import_solution(source: str, form: Format, own_calls: OwnCalls) -> Entry:
    solution = solution_files(source, form)
    if solution is None:
        only = import_source("solution", source, Popcorn(), ())
        return Entry(_defined(only, "solution.py", form.entry_name))
    declared = solution.manifest.spec.destination_passing_style if solution.manifest else None
    if solution.is_native and solution.uses_tvm_ffi:
        target = _defined(_build_for_tvm(solution, form), solution.entry_file, solution.entry_name)
        return Entry(own_calls.follow_function(target, solution.entry_name), declared is not False)
    module = _build(solution, form) if solution.is_native else _import(solution)
    return Entry(_defined(module, solution.entry_file, solution.entry_name), declared)


def _defined(module: object, file: str, name: str) -> Any:
    # Beside a ModelNew, a class `Model` is a copy of the reference.
    for each in (MODEL_NEW, name) if name == "Model" else (name,):
        if callable(found := getattr(module, each, None)):
            return found
    raise MissingDefinition(f"{file} does not define `{name}`.")


def _import(solution: SolutionFiles) -> object:
    """By its dotted name, so that relative imports work."""
    lay_out(SOLUTION_FOLDER, solution.files)
    module = importlib.import_module(solution.entry_file.removesuffix(".py").replace("/", "."))
    sys.modules.setdefault("solution", module)  # where the classes of arguments are looked for
    return module


def _build_for_tvm(solution: SolutionFiles, form: Format) -> object:
    tvm_ffi, info = map(importlib.import_module, ("tvm_ffi", "tvm_ffi.libinfo"))
    libraries = [f"-L{Path(info.find_libtvm_ffi()).parent}", "-ltvm_ffi"]
    libraries += ["-lcuda", "-lcublas"] if solution.uses_cuda else []
    headers = info.find_include_path(), info.find_dlpack_include_path()
    return tvm_ffi.load_module(_build(solution, form, headers, libraries, is_python_module=False))


def _build(
    solution: SolutionFiles,
    form: Format,
    headers: Sequence[str] = (),
    libraries: Sequence[str] = (),
    *,
    is_python_module: bool = True,
) -> object:
    folder = lay_out(SOLUTION_FOLDER, solution.files)
    options = solution.manifest.spec.compile_options if solution.manifest else None
    options = options or CompileOptions(cuda_cflags=form.cuda_flags, ld_flags=())
    linked = [flag for flag in options.ld_flags if solution.uses_cuda or flag != "-lcuda"]
    return cpp_extension.load(
        "solution",
        [str(folder / path) for path in solution.compiled],
        extra_cflags=list(options.cflags),
        extra_cuda_cflags=list(options.cuda_cflags),
        extra_ldflags=[*linked, *libraries],
        extra_include_paths=[str(folder), *headers],
        with_cuda=solution.uses_cuda,
        is_python_module=is_python_module,
    )
