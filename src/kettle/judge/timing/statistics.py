"""Medians, and intervals that assume nothing about the distribution."""

import math
import statistics
from collections.abc import Sequence

from kettle.records.result import Times

_TAIL = 0.025
# CUPTI's timestamps move in steps of this size, so no median is known more finely.
TICK_US = 0.032
# Several kernels differ this much from one process to the next, which no sample shows.
_GAP_DRIFT_US, _DRIFT_SHARE = 0.06, 0.01

_BUDGET_S = 1.0
LEAST_ROUNDS = 5
_ROUNDS_BEFORE_STOPPING_EARLY = 10
_ROUNDS_FOR_AN_INTERVAL = 6  # the fewest that cover the median 95 % of the time
_MOST_ROUNDS = 200
# Nobody needs the last per cent of a kernel that is this much slower than the reference.
_FAR_SLOWER, FAR_SLOWER_ROUNDS, _FAR_SLOWER_BUDGET_S = 10, 3, 0.25
# Halving the share takes four times the rounds, so the finer one is sought only for a short while.
_FINE_SHARE, _FINE_FOR_S, _SETTLED_SHARE = 0.005, 0.2, 0.01


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """Order statistics around the median, with 95 % coverage from six samples on."""
    ordered, count = sorted(samples), len(samples)
    skipped, below = 0, 1 + count
    while below / 2**count <= _TAIL:
        skipped += 1
        below += math.comb(count, skipped + 1)
    return ordered[skipped], ordered[-1 - skipped]


def speedup(
    baseline: Sequence[float], solution: Sequence[float], launches: Sequence[int | None] = (1, 1)
) -> tuple[float, float, float]:
    """The ratio of medians, and its interval. Pairing opposite ends errs on the safe side."""
    baseline_low, baseline_high = _drifting_interval(baseline, launches[0])
    solution_low, solution_high = _drifting_interval(solution, launches[1])
    return (
        _ratio(statistics.median(baseline), statistics.median(solution)),
        _ratio(baseline_low, solution_high),
        _ratio(baseline_high, solution_low),
    )


def _drifting_interval(samples: Sequence[float], launches: int | None) -> tuple[float, float]:
    low, high = median_interval(samples)
    gaps = max((launches or 1) - 1, 0)
    slack = TICK_US / 2 + min(gaps * _GAP_DRIFT_US, _DRIFT_SHARE * high)
    return low - slack, high + slack


def is_settled(samples: Sequence[float], share: float) -> bool:
    """Whether the median is known to within `share` of itself either way, or nearly to a tick."""
    low, high = median_interval(samples)
    return (high - low) / 2 <= max(share * statistics.median(samples), 1.5 * TICK_US)


def is_fine(samples: Sequence[float]) -> bool:
    low, high = median_interval(samples)
    return (high - low) / 2 <= max(_FINE_SHARE * statistics.median(samples), 1.01 * TICK_US)


def is_far_slower(solution: Sequence[float], reference: Sequence[float]) -> bool:
    return min(solution) > _FAR_SLOWER * statistics.median(reference)


def has_enough(sides: Sequence[Sequence[float]], elapsed_s: float, workloads: int = 1) -> bool:
    """Whether timing may stop, given the samples of the reference, the solution and any others."""
    rounds = len(sides[0])
    if rounds >= FAR_SLOWER_ROUNDS and is_far_slower(sides[1], sides[0]):
        return rounds >= LEAST_ROUNDS or elapsed_s > _FAR_SLOWER_BUDGET_S
    if rounds >= _ROUNDS_BEFORE_STOPPING_EARLY:  # the workloads share the time for further ones
        elapsed_s *= workloads
    if rounds >= _MOST_ROUNDS or (rounds >= LEAST_ROUNDS and elapsed_s > _BUDGET_S):
        return True
    least, share = _ROUNDS_BEFORE_STOPPING_EARLY, _FINE_SHARE
    if elapsed_s >= _FINE_FOR_S:
        least, share = _ROUNDS_FOR_AN_INTERVAL, _SETTLED_SHARE
    return rounds >= least and all(is_settled(s, share) for s in sides)


def summarise(samples: Sequence[float], call_us: float) -> Times:
    return Times(
        median_us=statistics.median(samples),
        mean_us=statistics.fmean(samples),
        std_us=statistics.stdev(samples),
        min_us=min(samples),
        samples=len(samples),
        call_us=call_us,
        samples_us=tuple(samples),
    )


def _ratio(numerator_us: float, denominator_us: float) -> float:
    # A reference that returns a view launches nothing.
    return max(numerator_us, TICK_US) / max(denominator_us, TICK_US)
