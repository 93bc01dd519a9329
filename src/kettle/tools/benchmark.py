"""`benchmark_kernel`: a submission's checks and timing, and how the kernel stands so far."""

from collections.abc import Iterator
from dataclasses import replace

from kettle.common.units import duration, ratio
from kettle.records.result import Result, Timing
from kettle.tools.arguments import KernelArguments
from kettle.tools.evaluate import submit_kernel
from kettle.tools.workbench import ToolResult, Workbench


async def benchmark_kernel(bench: Workbench, given: KernelArguments) -> ToolResult:
    graded = await submit_kernel(bench, given)
    if not (timing := _timing_of(graded)):
        return graded
    lines = [graded.text, *([] if bench.hide_speedup else _best_baseline(timing))]
    lines.append(_change(bench, given.kernel_code, timing))
    return replace(graded, text="\n".join(lines))


def _timing_of(result: ToolResult) -> Timing | None:
    return result.outcome.timing if isinstance(result.outcome, Result) else None


def _best_baseline(timing: Timing) -> Iterator[str]:
    """Only where there is a choice."""
    speedups = {row.title: each.speedup for row, each in timing.others.items()}
    if speedups:
        speedups["eager PyTorch"] = timing.speedup
        title = min(speedups, key=speedups.__getitem__)
        yield f"The baseline to beat is {title}, and this is {ratio(speedups[title])} as fast."


def _change(bench: Workbench, source: str, timing: Timing) -> str:
    """By speedups, since two gradings may draw different shapes. Their ratio hides the baseline."""
    others = [
        (r.kernel_id, t) for r in bench.history if r.solution != source and (t := _timing_of(r))
    ]
    if not others:
        return "No other kernel of yours has been timed yet."
    kernel_id, best = max(others, key=lambda other: other[1].speedup)
    if timing.speedup_ci[0] > best.speedup_ci[1]:
        reading = "a new best"
    else:
        reading = "slower" if timing.speedup_ci[1] < best.speedup_ci[0] else "within the noise"
    return (
        f"Against your best so far, {kernel_id} at {duration(best.solution.median_us)}: "
        f"{ratio(timing.speedup / best.speedup)} as fast, {reading}."
    )
