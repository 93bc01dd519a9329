"""kettle's commands as Python functions."""

import asyncio
import functools
import os
import warnings
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from kettle.agent.plan import Plan, make_plan
from kettle.authoring import new as new_problem
from kettle.authoring.export import export_best, plan_folders
from kettle.authoring.export.candidates import find_offers
from kettle.common.errors import MachineError, UsageError
from kettle.common.event_loop import wait_for
from kettle.executor.base import Executor
from kettle.executor.grader import Grader
from kettle.executor.opening import shared_executor
from kettle.problems.arguments import (
    PathLike,
    Paths,
    Source,
    paths_from,
    problem_from,
    solution_from,
)
from kettle.records.events import Best, Ending
from kettle.records.job import Job, Settings
from kettle.records.job_record import Verdict
from kettle.records.options import build, declared, documents, refuse_unknown
from kettle.records.result import Result
from kettle.report.site import write_report
from kettle.runs.folder import REPORT_FOLDER, default_run_folder
from kettle.scores.best_baseline import against_best_baseline, closing_lines
from kettle.search.options import Search
from kettle.search.run import run_problems, winners

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Episode:
    """How `optimize` ended. Where no kernel was graded, there is no result and no solution."""

    ending: Ending
    message: str
    folder: Path  # the run folder, which `export` takes
    report: Path
    result: Result | None = field(repr=False)
    solution: str | None = field(repr=False)
    best: Best | None = field(default=None, repr=False)  # the fastest, even if not submitted

    @property
    def verdict(self) -> Verdict | None:
        return self.result.verdict if self.result else None

    @property
    def beats_best_baseline(self) -> bool | None:
        """None where only eager PyTorch was tried, or nothing was timed."""
        standing = against_best_baseline(self.result)
        return standing.beats if standing else None


