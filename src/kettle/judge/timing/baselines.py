"""What is timed beside eager PyTorch. These are not judged, and one that fails is only flagged."""

from typing import Literal

from kettle.judge.context import Context
from kettle.judge.failure import JobFailed
from kettle.judge.workers.jit_cache import JitCache
from kettle.judge.workers.reference import Reference
from kettle.judge.workers.side import CallStyle, Side
from kettle.judge.workers.solution import Solution
from kettle.problems.source import clean_solution
from kettle.records.job import Workload
from kettle.wire import protocol

OtherBaseline = Literal["compile", "start"]


def give_up_baseline(context: Context, name: OtherBaseline, why: str) -> None:
    context.progress(f"Leaving out the {name} baseline: {why[:300]}")
    context.flags.add(f"{name}_baseline_failed")


def other_baselines(
    context: Context, reference: Reference, workload: Workload
) -> dict[OtherBaseline, Side]:
    sides: dict[OtherBaseline, Side] = {}
    if "compile" in context.settings.baselines:
        try:
            sides["compile"] = _compiled(context, reference, workload)
        except JobFailed as failed:
            give_up_baseline(context, "compile", str(failed))
    if context.job.start is not None:
        try:
            sides["start"] = _starting_kernel(context, reference, context.job.start)
        except JobFailed as failed:
            give_up_baseline(context, "start", str(failed))
    return sides


def _compiled(context: Context, reference: Reference, workload: Workload) -> Side:
    context.progress("Compiling the torch.compile baseline")
    compiled = Reference(context, workload)
    compiled.construct(reference.model)
    compiled.load_state(reference.state())
    cache = JitCache(context, None)
    cache.restore(compiled)
    request = protocol.Compile(inputs=compiled.give(reference.draw("", "timed")))
    compiled.ask(request, protocol.Done, "under torch.compile")
    cache.save(compiled)
    return compiled


def _starting_kernel(context: Context, reference: Reference, source: str) -> Side:
    context.progress("Loading the starting kernel")
    kernel = Solution(context, clean_solution(source))
    kernel.load()
    kernel.construct(reference.model)
    kernel.load_state(reference.state())
    kernel.call(reference.draw("", "timed"), CallStyle("plain"))
    kernel.save_jit_builds()
    return kernel
