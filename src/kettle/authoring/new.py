"""Writing a new problem file."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from kettle.authoring.rendering import render
from kettle.common.errors import MachineError, UsageError
from kettle.common.files import writing
from kettle.executor.base import Executor, Progress
from kettle.executor.grader import Grader
from kettle.problems.catalog import find_problem
from kettle.problems.workloads import named_workloads
from kettle.records.flags import warnings_for
from kettle.records.job import Job, Settings
from kettle.records.result import ProblemCheck

CAPTURED = "as captured by `kettle new`"  # in the docstring of such a problem


def check_free(path: Path, *, overwrite: bool) -> None:
    if path.suffix != ".py" or path.is_dir():
        raise UsageError(f"{path} cannot be a problem file. Name a file that ends in .py.")
    if os.path.lexists(path) and not overwrite:
        raise UsageError(f"{path} exists. Choose another name, or ask to overwrite it.")


def write_blank(path: Path, *, overwrite: bool = False) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _write(path, render("blank.py.jinja"), overwrite)


def calls_from(
    args: object, kwargs: Mapping[str, object] | None, examples: Sequence[object] | None
) -> list[tuple[object, Mapping[str, object]]]:
    """Each of `examples` is a tuple of arguments, or a dict of them by name."""
    if examples is None:
        return [(args, kwargs or {})]
    if kwargs or not (isinstance(args, tuple) and not args):
        raise UsageError("Give either args and kwargs, or examples.")
    if not isinstance(examples, list | tuple) or not examples:
        raise UsageError("examples must be a list of calls, each a tuple or a dict of arguments.")
    return [((), each) if isinstance(each, Mapping) else (each, {}) for each in examples]


def write_captured(
    path: Path,
    subject: object,
    calls: Sequence[tuple[object, Mapping[str, object]]],
    fixed: Collection[str],
    readable: Sequence[Path],
    *,
    overwrite: bool = False,
) -> None:
    from kettle.authoring.capture import capture  # whoever has a module has imported torch

    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _write(path, capture(path, subject, calls, fixed, readable), overwrite)


def _write(path: Path, text: str, overwrite: bool) -> None:
    check_free(path, overwrite=overwrite)  # again: loading and saving a module takes a while
    with path.open("w" if overwrite else "x", encoding="utf-8") as file:
        file.write(text)


async def check(path: Path, executor: Executor, progress: Progress | None = None) -> list[str]:
    """Put the new problem through the judge's trials, and return what to warn of."""
    problem = find_problem(str(path))
    settings = Settings(sizes=tuple(named_workloads(problem)))
    job = Job(task="check_problem", problem=problem, settings=settings)
    checked = await Grader(executor).run(job, ProblemCheck, progress)
    if failure := checked.failure:
        if failure.verdict != "problem_error":
            raise MachineError(f"{path} is written, but could not be checked. {failure.message}")
        advice = _advice(failure.message, problem.source)
        raise UsageError(f"{path} is written, but does not pass. {failure.message}\n{advice}")
    return warnings_for(checked.flags)


def _advice(message: str, source: str) -> str:
    missing = re.search(r"name '(\w+)' is not defined", message)
    if missing and f"\n{missing[1]} = load_saved()" in source:
        return (
            f"A decorator, a default or a class body uses {missing[1]}, which is loaded only after "
            "the code is defined. Use it only inside functions, or name your package as readable."
        )
    return "If the drawn inputs are at fault, edit its get_inputs(), or name them as fixed."
