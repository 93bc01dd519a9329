"""Whether the user's function is faster one way than another, by the wall clock."""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from kettle.acceleration.record import Speed
from kettle.acceleration.usage import Usage
from kettle.judge.timing.statistics import median_interval

Change = Callable[[], AbstractContextManager[object]]

# Each look at the interval is another chance to be fooled by noise, so there are few.
_LOOKS_AFTER = (6, 12, 24, 48, 96)
_BUDGET_S = 15.0  # after this, only the first look gets all its rounds


def race(usage: Usage, before: Change, after: Change) -> Speed:
    """They take turns, and each turn gives a ratio, so that a drift of the machine cancels."""
    changes = before, after
    peaks = [usage.run(change()).peak_bytes for change in changes]  # this also warms them up
    times_us: tuple[list[float], list[float]] = [], []
    deadline = time.monotonic() + _BUDGET_S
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