def _blocking(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    @functools.wraps(function)
    def blocking(*args: P.args, **kwargs: P.kwargs) -> T:
        return wait_for(function(*args, **kwargs))

    blocking.__name__ = blocking.__qualname__ = function.__name__.removesuffix("_async")
    return blocking


@documents(Settings)
async def evaluate_async(
    problem: Source,
    solution: Source,
    *,
    device: str = "auto",
    readable: Paths = (),
    progress: Callable[[str], None] | None = None,
    **settings: Any,
) -> Result:
    """Grade a solution. Each of the two is a path, or source text if it has a line break.

    `settings` are the options of `kettle eval`:
    """
    grading = build(Settings, settings)
    source = solution_from(solution, grading.limits)
    job = Job(task="evaluate", problem=problem_from(problem), solution=source, settings=grading)
    return await Grader(shared_executor(device, readable)).run(job, Result, progress)


@documents(Settings)
async def evaluate_many_async(
    problem: Source,
    solutions: Iterable[Source],
    *,
    device: str = "auto",
    readable: Paths = (),
    progress: Callable[[str], None] | None = None,
    **settings: Any,
) -> list[Result]:
    """Grade several solutions of one problem, and return one result for each, in order.

    `settings` are the options of `kettle eval`:
    """
    if isinstance(solutions, str | os.PathLike) or not isinstance(solutions, Iterable):
        raise UsageError("`solutions` is a list of paths or source texts. For one, use evaluate.")
    grading, found = build(Settings, settings), problem_from(problem)
    sources = [solution_from(solution, grading.limits) for solution in solutions]
    jobs = [Job(task="evaluate", problem=found, solution=s, settings=grading) for s in sources]

    def tell(index: int, result: Result) -> None:
        if progress:
            progress(f"Solution {index + 1} of {len(jobs)}: {result.verdict}")

    return await Grader(shared_executor(device, readable)).grade_many(jobs, tell)


@documents(Plan, Search)
async def optimize_async(
    problem: Source,
    *,
    model: str,
    model_options: Mapping[str, object] | None = None,
    budget: Mapping[str, float] | None = None,
    out: PathLike | None = None,
    device: str = "auto",
    readable: Paths = (),
    progress: Callable[[str], None] | None = None,
    **settings: Any,
) -> Episode:
    """Have a model write a kernel. The kernel, the log and the report go to the run folder `out`.

    The same `out` resumes. Of several episodes, the one with the best kernel is returned.
    `settings` are the options of `kettle run`. The model's and the budget's may also come in the
    two dicts:
    """
    named = {name: value for name, value in settings.items() if value is not None}
    given = {**(model_options or {}), **(budget or {}), **named, "model": model}
    refuse_unknown(given | settings, declared(Plan) | declared(Search))
    search = build(Search, {key: given.pop(key, None) for key in declared(Search)})
    plan = make_plan(given)
    problems = [problem_from(problem)]
    (folder,) = paths_from(default_run_folder() if out is None else out)
    executor = shared_executor(device, readable)
    endings = await run_problems(executor, problems, plan, folder, search, progress=progress)
    if not endings:
        raise UsageError(f"{folder} has reached its cap, and no episode in it has ended.")
    (ended,) = winners(endings).values()
    report = await asyncio.to_thread(write_report, [folder], folder / REPORT_FOLDER)
    if ended.result is None and ended.ending in ("provider_error", "machine_error"):
        raise MachineError(f"{ended.message} The log is in {folder}.")
    if progress and (standing := against_best_baseline(ended.result)):
        progress(standing.sentence)
    return Episode(
        ended.ending, ended.message, folder, report, ended.result, ended.solution, ended.best
    )


evaluate = _blocking(evaluate_async)
evaluate_many = _blocking(evaluate_many_async)
optimize = _blocking(optimize_async)


def new(
    path: PathLike,
    module: object,
    args: object = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    examples: Sequence[object] | None = None,
    fixed: str | Collection[str] = (),
    overwrite: bool = False,
    device: str = "auto",
    readable: Paths = (),
) -> Path:
    """Write and check a problem for `module(*args, **kwargs)`. Its weights go beside it.

    `module` may be a function. `examples` gives several calls, each a tuple or a dict of arguments,
    which become the problem's sizes.
    Inputs are drawn like the examples, but those named in `fixed` keep the examples' values.
    """
    (file,) = paths_from(path)
    new_problem.check_free(file, overwrite=overwrite)
    executor = shared_executor(device, readable)
    names = [fixed] if isinstance(fixed, str) else fixed
    calls = new_problem.calls_from(args, kwargs, examples)
    new_problem.write_captured(
        file, module, calls, names, paths_from(readable), overwrite=overwrite
    )
    for warning in wait_for(new_problem.check(file, executor)):
        warnings.warn(warning, stacklevel=2)
    return file


@documents(Settings)
def export(
    run: Source,
    problem: Source | None = None,
    *,
    out: PathLike,
    overwrite: bool = False,
    format: str = "module",
    device: str | None = None,
    readable: Paths = (),
    progress: Callable[[str], None] | None = None,
    **settings: Any,
) -> list[Path]:
    """Check a run's best kernels again, write them as modules, and return the modules' paths.

    `export(problem, solution, out=...)` takes one solution, and needs no run.
    With `format="sol"`, it writes SOL-ExecBench's solution.json in place of a module.
    `settings` are the options of `kettle export`:
    """

    def executor_for(kind: str) -> Executor:
        return shared_executor(device or kind, readable)

    given = build(Settings, settings)
    (out_folder,) = paths_from(out)
    folders = plan_folders(find_offers(run, problem, given), out_folder, overwrite=overwrite)
    exports = [
        wait_for(
            export_best(
                candidates, folder, executor_for, progress, given, overwrite=overwrite, form=format
            )
        )
        for folder, candidates in folders.items()
    ]
    if progress:
        for line in closing_lines({each.problem: each.result for each in exports}):
            progress(line)
    notes = [warning for each in exports for warning in each.warnings]
    if not (modules := [each.module for each in exports if each.module]):
        raise UsageError("\n".join(["No kernel is fit to export.", *notes]))
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return modules
