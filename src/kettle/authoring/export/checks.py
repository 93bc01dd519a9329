"""Before a kernel is exported, the judge grades it as the user's program will build and call it."""

import ast
import re
from dataclasses import dataclass

from kettle.authoring.export.verification import Unfit, establish_guard, refuse_blameless
from kettle.common.errors import spell
from kettle.common.syntax import try_parse
from kettle.executor.base import Executor, Progress
from kettle.executor.grader import Grader
from kettle.problems.formats.sol import DEFINITION
from kettle.problems.formats.table import FORMATS
from kettle.problems.solutions import solution_files
from kettle.problems.source import declared_value
from kettle.problems.workloads import select_workloads
from kettle.records.baselines import with_the_strongest
from kettle.records.guard import Guard
from kettle.records.job import Job, Problem, Settings
from kettle.records.result import Result

_ONLY_IN_KETTLE = re.compile(r"^\s*(?:from|import) (kernelbench|kettle)\b|\b(popcorn_pri)\.", re.M)
_ABOUT_INPUTS = ("get_inputs", "get_init_inputs", "least_bytes", "check")


@dataclass(frozen=True)
class Offer:
    """A kernel to export, with the settings that it is to pass under."""

    problem: Problem
    solution: str
    settings: Settings
    origin: str  # its episode, or its file
    device_kind: str = "auto"
    model: str | None = None


@dataclass(frozen=True)
class Checked:
    result: Result
    guard: Guard


async def verify(offer: Offer, executor: Executor, progress: Progress, given: Settings) -> Checked:
    """The baselines that the user has `given` replace the offer's."""
    if needed := _ONLY_IN_KETTLE.search(offer.solution):
        raise Unfit(f"It uses {needed[1] or needed[2]}, which exists only inside kettle.")
    if (form := FORMATS[offer.problem.format]).benchmark or solution_files(offer.solution, form):
        advice = f" Try {spell('format', 'sol')}." if DEFINITION in offer.problem.files else ""
        raise Unfit(
            f"Only one Python file, for a problem of kettle's format, makes a module.{advice}"
        )
    problem, kind = offer.problem, (await executor.machine()).device.kind
    baselines = with_the_strongest(offer.settings.baselines, kind)
    settings = offer.settings.model_copy(update={"baselines": baselines}).updated(given)
    stock = {"stock_build": True, "classic": False, "energy": False, "seed": None}
    if "timing" not in given.model_fields_set:
        stock["timing"] = True
    progress(f"Building {problem.name} as PyTorch alone would")
    job = Job(
        task="evaluate",
        problem=problem,
        solution=offer.solution,
        settings=settings.model_copy(update=stock),
    )
    result = await Grader(executor).run(job, Result, progress)
    refuse_blameless(result.failure, problem)
    if result.verdict != "correct":
        raise Unfit(f"Under the stock build it is {result.verdict}. {result.message}")
    sizes = _of_one_original(problem, settings)
    settings = settings.model_copy(update={"sizes": sizes, "stock_build": True})
    guard = await establish_guard(problem, offer.solution, settings, executor, progress)
    return Checked(result, guard)


def _of_one_original(problem: Problem, settings: Settings) -> tuple[str, ...]:
    """The folder's original is that of the last size. Other sizes may set globals that it reads."""
    *_, last = workloads = select_workloads(problem, settings.sizes)
    tree, sizes = try_parse(last.source), declared_value(last.source, "SIZES")
    read = {
        node.id
        for each in (tree.body if tree else ())
        if isinstance(each, ast.ClassDef | ast.FunctionDef) and each.name not in _ABOUT_INPUTS
        for node in ast.walk(each)
        if isinstance(node, ast.Name)
    }

    def seen_by_it(key: str | None) -> object:
        if not isinstance(sizes, dict):
            return key
        return {name: value for name, value in sizes.get(key, {}).items() if name in read}

    alike = (each for each in workloads if each.source == last.source)
    wanted = seen_by_it(last.sizes_key)
    return tuple(each.name for each in alike if each.name and seen_by_it(each.sizes_key) == wanted)
