"""The compile_reference job: a compiled baseline's time, and the code that Inductor generated."""

import statistics
from collections.abc import Sequence

from kettle.common.errors import MachineError
from kettle.judge.context import JobContext
from kettle.judge.draws import OWN_INPUTS
from kettle.judge.tasks.specimen import timed_calls
from kettle.judge.timing.baselines import compile_baseline
from kettle.judge.workers.reference import Reference
from kettle.records.analysis import CompiledReference, GeneratedKernel
from kettle.records.baselines import OTHER_BASELINES
from kettle.records.job_record import JobFailed
from kettle.wire import protocol, replies

_CALLS = 15


def compile_reference(context: JobContext) -> CompiledReference:
    """The job's settings name one compiled baseline."""
    row = next(row for row in OTHER_BASELINES if row.name in context.settings.baselines)
    reference = Reference(context, context.workloads[-1])
    with context.workers.using_device():
        reference.construct_first()
        draw = reference.draw(OWN_INPUTS, "first")
        try:
            compiled = compile_baseline(context, reference, row)
            method, timed = timed_calls(context.workers, compiled, draw, _CALLS)
            request = protocol.ReadGeneratedCode(inputs=compiled.give(draw))
            code = compiled.ask(request, replies.GeneratedCode, "while its code was read")
        except (
            JobFailed,
            MachineError,
        ) as error:  # a failure would end the episode
            return CompiledReference(unavailable=str(error)[:1000])
    return CompiledReference(
        baseline=row.name,
        method=method,
        time_us=statistics.median(each.time_us for each in timed),
        kernels=_with_device_times(code.kernels, timed),
        call=code.call,
    )


def _with_device_times(
    generated: Sequence[GeneratedKernel], timed: Sequence[replies.Measurement]
) -> tuple[GeneratedKernel, ...]:
    """Slowest first. CUPTI also lists the kernels of libraries, which have no source."""
    kernels = {kernel.name: kernel for kernel in generated}
    samples_us: dict[str, list[float]] = {}
    for work in (work for call in timed for work in call.work):
        samples_us.setdefault(work.name, []).append(work.time_us)
    for name, times_us in samples_us.items():
        kernel = kernels.get(name, GeneratedKernel(name=name))
        kernels[name] = kernel.model_copy(update={"time_us": statistics.median(times_us)})
    return tuple(sorted(kernels.values(), key=lambda kernel: -(kernel.time_us or 0)))
