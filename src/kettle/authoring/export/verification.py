"""Having the judge establish what a kernel may be run on."""

import json
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from kettle.authoring.export.cases import for_copies, with_any_values, without_failed
from kettle.authoring.export.dimensions import (
    Trial,
    covers,
    rigid,
    shapes_with,
    widened,
    widened_at_once,
)
from kettle.backends.table import detect_backend
from kettle.common.errors import MachineError, UsageError
from kettle.executor.base import Executor, Progress
from kettle.executor.grader import Grader
from kettle.problems.formats.format import MODEL_NEW
from kettle.problems.formats.table import FORMATS
from kettle.problems.source import communicates
from kettle.problems.workloads import select_workloads
from kettle.records.description import Description
from kettle.records.device import Device
from kettle.records.guard import Case, Group, Guard, KernelFacts, OriginalFacts
from kettle.records.job import Job, Problem, Settings, Workload
from kettle.records.job_record import Failure
from kettle.records.result import Result

# The most elements that a trial's operators may make in all. In fp64 that is 4 GiB on a GPU.
_BUDGETS = {"cuda": 2**29, "cpu": 2**23}
_MOST_OPERATORS = 4096  # so a loop over a dimension does not grow without end
_TIMES_ITS_OWN = 4  # a case near the budget is still tried at larger sizes, up to twice the budget
_TRIALS_PER_LIMIT = 8
_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}
_RENAMED = "ExportedKernel"

_Twisted = tuple[
    Trial, str | None
]  # and what else differs: the tensors' offsets, or ignored labels


class Unfit(Exception):
    """The kernel may be correct in the judge, but would not serve outside kettle."""


async def establish_guard(
    problem: Problem,
    solution: str,
    settings: Settings,
    executor: Executor,
    progress: Progress | None = None,
    *,
    varying: Collection[tuple[str, int]] | None = None,
    any_size: bool = False,
) -> Guard:
    """Grades it untimed, on the sizes in `settings` and on others around them.

    With `varying`, only dimensions are tried that include one of these inputs' axes.
    `any_size` says that the kernel is known to take any size, so a few are enough to try.
    """
    device = (await executor.machine()).device
    untimed = {"timing": False, "classic": False, "energy": False, "baselines": ("eager",)}
    settings = settings.model_copy(update=untimed | {"seed": None})
    verifier = _Verifier(problem, solution, settings, executor, progress, device, varying, any_size)
    return await verifier.run()


def refuse_blameless(failure: Failure | None, problem: Problem) -> None:
    """These say nothing of the kernel."""
    if failure and failure.verdict == "harness_error":
        raise MachineError(failure.message)
    if failure and failure.verdict == "problem_error":
        raise UsageError(f"{problem.name} cannot be run here. {failure.message}")


@dataclass(frozen=True)
class _Found:
    workload: Workload
    case: Case
    original: OriginalFacts
    kernel: KernelFacts


