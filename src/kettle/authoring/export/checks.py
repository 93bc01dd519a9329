"""Before a kernel is exported, the judge grades the very text that the user will import."""

import ast
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from kettle.authoring.rendering import render
from kettle.common.errors import MachineError, UsageError
from kettle.common.syntax import try_parse
from kettle.executor.base import Executor, Progress
from kettle.executor.grader import Grader
from kettle.problems.formats.format import RUN
from kettle.problems.formats.table import FORMATS
from kettle.records.baselines import with_the_strongest
from kettle.records.job import Job, Problem, Settings
from kettle.records.result import Result
from kettle.runs.candidate import Candidate

_ONLY_IN_KETTLE = re.compile(r"^\s*(?:from|import) (kernelbench|kettle)\b|\b(popcorn_pri)\.", re.M)


class Unfit(Exception):
    """The kernel was correct in its run, but would not serve outside kettle."""


@dataclass(frozen=True)
class Checked:
    module: str
    result: Result
    loads_once: bool  # it follows a state_dict only until its first call


async def verify(
    candidate: Candidate, executor: Executor, progress: Progress, given: Settings
) -> Checked:
    """What the user has `given` replaces the run's settings."""
    if needed := _ONLY_IN_KETTLE.search(candidate.solution):
        raise Unfit(f"It uses {needed[1] or needed[2]}, which exists only inside kettle.")
    problem = candidate.started.problem
    kind, ran = (await executor.machine()).device.kind, candidate.started.settings
    ran = ran.model_copy(update={"baselines": with_the_strongest(ran.baselines, kind)})
    # One seed for all, so that the shapes that the module names are those of the last check.
    changes = {"stock_build": True, "classic": False, "energy": False, "seed": secrets.randbits(48)}

    async def grade(problem: Problem, solution: str, *, timing: bool) -> Result:
        settings = ran.updated(given).model_copy(update=changes | {"timing": timing})
        job = Job(task="evaluate", problem=problem, solution=solution, settings=settings)
        result = await Grader(executor).run(job, Result, progress)
        if result.verdict == "harness_error":
            raise MachineError(result.message)
        if result.verdict == "problem_error":
            raise UsageError(f"{problem.name} cannot be run here. {result.message}")
        return result

    def module(name: str, known: Result, loads_once: bool) -> str:
        return render(
            "module.py.jinja",
            header=_header(problem.name),
            kernel=_renamed(_with_its_import(candidate.solution), "ModelNew", "ExportedKernel"),
            name=name,
            arguments=_argument_names(problem.source),
            on_gpu=kind == "cuda",
            inputs=known.inputs,
            eval_mode=known.eval_mode,
            loads_once=loads_once,
        )

    async def finish(text: str, loads_once: bool) -> Checked:
        # The judge loads weights after the first call, and copes with those that are not taken.
        lenient = "\nModelNew.refuses_late_loads = False\n" * loads_once
        result = await grade(problem, text + lenient, timing=True)
        if result.verdict != "correct":
            raise Unfit(f"Under the stock build it is {result.verdict}. {result.message}")
        return Checked(text, result, loads_once)

    progress(f"Building {problem.name} as PyTorch alone would")
    if FORMATS[problem.format].is_function:
        plain = await grade(problem, candidate.solution, timing=False)  # gives this seed's shapes
        if plain.verdict != "correct":
            raise Unfit(f"Under the stock build it is {plain.verdict}. {plain.message}")
        return await finish(_function(candidate, plain, on_gpu=kind == "cuda"), loads_once=False)
    for loads_once in (False, True):
        exported = module("ExportedModule", candidate.result, loads_once)
        solution = render("loading_solution.py.jinja", module=exported, loads_once=loads_once)
        loaded = await grade(_passing_its_weights(problem), solution, timing=False)
        if loaded.verdict == "correct":
            break
        if loaded.verdict == "compile_error":
            raise Unfit(f"It fails under the stock build. {loaded.message}")
    else:
        raise Unfit(
            "It is not correct once it is given the original's state_dict. A kernel must keep "
            "the weights' names and shapes, and derive nothing from them in __init__. "
            f"{loaded.message}"
        )

    return await finish(module("ModelNew", loaded, loads_once), loads_once)


def _function(candidate: Candidate, known: Result, *, on_gpu: bool) -> str:
    problem = candidate.started.problem
    tree = try_parse(problem.source)
    return render(
        "function.py.jinja",
        header=f"A faster {problem.name}, with no backward pass. verified.json says what was "
        "checked.\nCall `run` as you would that of problem.py.",
        kernel=_with_its_import(candidate.solution),
        arguments=_parameters(tree.body if tree else (), RUN),
        on_gpu=on_gpu,
        inputs=known.inputs,
        eval_mode=False,
    )


def _with_its_import(kernel: str) -> str:
    """A worker has imported torch.utils.cpp_extension, which `import torch` alone does not."""
    if "utils.cpp_extension." not in kernel:
        return kernel
    futures = re.finditer(r"^from __future__ import (?:\([^)]*\))?.*\n", kernel, re.M)
    start = max((each.end() for each in futures), default=0)
    return f"{kernel[:start]}import torch.utils.cpp_extension\n{kernel[start:]}"


def _passing_its_weights(problem: Problem) -> Problem:
    """Its constructor's first argument becomes a state_dict, whose values have all changed."""

    def changed(source: str) -> str:
        renamed = _renamed(source, "Model", "ExportedProblem")
        return render("loading_problem.py.jinja", problem=renamed)

    sized = {size: changed(source) for size, source in problem.sized_sources.items()}
    return problem.model_copy(update={"source": changed(problem.source), "sized_sources": sized})


def _renamed(source: str, old: str, new: str) -> str:
    """A subclass cannot simply take over the name: `super(ModelNew, self)` would never end."""
    return re.sub(rf"(?<![\w.]){old}\b", new, source)


def _argument_names(problem: str) -> tuple[str, ...]:
    tree = try_parse(problem)
    models = [n for n in (tree.body if tree else ()) if getattr(n, "name", "") == "Model"]
    return _parameters(getattr(models[-1], "body", ()) if models else (), "forward")[1:]


def _parameters(body: Sequence[ast.stmt], function: str) -> tuple[str, ...]:
    for node in reversed(body):
        if isinstance(node, ast.FunctionDef) and node.name == function:
            return tuple(each.arg for each in (*node.args.posonlyargs, *node.args.args))
    return ()


def _header(problem: str) -> str:
    return (
        f"A faster {problem}, for the forward pass only. verified.json says what was checked.\n\n"
        "    fast = ModelNew(...)  # with the arguments of get_init_inputs() in problem.py\n"
        "    fast.load_state_dict(original.state_dict())"
    )
