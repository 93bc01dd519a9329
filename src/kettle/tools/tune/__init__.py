"""`tune_kernel`: grades a solution with other values for its constants, and keeps the fastest.

constants.py finds and rewrites them, and grid.py says which values to try.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pydantic import Field

from kettle.common.text import plain_lines
from kettle.common.units import count, duration, ratio
from kettle.records.events import Variant
from kettle.records.job import Job
from kettle.records.job_record import BLAMELESS, Spent
from kettle.records.result import Result
from kettle.runs.candidate import rank
from kettle.tools.arguments import BadArguments, KernelArguments
from kettle.tools.benchmark import reading
from kettle.tools.evaluate import submit_kernel
from kettle.tools.phrases import clip, describe_failure
from kettle.tools.tune.constants import Constants
from kettle.tools.tune.grid import MAX_NAMES, Choice, combinations, list_constants
from kettle.tools.workbench import ToolResult, Workbench

MAX_FINALISTS = 3
_MAX_MESSAGE_CHARS = 160


class TuneArguments(KernelArguments):
    more_usage = ', and "constants": [{"name": "BLOCK", "values": [128, 256]}]'

    constants: tuple[Choice, ...] = Field(
        (),
        max_length=MAX_NAMES,
        description="Each constant's name, and the values to try. Without any, they are listed.",
    )


@dataclass(frozen=True)
class _Graded:
    values: dict[str, str]
    source: str
    result: Result
    is_given: bool

    @property
    def label(self) -> str:
        return " ".join(f"{name}={clip(value, 40)}" for name, value in self.values.items())

    def record(self) -> Variant:
        result = self.result
        return Variant(
            values=self.values,
            verdict=result.verdict,
            reason=result.reason,
            time_us=result.medians_us[0] if result.timing else None,
            speedup=result.speedup,
        )


async def tune_kernel(bench: Workbench, given: TuneArguments) -> ToolResult:
    source = plain_lines(given.kernel_code)
    try:
        constants = Constants(source)
    except SyntaxError as error:
        raise BadArguments(f"the solution is not valid Python: {error}") from None
    if not given.constants:
        return ToolResult(True, f"{list_constants(constants)}.")
    if not bench.settings.timing:
        raise BadArguments("timing is turned off, so no variant can be the fastest")
    chosen, total = combinations(constants, given.constants)
    variants = {source: {name: constants.values_of(name)[0] for name in chosen[0]}}
    variants |= {constants.rewritten(values): values for values in chosen}
    graded = await _grade(bench, variants)
    sample = f", sampled from {total:,} combinations" if total > len(chosen) else ""
    lines = [f"{count(len(graded), 'variant')}{sample}, the fastest first:", *_table(graded)]
    winner = await _confirm(bench, graded, lines)
    results = [each.result for each in graded]
    assert isinstance(winner.outcome, Result)
    if not any(winner.outcome is each for each in results):
        results.append(winner.outcome)
    return replace(
        winner,
        text="\n".join([*lines, winner.text]),
        outcome=winner.outcome.model_copy(update={"spent": _spent(results)}),
        variants=tuple(each.record() for each in graded),
    )


async def _grade(bench: Workbench, variants: dict[str, dict[str, str]]) -> list[_Graded]:
    """Best first. Only the winner needs the other baselines."""
    plain = {"baselines": ("eager",), "classic": False, "energy": False}
    settings = bench.settings.model_copy(update=plain)
    jobs = [
        Job(task="evaluate", problem=bench.problem, solution=source, settings=settings)
        for source in variants
    ]
    done: set[int] = set()

    def report(index: int | None = None, _: Result | None = None) -> None:
        done.update(() if index is None else [index])
        if bench.progress:
            bench.progress(f"Graded {len(done)} of {len(jobs)} variants")

    report()
    results = await bench.grader.grade_many(jobs, report)
    graded = [
        _Graded(values, source, result, is_given=index == 0)
        for index, ((source, values), result) in enumerate(
            zip(variants.items(), results, strict=True)
        )
    ]
    return sorted(graded, key=lambda each: rank(not each.result.failure, each.result.speedup))


async def _confirm(bench: Workbench, graded: Sequence[_Graded], lines: list[str]) -> ToolResult:
    """The fastest that passes once more, on new draws. Those that do not are added to `lines`."""
    original = next(each for each in graded if each.is_given)
    finalists = [each for each in graded if each.result.timing][:MAX_FINALISTS]
    if not finalists:
        failure = original.result.failure
        why = f"As given: {describe_failure(failure)}" if failure else original.result.message
        text = f"No variant passed and was timed. {why}"
        return ToolResult(False, text, original.result, original.source)
    for each in finalists:
        again = await submit_kernel(
            bench.with_new_draws(), KernelArguments(kernel_code=each.source)
        )
        assert isinstance(again.outcome, Result)
        if again.ok or again.outcome.verdict in BLAMELESS or each is finalists[-1]:
            break
        lines.append(f"{each.label} then failed on new draws: {_why(again.outcome)}")
    assert isinstance(again.outcome, Result)
    gain, before = again.outcome.gain, original.result.gain
    text = f"{each.label}, graded again on new draws:\n{again.text}"
    if gain and before and not each.is_given:
        change = (
            f"{ratio(gain.speedup / before.speedup)} as fast, {reading(gain, before, 'faster')}"
        )
        text += f"\nAgainst the kernel as given: {change}."
    return replace(again, text=text, solution=each.source)


def _table(graded: Sequence[_Graded]) -> Iterator[str]:
    """With no speedup, which may have to stay hidden. A message is given only once."""
    width, told = max(len(each.label) for each in graded), set()
    for each in graded:
        result = each.result
        if result.failure:
            found = _why(result)
            found = f"{result.verdict} ({result.reason})" if found in told else found
            told.add(found)
        else:
            found = duration(result.medians_us[0]) if result.timing else "correct, not timed"
        yield f"  {each.label:<{width}}  {found}{'  (as given)' if each.is_given else ''}"


def _why(result: Result) -> str:
    message = clip(" ".join(result.message.split()), _MAX_MESSAGE_CHARS)
    return f"{result.verdict} ({result.reason}): {message}"


def _spent(results: Sequence[Result]) -> Spent:
    """They waited mostly for each other, which is the call's own time."""
    spent = [result.spent for result in results if result.spent]
    return Spent(
        queue_s=min((each.queue_s for each in spent), default=0),
        device_s=sum(each.device_s for each in spent),
    )
