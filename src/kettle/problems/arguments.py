"""Problems, solutions and paths, in the forms in which a Python caller may give them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from kettle.common.errors import UsageError
from kettle.common.text import plain_lines
from kettle.problems.catalog import find_problem
from kettle.problems.formats.kernelbench import format_of
from kettle.problems.formats.table import FORMATS
from kettle.problems.solutions import is_packed, read_solution, unpack
from kettle.records.job import Limits, Problem

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
Source = PathLike  # text if it has a line break, else a path or a built-in name


def problem_from(problem: Source) -> Problem:
    if isinstance(problem, str) and "\n" in problem:
        source = plain_lines(problem)
        if is_packed(source):
            return problem_of_files(unpack(source, flat=True))
        return Problem(name="problem", source=source, format=format_of(source))
    if not isinstance(problem, str | os.PathLike):
        raise UsageError(
            f"A problem is a path, a built-in name or source text, not a {type(problem).__name__}. "
            "kettle.new makes a problem file from a module."
        )
    return find_problem(os.fspath(problem))


def problem_of_files(files: Mapping[str, str]) -> Problem:
    """Another benchmark's problem, from the texts in its folder. It reads nothing else."""
    found = (form.from_files(files) for form in FORMATS.values() if form.from_files)
    if (problem := next(filter(None, found), None)) is None:
        raise UsageError("These files are not a problem in any format that kettle knows.")
    return problem


def solution_from(solution: Source, limits: Limits) -> str:
    # `json.dumps` writes a solution.json on one line.
    if isinstance(solution, str) and ("\n" in solution or solution[:2] in ("", '{"')):
        return solution
    if not isinstance(solution, str | os.PathLike):
        raise UsageError(f"A solution is a path or source text, not a {type(solution).__name__}.")
    return read_solution(Path(solution).expanduser(), limits.source_bytes)


def paths_from(paths: Paths) -> tuple[Path, ...]:
    try:
        several = [paths] if isinstance(paths, str | os.PathLike) else paths
        return tuple(Path(path).expanduser().absolute() for path in several)
    except TypeError:
        raise UsageError(f"A path is a string or a Path, not {paths!r}.") from None
