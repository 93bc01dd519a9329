"""The statistics behind the scores. Each problem gives one value, and intervals are 95 %."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

_Z = NormalDist().inv_cdf(0.975)
_T_OF_FEW = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764}


@dataclass(frozen=True)
class Figure:
    value: float
    interval: tuple[float, float] | None  # None: one problem shows no spread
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
    return Figure(share, (low, high), count)


def mean(amounts: Sequence[float]) -> Figure | None:
    """Of amounts that cannot be negative, with Student's interval."""
    if not amounts:
        return None
    centre, reach = _student(amounts)
    interval = None if reach is None else (max(0.0, centre - reach), centre + reach)
    return Figure(centre, interval, len(amounts))


def geometric_mean(logarithms: Sequence[float], least: float = 0.0) -> Figure | None:
    """`least` is a value that none can be under."""
    if not logarithms:
        return None
    centre, reach = _student(logarithms)
    if reach is None:
        return Figure(math.exp(centre), None, 1)
    interval = max(least, math.exp(centre - reach)), math.exp(centre + reach)
    return Figure(math.exp(centre), interval, len(logarithms))


def best_of(k: int, samples: Sequence[float]) -> float:
    """The mean, over all ways to choose k samples, of the largest: unbiased for the best of k.

    On ones and zeros this is pass@k, 1 − C(n − c, k) / C(n, k).
    """
    ways = math.comb(len(samples), k)
    ranked = enumerate(sorted(samples))
    return math.fsum(math.comb(below, k - 1) / ways * sample for below, sample in ranked)


def _student(values: Sequence[float]) -> tuple[float, float | None]:
    count, centre = len(values), fmean(values)
    if count < 2:
        return centre, None
    variance = math.fsum((value - centre) ** 2 for value in values) / (count - 1)
    return centre, t_quantile(count - 1) * math.sqrt(variance / count)


def t_quantile(freedom: int) -> float:
    """At 97.5 %. From five degrees on, the Cornish–Fisher series is within 0.001."""
    if freedom in _T_OF_FEW:
        return _T_OF_FEW[freedom]
    terms = (
        _Z,
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
        (79 * _Z**9 + 776 * _Z**7 + 1482 * _Z**5 - 1920 * _Z**3 - 945 * _Z) / 92160,
    )
    return math.fsum(term / freedom**power for power, term in enumerate(terms))
