"""Importing a solution: one Python file, several, or an extension in C++ or CUDA."""

import importlib
import sys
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


def import_solution(source: str, form: Format) -> Entry:
    solution = solution_files(source, form)
    if solution is None:
        only = import_source("solution", source, Popcorn(), ())
        return Entry(_defined(only, "solution.py", form.entry_name))
    module = _build(solution, form) if solution.is_native else _import(solution)
    target = _defined(module, solution.entry_file, solution.entry_name)
    return Entry(
        target, solution.manifest.spec.destination_passing_style if solution.manifest else None
    )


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


def _build(solution: SolutionFiles, form: Format) -> object:
    folder = lay_out(SOLUTION_FOLDER, solution.files)
    options = solution.manifest.spec.compile_options if solution.manifest else None
    options = options or CompileOptions(cuda_cflags=form.cuda_flags, ld_flags=())
    return cpp_extension.load(
        "solution",
        [str(folder / path) for path in solution.compiled],
        extra_cflags=list(options.cflags),
        extra_cuda_cflags=list(options.cuda_cflags),
        extra_ldflags=[flag for flag in options.ld_flags if solution.uses_cuda or flag != "-lcuda"],
        extra_include_paths=[str(folder)],
        with_cuda=solution.uses_cuda,
    )