@dataclass
class _Verifier:
    problem: Problem
    solution: str
    settings: Settings
    executor: Executor
    progress: Progress | None
    device: Device
    varying: Collection[tuple[str, int]] | None
    any_size: bool

    async def run(self) -> Guard:
        workloads = select_workloads(self.problem, self.settings.sizes)
        found = [await self._ask(workload) for workload in workloads]
        found.sort(key=lambda each: -sum(math.prod(map(int, t.shape)) for t in each.case.inputs))
        guard = self._bare_guard.model_copy(
            update={
                "parameters": found[0].original.parameters,
                "classes": {k: v for each in found for k, v in each.original.classes.items()},
                "any_stream": all(each.kernel.any_stream for each in found),
                "backward_once": any(each.kernel.backward_once for each in found),
                "sources": {k: v for each in found for k, v in each.original.sources.items()},
            }
        )
        found = [each for each in found if each.original.parameters == guard.parameters]
        failure = None
        if all(each.kernel.can_share for each in found):
            try:
                return await self._with_cases(guard, found)
            except Unfit as unfit:
                failure = unfit
        weights = [weight for each in found for weight in each.case.weights]
        if not weights or any(weight.written and weight.kernel_name for weight in weights):
            raise failure or Unfit("It must keep the buffers that it updates as the original does.")
        self.settings = self.settings.model_copy(update={"backward": False})
        copying = guard.model_copy(update={"weights": "copied", "any_stream": False})
        return await self._with_cases(copying, found)

    async def _with_cases(self, guard: Guard, found: Sequence[_Found]) -> Guard:
        cases: list[Case] = []
        for each in found:
            case = each.case if guard.weights == "shared" else for_copies(each.case)
            if not any(covers(earlier, rigid(with_any_values(case))) for earlier in cases):
                cases.append(await self._case(guard, each, case))
        return guard.model_copy(update={"cases": tuple(cases)})

    async def _case(self, guard: Guard, found: _Found, case: Case) -> Case:
        own: Trial = [shapes_with(case, {})]
        loosened = any(each.digest for each in case.inputs)

        async def judge(trials: Sequence[Trial]) -> list[bool]:
            result = await self._grade(guard, found, case, [(t, None) for t in trials], loosened)
            passed = {tuple(re.findall(r"\[[\d, ]*\]", " ".join(each))) for each in result.inputs}
            outcomes = [
                verdict == "correct" and all(_is_among(shapes, passed) for shapes in trial)
                for verdict, trial in zip(_verdicts(result), trials, strict=False)
            ]
            return outcomes or [False]

        if self.any_size and not loosened:
            groups = [each for each in found.original.groups if self._may_vary(each, case, False)]
            if wide := await widened_at_once(case, groups, judge):
                return wide
        twists = ["offset"] * bool(case.inputs) + ["ignored"] * bool(found.original.ignored)
        first = [(own, twist) for twist in (None, *twists)]
        result = await self._grade(guard, found, case, first, loosened)
        if loosened and _verdicts(result)[:1] != ["correct"]:  # it relies on fixed values
            loosened = False
            result = await self._grade(guard, found, case, first, loosened)
        if (verdicts := _verdicts(result))[:1] != ["correct"]:
            refuse_blameless(result.failure, self.problem)
            advice = (
                " It was given the original's weights after it was constructed. Keep their names "
                "and shapes, and derive nothing from them in __init__."
            )
            raise Unfit(f"It is {result.verdict}. {result.message}{advice * bool(case.weights)}")
        while len(verdicts) < len(first):  # the judge stops at the first that fails
            rest = await self._grade(guard, found, case, first[len(verdicts) :], loosened)
            verdicts += _verdicts(rest) or [rest.verdict]
        case = without_failed(
            case, dict(zip(twists, verdicts[1:], strict=True)), found.original.ignored
        )

        groups = [group for group in found.original.groups if self._may_vary(group, case, loosened)]
        own_work = sum(groups[0].work) if groups else 0
        budget = max(self._budget, min(_TIMES_ITS_OWN * own_work, 2 * self._budget))
        wide = await widened(
            case, groups, _TIMES_ITS_OWN * own_work if self._is_slow else budget, judge
        )
        return with_any_values(wide) if loosened else wide

    def _may_vary(self, group: Group, case: Case, loosened: bool) -> bool:
        if not loosened and any(case.inputs[index].digest for index, _ in group.axes):
            return False
        named = {(case.inputs[index].name, axis) for index, axis in group.axes}
        return self.varying is None or not named.isdisjoint(self.varying)

    async def _ask(self, workload: Workload) -> _Found:
        """Trying other sizes, or a graph, may ruin a worker. Then it is asked for less."""
        alone = self.settings.world_size == 1
        sizes, graph = ["any", "smaller", "none"] if alone else ["none"], alone
        while True:
            options = {
                "name": workload.name,
                "size": workload.sizes_key,
                "device": self.device.kind,
                "precision": self.settings.precision,
                "backward": self.settings.backward,
                "is_function": self._is_function,
                "operator_work": 0 if self._is_slow else self._budget / _MOST_OPERATORS,
                "budget": self._budget,
                "sizes": sizes[0],
                "varying": None if self.varying is None else list(self.varying),
                "graph": graph,
                "guard": self._bare_guard.model_dump(mode="json"),
            }
            job = Job(
                task="describe",
                problem=self._extended(workload, "facts", "tell_of_original", options),
                solution=self._wrapped("tell_of_kernel", options),
                settings=self.settings.model_copy(update={"sizes": (), "backward": False}),
            )
            self._say("Finding what the original depends on")
            told = await Grader(self.executor).run(job, Description)
            if told.exchange:
                return _put_together(workload, *told.exchange)
            assert told.failure is not None
            if told.failure.verdict == "problem_error" and len(sizes) > 1:
                del sizes[0]
            elif graph and self.device.kind == "cuda":
                graph = False
            else:
                refuse_blameless(told.failure, self.problem)
                raise Unfit(f"It is {told.failure.verdict}. {told.failure.message}")

    async def _grade(
        self, guard: Guard, found: _Found, case: Case, trials: Sequence[_Twisted], loosened: bool
    ) -> Result:
        options = {
            "size": found.workload.sizes_key,
            "case": case.model_dump(mode="json"),
            "trials": trials,
            "loosened": loosened,
            "ignored": found.original.ignored,
        }
        sizes = {str(number): {"EXPORT_TRIAL": number} for number in range(len(trials))}
        problem = self._extended(found.workload, "shapes", "try_other_sizes", options)
        problem = problem.model_copy(update={"source": f"{problem.source}SIZES = {sizes}\n"})
        solution = self.solution
        if not self._is_function:
            given = {
                "guard": guard.model_copy(update={"cases": (case,)}).model_dump(mode="json"),
                "random_arguments": found.original.random_arguments,
            }
            solution = self._wrapped("stand_in", given)
        run_s = self.settings.limits.run_s * (1 + len(trials) // _TRIALS_PER_LIMIT)
        limits = self.settings.limits.model_copy(update={"run_s": run_s})
        settings = self.settings.model_copy(update={"sizes": tuple(sizes), "limits": limits})
        self._say(f"Trying {sum(len(shapes) for shapes, _ in trials)} other inputs")
        job = Job(task="evaluate", problem=problem, solution=solution, settings=settings)
        return await Grader(self.executor).run(job, Result)

    def _extended(self, workload: Workload, module: str, function: str, options: Any) -> Problem:
        source = (
            f"{workload.source}\n\nfrom kettle.worker.exporting.{module} import {function}\n"
            f"{function}(globals(), {json.dumps(options)!r})\n"
        )
        return self.problem.model_copy(update={"source": source, "sized_sources": {}})

    def _wrapped(self, function: str, options: Any) -> str:
        # The name cannot simply be taken over: `super(ModelNew, self)` would mean the new class.
        source = re.sub(rf"(?<![\w.]){MODEL_NEW}\b", _RENAMED, self.solution)
        entry = FORMATS[self.problem.format].entry_name
        own = entry if self._is_function else _RENAMED
        return (
            f"{source}\n\nfrom kettle.worker.exporting.stand_in import {function}\n"
            f"{entry} = {function}({own}, {json.dumps(options)!r})\n"
        )

    def _say(self, doing: str) -> None:
        if self.progress:
            self.progress(doing)

    @property
    def _bare_guard(self) -> Guard:
        return Guard(
            device=self.device.kind,
            capability=self.device.gpu.compute_capability if self.device.gpu else None,
            dtype=_DTYPES.get(self.settings.precision, "float32"),
            world_size=self.settings.world_size if communicates(self.problem) else None,
            parameters=(),
            cases=(),
        )

    @property
    def _is_function(self) -> bool:
        return FORMATS[self.problem.format].is_function

    @property
    def _is_slow(self) -> bool:
        backend = detect_backend(self.solution)
        return backend is not None and backend.is_interpreted(self.device.kind)

    @property
    def _budget(self) -> float:
        return _BUDGETS[self.device.kind] / (1 + self.settings.backward)


def _put_together(workload: Workload, original_text: str, kernel_text: str) -> _Found:
    try:
        original = OriginalFacts.model_validate_json(original_text)
        kernel = KernelFacts.model_validate_json(kernel_text)
    except ValidationError as error:
        raise Unfit("It interferes with the questions that kettle asks its worker.") from error
    if original.case is None:
        raise Unfit(original.refusal)
    inputs = original.case.inputs
    if skipped := set(original.use.changed) - set(kernel.use.changed):
        raise Unfit(
            f"The original overwrites {inputs[min(skipped)].name}, and its caller may go on to use "
            "that. Write it too, or turn inplace off in the problem."
        )
    for index in set(kernel.use.returned) - set(original.use.returned):
        if not inputs[index].written:
            raise Unfit(f"It returns a view of {inputs[index].name}, where the original copies.")
    weights = []
    for weight in original.case.weights:
        name = kernel.names.get(weight.name)
        if weight.written and not name and not weight.name.endswith("num_batches_tracked"):
            raise Unfit(f"The original updates its {weight.name}. Keep a buffer of that name.")
        weights.append(weight.model_copy(update={"kernel_name": name}))
    changes = {"weights": tuple(weights), "returns_alike": kernel.returns_alike}
    return _Found(workload, original.case.model_copy(update=changes), original, kernel)


def _verdicts(result: Result) -> list[str]:
    return [each.verdict for each in result.workloads if each.verdict]


def _is_among(shapes: Sequence[Sequence[int]], passed: Collection[tuple[str, ...]]) -> bool:
    """The judge leaves out a shape on which the original fails, and lists only so many inputs."""
    wanted = tuple(str(list(shape)) for shape in shapes)
    return any(each[: len(wanted)] == wanted[: len(each)] for each in passed)
