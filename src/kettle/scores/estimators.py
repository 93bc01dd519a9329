"""The statistics behind the scores. Each problem gives one value, and intervals are 95 %."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

FEWEST_PROBLEMS = 5  # for an interval
_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Figure:
    value: float
    interval: tuple[float, float] | None  # None: too few problems, or no spread among them
    problems: int  # how many it is averaged over


def rate(shares: Sequence[float]) -> Figure | None:
    """Wilson's interval. Shares between 0 and 1 vary less than coin flips, so it errs wide."""
    if not shares:
        return None
    count, share = len(shares), fmean(shares)
    weight = _Z**2 / count
    centre = (share + weight / 2) / (1 + weight)
    reach = _Z * math.sqrt((share * (1 - share) + weight / 4) / count) / (1 + weight)
    low, high = (0.0 if share == 0 else centre - reach), (1.0 if share == 1 else centre + reach)
    return Figure(share, (low, high) if count >= FEWEST_PROBLEMS else None, count)


def mean(amounts: Sequence[float]) -> Figure | None:
    if not amounts:
        return None
    # That equal values would be equal on other problems too is more than they show.
    is_known = len(amounts) >= FEWEST_PROBLEMS and min(amounts) < max(amounts)
    return Figure(fmean(amounts), bounds(amounts) if is_known else None, len(amounts))


def geometric_mean(logarithms: Sequence[float]) -> Figure | None:
    if (figure := mean(logarithms)) is None:
        return None
    ends = figure.interval
    interval = (math.exp(ends[0]), math.exp(ends[1])) if ends else None
    return Figure(math.exp(figure.value), interval, figure.problems)


def bounds(values: Sequence[float]) -> tuple[float, float]:
    """Of the mean of at least five values, and within their range.

    Speedups are skewed, and there Student's interval alone misses too often. So each end is
    computed as if one more problem had come out at that extreme.
    """
    least, most = min(values), max(values)
    return max(least, _student([*values, least])[0]), min(most, _student([*values, most])[1])


def best_of(k: int, samples: Sequence[float]) -> float:
    """The mean, over all ways to choose k samples, of the largest: unbiased for the best of k.

    On ones and zeros this is pass@k, 1 − C(n − c, k) / C(n, k).
    """
    ways = math.comb(len(samples), k)
    ranked = enumerate(sorted(samples))
    return math.fsum(math.comb(below, k - 1) / ways * sample for below, sample in ranked)


def _student(values: Sequence[float]) -> tuple[float, float]:
    count, centre = len(values), fmean(values)
    variance = math.fsum((value - centre) ** 2 for value in values) / (count - 1)
    reach = t_quantile(count - 1) * math.sqrt(variance / count)
    return centre - reach, centre + reach


def t_quantile(freedom: int) -> float:
    """At 97.5 %. From five degrees on, the Cornish–Fisher series is within 0.001."""
    terms = (
        _Z,
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
        (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
    )
    return math.fsum(term / freedom**power for power, term in enumerate(terms))
