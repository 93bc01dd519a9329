"""What is timed beside eager PyTorch. These are not judged, and one that fails is only flagged."""

from kettle.judge.context import JobContext, Notes
from kettle.judge.workers.reference import Reference
from kettle.judge.workers.side import JitCache, Side
from kettle.judge.workers.solution import Solution
from kettle.problems.formats.table import FORMATS
from kettle.problems.source import clean_solution
from kettle.records.baselines import OTHER_BASELINES, OtherBaseline
from kettle.records.job_record import JobFailed
from kettle.wire import protocol


def give_up_baseline(notes: Notes, row: OtherBaseline, why: str) -> None:
    notes.progress(f"Leaving out the {row.name} baseline: {why[:300]}")
    notes.flags.add(f"{row.name}_baseline_failed")


def load_baselines(context: JobContext, reference: Reference) -> dict[OtherBaseline, Side]:
    sides: dict[OtherBaseline, Side] = {}
    for row in OTHER_BASELINES:
        try:
            if row.name in context.settings.baselines:
                sides[row] = _compiled(context, reference, row)
            elif row.compile_mode is None and context.job.start is not None:
                sides[row] = _starting_kernel(context, reference, context.job.start)
        except JobFailed as failed:
            give_up_baseline(context.notes, row, str(failed))
    return sides


def _compiled(context: JobContext, reference: Reference, row: OtherBaseline) -> Side:
    context.notes.progress(f"Compiling the {row.title} baseline")
    compiled = Reference(context, context.workloads[-1])
    compiled.construct(reference.recipe)
    compiled.load_state(reference.state())
    cache = JitCache(context, row)
    cache.restore(compiled)
    request = protocol.Compile(inputs=compiled.give(reference.draw("", "timed")))
    compiled.ask(request, protocol.Done, f"under {row.title}")
    cache.save(compiled)
    return compiled


def _starting_kernel(context: JobContext, reference: Reference, source: str) -> Side:
    context.notes.progress("Loading the starting kernel")
    entry_name = FORMATS[context.job.problem.format].entry_name
    kernel = Solution(context, clean_solution(source, entry_name))
    kernel.load()
    kernel.construct(reference.recipe)
    kernel.load_state(reference.state())
    kernel.call(reference.draw("", "timed"), "plain")
    kernel.save_jit_builds()
    return kernel
