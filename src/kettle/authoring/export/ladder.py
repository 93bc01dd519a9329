"""The sizes at which a dimension is tried, and what may be claimed from those that pass."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from kettle.records.guard import Dimension, Group

# The first size of a rung gets all of the judge's trials, and each other gets one.
Rung = tuple[int, ...]

_EDGES = (2**5, 2**9, 2**13, 2**17)  # the last is past the 65,535 blocks of a grid's second axis
_SMALL = (3, 2, 5, 7)
_STEPS = (16, 128)


def largest_within(group: Group, budget: float) -> int:
    """The size at which a call's work reaches the budget."""
    constant, linear, square = group.work
    left = max(budget - constant, 0)
    if square:
        return int(group.size * (math.sqrt(linear**2 + 4 * square * left) - linear) / (2 * square))
    return int(group.size * left / linear) if linear else _EDGES[-1] + 1


def work_at(group: Group, size: int) -> float:
    """As a multiple of the work at its own size."""
    times = size / group.size
    return sum(factor * times**power for power, factor in enumerate(group.work)) / sum(group.work)


def _around(edge: int) -> Rung:
    """Where a block ends: one more, exactly, one less; and a size in the midst of one."""
    return edge + 1, edge, edge - 1, edge * 3 // 4 - 2


def _between(lower: int, edge: int) -> Rung:
    """Each power of two and an odd size below it, as kernels choose their way by such ranges."""
    powers = [power for power in (edge // 8, edge // 4, edge // 2) if power > lower]
    return (*(power * 5 // 7 | 1 for power in powers[1:] or powers), *powers[::-1])[:4]


def power_below(size: int) -> int:
    """The largest power of two that is smaller."""
    return 1 << max(size - 1, 1).bit_length() - 1


@dataclass
class Ladder:
    """Climbs up and down from a size that passed. Each way ends at the first rung that fails."""

    group: Group
    top: int
    step: int = 1
    passed: list[int] = field(default_factory=list)
    ways: list[list[Rung]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._lay_rungs()

    def _lay_rungs(self) -> None:
        step = self.step
        own, top = self.group.size // step, power_below(self.top // step)
        edges = [edge for edge in sorted({*_EDGES, top}) if edge <= max(top, own)]
        rungs: list[Rung] = []
        for lower, edge in itertools.pairwise([4, *edges]):
            rungs += [_between(lower, edge), _around(edge)]
        up = [_odd_first((own + 1, own + 2, own + 3))]
        up += [tuple(size for size in rung if size > own + 3) for rung in rungs]
        down = [_odd_first([size for size in (own - 1, own - 2, own - 3) if size > 1])]
        down += [tuple(n for n in rung if _SMALL[-1] < n < own - 3) for rung in reversed(rungs)]
        down += [tuple(size for size in _SMALL if size < own - 3), (1,) * (own > 1)]
        self.ways = [[tuple(n * step for n in rung) for rung in way if rung] for way in (up, down)]

    @property
    def rungs(self) -> list[Rung]:
        """Those still to try, the nearest of each way first."""
        return [rung for way in self.ways for rung in way]

    def note(self, rung: Rung, *, passed: bool) -> None:
        way = next((way for way in self.ways if way[:1] == [rung]), None)
        if way is None:  # beyond one that failed
            return
        del way[: 1 if passed else None]
        self.passed += rung * passed
        steps = [math.gcd(self.group.size, most) for most in _STEPS]
        coarser = next((step for step in steps if step > self.step), None)
        if not self.rungs and not self.passed and coarser:
            self.step = coarser  # it may need whole vectors or tiles
            self._lay_rungs()

    def narrow(self) -> None:
        """Give up the upper half of the range, as counted in doublings."""
        middle = max(math.isqrt(self.group.size * max(self.passed)), min(self.passed))
        self.passed = [size for size in self.passed if size <= middle + 3 * self.step]

    @property
    def dimension(self) -> Dimension | None:
        sizes = [self.group.size, *self.passed]
        return Dimension(least=min(sizes), most=max(sizes), step=self.step) if self.passed else None


def _odd_first(sizes: Sequence[int]) -> Rung:
    return tuple(sorted(sizes, key=lambda size: size % 2 == 0))
