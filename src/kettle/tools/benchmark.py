"""`benchmark_kernel`: a submission's checks and timing, and how the kernel stands so far."""

from collections.abc import Iterator
from dataclasses import replace

from kettle.common.units import duration, ratio
from kettle.records.result import Gain, Result
from kettle.tools.arguments import KernelArguments
from kettle.tools.evaluate import submit_kernel
from kettle.tools.workbench import ToolResult, Workbench


async def benchmark_kernel(bench: Workbench, given: KernelArguments) -> ToolResult:
    graded = await submit_kernel(bench, given)
    if not (isinstance(result := graded.outcome, Result) and (gain := result.gain)):
        return graded
    lines = [graded.text, *([] if bench.hide_speedup else _best_baseline(result, gain))]
    lines.append(_change(bench, given.kernel_code, gain))
    return replace(graded, text="\n".join(lines))


def _best_baseline(result: Result, gain: Gain) -> Iterator[str]:
    """Only where there is a choice."""
    speedups = {row.title: each.speedup for row, each in result.other_gains.items()}
    if speedups:
        speedups["eager PyTorch"] = gain.speedup
        title = min(speedups, key=speedups.__getitem__)
        yield f"The baseline to beat is {title}, and this is {ratio(speedups[title])} as fast."


def _change(bench: Workbench, source: str, gain: Gain) -> str:
    """By speedups, since two gradings may draw different shapes. Their ratio hides the baseline."""
    others = [
        (r.kernel_id, r.outcome.medians_us[0], r.outcome.gain)
        for r in bench.history
        if r.solution != source and isinstance(r.outcome, Result) and r.outcome.gain
    ]
    if not others:
        return "No other kernel of yours has been timed yet."
    kernel_id, median_us, best = max(others, key=lambda other: other[2].speedup)
    return (
        f"Against your best so far, {kernel_id} at {duration(median_us)}: "
        f"{ratio(gain.speedup / best.speedup)} as fast, {reading(gain, best, 'a new best')}."
    )


def reading(gain: Gain, other: Gain, if_faster: str) -> str:
    if gain.speedup_ci[0] > other.speedup_ci[1]:
        return if_faster
    return "slower" if gain.speedup_ci[1] < other.speedup_ci[0] else "within the noise"
