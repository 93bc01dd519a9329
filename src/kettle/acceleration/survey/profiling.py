"""One run under PyTorch's profiler, whose device time is shared out among the sites."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch._C._autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from kettle.acceleration.sites import Site
from kettle.acceleration.survey.probes import Probes
from kettle.acceleration.usage import Usage

_LABEL = "kettle site "
_BACKWARD_NODE = "autograd::engine::evaluate_function"


@dataclass
class Times:
    """A site's time includes that of the sites inside it."""

    total_us: float = 0
    forward_us: Counter[Site] = field(default_factory=Counter)
    backward_us: Counter[Site] = field(default_factory=Counter)


def profile_sites(usage: Usage, probes: Probes) -> Times:
    labels = {site: f"{_LABEL}{number}" for number, site in enumerate(probes.sites)}

    def observe(site: Site, _callee: Any, _args: Any, _kwargs: Any, call: Callable[[], Any]) -> Any:
        with record_function(labels[site]):
            return call()

    is_gpu = usage.device.type == "cuda"
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * is_gpu]
    with profile(activities=activities, acc_events=True) as profiler:
        usage.run(probes.watching(observe))
    return _share_out(profiler.events(), {label: site for site, label in labels.items()}, is_gpu)


def _share_out(events: Any, sites: dict[str, Site], is_gpu: bool) -> Times:
    """A step of the backward pass bears the number of the operator that made it necessary."""
    times = Times()
    makers: dict[tuple[int, int], frozenset[Site]] = {}
    owners: dict[int, tuple[frozenset[Site], bool]] = {}
    on_host = (each for each in events if each.device_type == DeviceType.CPU)
    for event in sorted(on_host, key=lambda e: (e.time_range.start, -e.time_range.end)):
        within, is_backward = owners.get(id(event.cpu_parent), (frozenset(), False))
        if site := sites.get(event.name):  # in a backward pass, a checkpoint runs it again
            within, is_backward = frozenset({site} if is_backward else {site, *within}), False
        elif event.name.startswith(_BACKWARD_NODE):
            within = makers.get((event.fwd_thread, event.sequence_nr), frozenset())
            is_backward = True
        elif event.sequence_nr >= 0 and not is_backward:
            makers[event.thread, event.sequence_nr] = within
        owners[id(event)] = within, is_backward
        if is_gpu:
            time_us = sum(each.duration for each in event.kernels if each.name not in sites)
        else:
            time_us = 0 if site else event.self_cpu_time_total
        times.total_us += time_us
        (times.backward_us if is_backward else times.forward_us).update(
            dict.fromkeys(within, time_us)
        )
    return times
