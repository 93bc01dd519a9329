"""Axes and marks in per cent, so that a chart stretches while its text does not."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

_LEAST, _MOST = 1e-15, 1e18
_MOST_TICKS, _MOST_LONG_TICKS, _LONG_LABEL = 7, 4, 7  # so that labels fit a phone


def percent(part: float, whole: float) -> float:
    return round(min(100.0, max(0.0, 100 * part / whole)), 2) if whole > 0 else 0.0


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    labels: dict[float, str]
    logarithmic: bool = True

    def place(self, value: float) -> float:
        if not self.logarithmic:
            return percent(value - self.low, self.high - self.low)
        return percent(math.log(_drawable(value) / self.low), math.log(self.high / self.low))

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [(self.place(value), label) for value, label in self.labels.items()]


@dataclass(frozen=True)
class Line:
    kind: str  # its CSS class
    points: Sequence[tuple[float, float]]
    series: int | None = None
    label: str = ""  # of a level line; it stands above the line


@dataclass(frozen=True)
class Mark:
    name: str
    x: float
    y: float
    series: int
    note: str = ""
    y_interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    lines: Sequence[Line]
    marks: Sequence[Mark] = ()

    def top(self, y: float) -> float:
        return round(100 - self.y.place(y), 2)

    def path(self, line: Line) -> str:
        """Rounded to what a screen shows, so that a thousand steps stay short."""
        places = (f"{self.x.place(x):.1f},{self.top(y):.1f}" for x, y in line.points)
        return "M" + " ".join(dict.fromkeys(places))


def log_axis(
    title: str, values: Iterable[float], label: Callable[[float], str], base: int = 10
) -> Axis:
    """From the round number below the values to the one above."""
    drawable = [_drawable(value) for value in values]
    least, most = min(drawable) / 1.05, max(drawable) * 1.05
    powers = range(math.floor(math.log(least, base)), math.ceil(math.log(most, base)) + 1)
    factors = (1, 2, 5) if base == 10 and most / least < 30 else (1,)
    rounds = [factor * float(base) ** power for power in powers for factor in factors]
    low = max((value for value in rounds if value <= least), default=least)
    high = min((value for value in rounds if value >= most), default=most)
    inside = [value for value in rounds if low <= value <= high]
    is_long = any(len(label(value)) >= _LONG_LABEL for value in inside)
    step = math.ceil(len(inside) / (_MOST_LONG_TICKS if is_long else _MOST_TICKS))
    first = inside.index(1) % step if 1 in inside else 0
    return Axis(title, low, high, {value: label(value) for value in inside[first::step]})


def _drawable(value: float) -> float:
    return min(_MOST, value) if value > _LEAST else _LEAST
