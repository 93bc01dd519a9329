"""The profile job: time a call, then add what the binaries and the counters say of its kernels."""

import contextlib
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from kettle.judge.context import JobContext
from kettle.judge.tasks.binaries.machine_code import MachineCode, SolutionLines
from kettle.judge.tasks.nvidia_tools import Unavailable
from kettle.judge.tasks.profile import counters, ncu
from kettle.judge.tasks.profile.counters import Reading
from kettle.judge.tasks.profile.hints import hints_for
from kettle.judge.tasks.profile.kernel_hints import bound_of, occupancy_of
from kettle.judge.tasks.specimen import Specimen, launch_of
from kettle.judge.timing.roofline import try_measuring_ceilings
from kettle.judge.timing.statistics import median_interval
from kettle.records.analysis import KernelTime, Profile
from kettle.records.device import GpuSpecs
from kettle.records.job_record import JobFailed
from kettle.wire.replies import Measurement, Work

_WATCHED_CALLS = 3
_LEAST_CALLS, _MOST_CALLS = 7, 31
_TIMING_BUDGET_S = 0.5
_NCU_BUDGET_S = 60
_MOST_DISASSEMBLED = 8


@dataclass
class _Details:
    """By symbol."""

    code: dict[str, list[MachineCode]] = field(default_factory=dict)
    readings: dict[str, Reading] = field(default_factory=dict)
    counters_missing: str | None = None


def profile(context: JobContext, specimen: Specimen) -> Profile:
    try_measuring_ceilings(context.host, context.workers, context.notes)
    with specimen.opened():
        if language := specimen.interpreter:
            message = (
                f"Without a GPU, {language} runs in its interpreter, whose times mean nothing."
            )
            raise JobFailed("harness_error", "no_gpu", message)
        return _profile(context, specimen)


def _profile(context: JobContext, specimen: Specimen) -> Profile:
    floor = specimen.floor()
    context.notes.progress("Profiling")
    start = time.monotonic()
    watched = [specimen.watched_call().work]
    affordable = int(_TIMING_BUDGET_S / (time.monotonic() - start))
    watched += [specimen.watched_call().work for _ in range(min(affordable, _WATCHED_CALLS - 1))]
    method, timed = specimen.timed_calls(min(max(affordable, _LEAST_CALLS), _MOST_CALLS))
    works = _typical_work(watched, timed)

    gpu = context.host.machine.device.gpu
    details = _Details()
    if gpu and context.job.inspection.counters:
        details = _collect(context, specimen, gpu, works)
    kernels = [_kernel(work, gpu, details, specimen.source) for work in works]
    launch_floor_us = floor.ceilings.launch_floor_us if gpu and floor else None
    times_us = [measurement.time_us for measurement in timed]
    measured = Profile(
        of_reference=specimen.solution is None,
        method=method,
        time_us=statistics.median(times_us),
        time_ci_us=median_interval(times_us),
        kernels=tuple(
            k.model_copy(update={"bound": bound_of(k, launch_floor_us)}) for k in kernels
        ),
        floor=floor,
        counters_missing=details.counters_missing,
    )
    hints = hints_for(measured, gpu, passes=2 if context.settings.backward else 1)
    return measured.model_copy(update={"hints": hints})


def _typical_work(watched: Sequence[Sequence[Work]], timed: Sequence[Measurement]) -> list[Work]:
    """Each kernel with its median time, the slowest first."""
    own = {work.name for work in watched[-1] if work.own}
    calls = [measurement.work for measurement in timed] if timed[-1].work else watched
    samples: dict[str, list[float]] = {}
    for work in (work for call in calls for work in call):
        samples.setdefault(work.name, []).append(work.time_us)
    times_us = {work.name: statistics.median(samples[work.name]) for work in calls[-1]}
    scale = 1.0
    if calls is watched:  # only CUPTI sees into a timed call; watching slows one, so keep shares
        scale = statistics.median(m.time_us for m in timed) / (sum(times_us.values()) or 1)
    works = [
        work.model_copy(update={"own": work.name in own, "time_us": times_us[work.name] * scale})
        for work in calls[-1]
    ]
    return sorted(works, key=lambda work: -work.time_us)


def _collect(context: JobContext, specimen: Specimen, gpu: GpuSpecs, works: list[Work]) -> _Details:
    details, worker = _Details(), None
    try:
        if context.settings.world_size > 1:
            raise Unavailable(
                "ncu replays kernels, which ranks that wait for each other cannot bear"
            )
        if not (counted := ncu.worth_counting(works)):
            raise Unavailable("CUPTI saw no kernel in the call")
        wrapper = ncu.wrapper_for(counted, context.host.machine, gpu.capability)
        worker = context.workers.take(wrapper=wrapper)
    except Unavailable as error:
        details.counters_missing = str(error)
    # That worker imports torch meanwhile. Without the code, a profile lacks only source lines.
    with context.workers.leaving_device(), contextlib.suppress(Unavailable):
        own = [work for work in works if work.own][:_MOST_DISASSEMBLED]
        details.code = specimen.code_of(gpu, own) if own else {}
    if worker:
        context.notes.progress("Reading hardware counters")
        worker.seconds_left = min(worker.seconds_left, _NCU_BUDGET_S)
        try:
            details.readings = ncu.readings_of(specimen.probe(worker))
        except Unavailable as error:
            details.counters_missing = str(error)
    return details


def _kernel(work: Work, gpu: GpuSpecs | None, details: _Details, source: str) -> KernelTime:
    launch, reading = launch_of(work), details.readings.get(work.symbol)
    candidates = details.code.get(work.symbol, [])
    if reading and len(candidates) > 1:
        candidates = [c for c in candidates if c.has_length(counters.instruction_count(reading))]
    code = candidates[0] if len(candidates) == 1 else None
    counted = None
    if reading and gpu:
        lines = code.lines_by_offset() if code else {}
        quote = SolutionLines(source).quote
        counted = counters.read_counters(reading, gpu.capability, lines, quote)
    return KernelTime(
        name=work.name,
        own=work.own,
        launches=work.launches,
        time_us=work.time_us,
        launch=launch,
        occupancy=occupancy_of(launch, gpu) if launch and gpu else None,
        code=code.describe(work.name) if code else None,
        counters=counted,
    )
