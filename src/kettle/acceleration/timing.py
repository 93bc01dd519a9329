"""Whether the user's function is faster one way than another."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager

from torch._C._autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from kettle.acceleration.record import Speed
from kettle.acceleration.usage import Usage
from kettle.judge.timing.statistics import median_interval

Change = Callable[[], AbstractContextManager[object]]

# Each look at the interval is another chance to be fooled by noise, so there are few.
_LOOKS_AFTER = (6, 12, 24, 48, 96)


def race(usage: Usage, before: Change, after: Change, budget_s: float = 15) -> Speed:
    """By the wall clock. They take turns, and each turn gives a ratio, so that a drift cancels.

    The first look gets its rounds whatever the budget.
    """
    changes = before, after
    peaks = [usage.run(change()).peak_bytes for change in changes]  # this also warms them up
    times_us: tuple[list[float], list[float]] = [], []
    deadline = time.monotonic() + budget_s
    for done in range(1, _LOOKS_AFTER[-1] + 1):
        for side in (done % 2, 1 - done % 2):
            times_us[side].append(usage.run(changes[side]()).time_us)
        is_late = done >= _LOOKS_AFTER[0] and time.monotonic() > deadline
        if is_late or done in _LOOKS_AFTER:
            ratios = [old / new for old, new in zip(*times_us, strict=True)]
            low, high = median_interval(ratios)
            if is_late or low > 1 or high < 1:
                break
    return Speed(
        speedup=statistics.median(ratios),
        speedup_ci=(low, high),
        original_us=statistics.median(times_us[0]),
        accelerated_us=statistics.median(times_us[1]),
        original_peak_bytes=peaks[0],
        accelerated_peak_bytes=peaks[1],
    )


def gpu_saving_us(usage: Usage, before: Change, after: Change) -> float:
    """In the time of the GPU's kernels, by the profiler.

    Those that both launch equally often do not count. At the power limit, their time varies from
    run to run by more than a small kernel gains.
    """
    old, new = (_launches_us(usage, change) for change in (before, after))
    changed = [name for name in {*old, *new} if len(old[name]) != len(new[name])]
    return sum(sum(old[name]) - sum(new[name]) for name in changed)


def _launches_us(usage: Usage, change: Change) -> defaultdict[str, list[float]]:
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        usage.run(change())
    launches = defaultdict(list)
    for event in profiler.events():
        if event.device_type == DeviceType.CUDA:
            launches[event.name].append(event.time_range.elapsed_us())
    return launches
