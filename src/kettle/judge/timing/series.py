"""One side's timed calls."""

import statistics as stats
from dataclasses import dataclass, field

from kettle.judge.draws import Draw
from kettle.judge.workers.side import Side
from kettle.wire.calls import effect_names
from kettle.wire.replies import Called, Measurement
from kettle.wire.tree import Tree

_LONGEST_HOLD_S = 0.25
_HOLD_MARGIN_S = 0.02
# A call that waits for the device waits out the whole hold.
_LONGEST_WAITED_HOLD_S, _WAITED_HOLD_MARGIN_S = 0.005, 0.0002


def measurement_of(called: Called) -> Measurement:
    assert called.measurement is not None  # Side.call sees to that
    return called.measurement


def hold_for(measurement: Measurement) -> float:
    return min(3 * measurement.host_us / 1e6 + _HOLD_MARGIN_S, _LONGEST_HOLD_S)


def hold_until_wait(host_us: float) -> float:
    """Long enough to queue what comes before the call's first wait."""
    return min(host_us / 1e6 + _WAITED_HOLD_MARGIN_S, _LONGEST_WAITED_HOLD_S)


@dataclass(eq=False)
class Series:
    side: Side
    hold_s: float = 0
    held: bool = False  # whether a whole call can be queued behind the hold
    warm: bool = False
    calls: list[Called] = field(default_factory=list)
    round_trips_us: list[float] = field(default_factory=list)  # by the judge's own clock
    left_out: set[int] = field(default_factory=set)  # the calls that load disturbed
    finer_us: list[float] = field(default_factory=list)  # these take the calls' place

    @property
    def last(self) -> Measurement:
        return measurement_of(self.calls[-1])

    @property
    def measurements(self) -> list[Measurement]:
        return [measurement_of(called) for called in self.calls]

    @property
    def times_us(self) -> list[float]:
        kept = (m for index, m in enumerate(self.measurements) if index not in self.left_out)
        return self.finer_us or [measured.time_us for measured in kept]

    @property
    def median_us(self) -> float:
        return stats.median(self.times_us)

    def call(
        self, draw: Draw, seed: int | None, *, in_place: bool, like: Tree | None = None
    ) -> Called:
        """It yields the effects that `like` has."""
        called = self.side.call(
            draw,
            "timed",
            random_seed=seed,
            in_place=in_place,
            hold_s=self.hold_s,
            warm=self.warm,
            count_memory=not self.calls,
            effects=like and effect_names(like),
        )
        self.calls.append(called)
        self.round_trips_us.append(self.side.last_call_s * 1e6)
        return called

    def forget_last_call(self) -> None:
        del self.calls[-1], self.round_trips_us[-1]

    def clear(self) -> None:
        self.calls, self.round_trips_us, self.left_out, self.finer_us = [], [], set(), []
