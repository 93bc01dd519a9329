"""Where a model's time goes, from runs of the user's own function.

probes.py finds the sites. recording.py writes down their calls, profiling.py times them, and
heads.py looks for a linear layer that could be fused with the loss.
"""

import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from kettle.acceleration.sites import Site, Workload
from kettle.acceleration.survey.probes import Probes
from kettle.acceleration.survey.profiling import profile_sites
from kettle.acceleration.survey.recording import Recorder, Work
from kettle.acceleration.tables import as_text, survey_table
from kettle.acceleration.usage import Usage
from kettle.backends.example_job import example_job
from kettle.backends.table import BACKENDS
from kettle.common.errors import KettleError, MachineError, UsageError
from kettle.common.event_loop import wait_for
from kettle.executor.base import Executor, Progress
from kettle.executor.grader import Grader
from kettle.records.roofline import Ceilings, Roofline


@dataclass(frozen=True)
class Hotspot:
    """All calls of a module class, or of a function in one `forward`, with all inside them."""

    name: str
    calls: int
    forward_us: float
    backward_us: float
    floor_us: float
    share: float  # of the device time of `use`
    most_gain: float  # in the device time of `use`, if this ran at its floor
    left_out: str | None  # why no kernel can stand in for it, or for some of its calls
    site: Site = field(repr=False)

    @property
    def subject(self) -> Callable[..., Any] | None:
        """The module or function of its first call."""
        return self.site.callee

    @property
    def workloads(self) -> list[Workload]:
        return [each for v in self.site.variants.values() for each in v.workloads.values()]


class Survey(list[Hotspot]):
    """Slowest first. It prints as a table."""

    def __init__(self, hotspots: list[Hotspot], device_us: float) -> None:
        super().__init__(sorted(hotspots, key=lambda each: -each.share))
        self.device_us = device_us

    def __repr__(self) -> str:
        return as_text(survey_table(self))


@dataclass(frozen=True)
class Findings:
    survey: Survey
    probes: Probes
    entries: set[torch.nn.Module]  # the modules that `use` calls itself
    classes: set[int]  # the widths of the logits that cross-entropies were given


def record_calls(usage: Usage) -> tuple[Probes, Recorder]:
    probes = Probes(usage.model)
    recorder = Recorder(usage.device, probes.foreign)

    @contextmanager
    def recording() -> Iterator[None]:
        with probes.watching(recorder.observe), recorder:
            yield

    usage.run(recording())
    return probes, recorder


def survey(usage: Usage, executor: Executor, progress: Progress) -> Findings:
    progress("Running the model")
    try:
        usage.run_first()  # the first run of anything is slow
    except KettleError:
        raise
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{place.filename}, line {place.lineno}"
        raise UsageError(f"`use` failed at {where}: {type(error).__name__}: {error}") from error
    progress("Recording its calls")
    probes, recorder = record_calls(usage)
    if not (sites := [site for site in probes.sites if site.calls]):
        raise UsageError("`use` called no module of the model that it was given.")
    ceilings = _ceilings(executor, progress)
    progress("Timing its modules and functions")
    times = profile_sites(usage, probes)
    total_us, seen, hotspots = max(times.total_us, 1e-3), Counter[str](), []
    for site in sites:
        seen[site.name] += 1
        site.name += f", number {seen[site.name]}" * (seen[site.name] > 1)
        forward_us, backward_us = times.forward_us[site], times.backward_us[site]
        time_us = forward_us + backward_us
        least_us = sum(_floor_us(w, ceilings, bool(backward_us)) for w in recorder.work[site])
        floor_us = min(least_us, time_us)  # an embedding, for one, reads few of its weights
        gain = total_us / max(total_us - time_us + floor_us, 1e-3)
        reason = "; ".join(filter(None, (site.left_out, probes.unread.get(site)))) or None
        figures = forward_us, backward_us, floor_us, time_us / total_us, gain
        hotspots.append(Hotspot(site.name, site.calls, *figures, reason, site))
    return Findings(Survey(hotspots, times.total_us), probes, recorder.entries, recorder.classes)


def _ceilings(executor: Executor, progress: Progress) -> Ceilings:
    if known := wait_for(executor.machine()).ceilings:
        return known
    job = example_job(BACKENDS["cpp"], "roofline")
    measured = wait_for(Grader(executor).run(job, Roofline, progress))
    if not measured.ceilings:
        raise MachineError(measured.failure.message if measured.failure else "No ceilings.")
    return measured.ceilings


def _floor_us(work: Work, ceilings: Ceilings, with_backward: bool) -> float:
    peak_tflops = ceilings.fp32_tflops
    if work.is_half:
        peak_tflops = ceilings.half_tflops or peak_tflops
    elif torch.backends.cuda.matmul.fp32_precision == "tf32":
        peak_tflops = ceilings.tf32_tflops or peak_tflops
    passes = [(work.forward_bytes, work.forward_operations)]
    passes += [(work.backward_bytes, work.backward_operations)] * with_backward
    return sum(
        max(size / ceilings.dram_gb_s / 1e3, ops / peak_tflops / 1e6) for size, ops in passes
    )
