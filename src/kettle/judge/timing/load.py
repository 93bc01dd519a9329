"""Noticing that other programs disturb a timing, by evidence that a solution has no hand in."""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path

from kettle.judge.timing.series import Series
from kettle.judge.timing.statistics import LEAST_ROUNDS
from kettle.wire import protocol, replies

BUSY_CORES = "other programs kept the cores busy"

# A median shrugs off this share of long samples.
_HARMLESS_SHARE = 0.2
_WAITED_SHARE, _WAITED_US = 0.15, 20
_LEVEL_FACTOR, _LEVEL_US = 1.5, 2
_WATCH_S, _CORES_IN_USE = 0.05, 0.5
# Processes take turns of about 2 ms on a GPU, so a much shorter call is seldom cut.
_UNCUT_US = 200
_SHARED_SLOWDOWN = 1.25


class Untimed(Exception):
    """The message says why."""

    flag = "timing_unconfirmed"


class Delayed(Untimed):
    """It may go better later. Only the solution's calls show it, so it may be their own doing."""


class Disturbed(Delayed):
    flag = "timing_disturbed"


class LoadWatch:
    """For one attempt at timing.

    Long samples alone prove nothing, since a reference may be uneven by itself. So it looks for
    other work on the machine, while every worker is paused.
    """

    def __init__(self, trusted: Sequence[Series], *, on_gpu: bool) -> None:
        self._trusted, self._on_gpu = trusted, on_gpu
        self._reference = trusted[0]
        self._cores_were_busy = False

    def look_early(self, timed: Sequence[Series]) -> None:
        """After the first rounds, for load that may be gone by the last."""
        self.check_gpu(timed)
        self._cores_were_busy = self._are_uneven() and cores_are_busy()

    def leave_out_disturbed_calls(self, timed: Sequence[Series]) -> list[Series]:
        """Returns the further baselines that have too few calls left."""
        self.check_gpu(timed)
        if not (self._are_uneven() and (self._cores_were_busy or cores_are_busy())):
            return []
        spoilt = []
        for series in timed:
            trusted = series in self._trusted
            suspects = _kept_waiting(series) | (_on_a_higher_level(series) if trusted else set())
            if len(series.calls) - len(suspects) >= min(LEAST_ROUNDS, len(series.calls)):
                series.left_out = suspects
            elif series is self._reference:
                raise Disturbed(BUSY_CORES)
            elif trusted:
                spoilt.append(series)
        return spoilt

    def _are_uneven(self) -> bool:
        return any(
            len(_kept_waiting(series) | _on_a_higher_level(series))
            > _HARMLESS_SHARE * len(series.calls)
            for series in self._trusted
        )

    def check_gpu(self, timed: Sequence[Series]) -> None:
        if self._on_gpu and any(series.median_us > _UNCUT_US for series in timed):
            require_own_gpu(self._reference)


def require_own_gpu(reference: Series) -> None:
    def slowdown() -> float:
        return reference.side.ask(protocol.Spin(), replies.Spun, "between calls").slowdown

    if all(slowdown() > _SHARED_SLOWDOWN for _ in range(3)):
        raise Disturbed("another process was using the GPU")


def cores_are_busy() -> bool:
    """Whether others use the cores that kettle may use. A kernel that does not tell counts too."""
    before = _ticks()
    time.sleep(_WATCH_S)
    busy, idle = (now - then for now, then in zip(_ticks(), before, strict=True))
    return not idle or busy / (busy + idle) * len(os.sched_getaffinity(0)) >= _CORES_IN_USE


def _ticks() -> tuple[int, int]:
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    total = idle = 0
    with contextlib.suppress(OSError):
        for name, *counts in map(str.split, Path("/proc/stat").read_text().splitlines()):
            if name in ours:
                total += sum(map(int, counts[:8]))
                idle += sum(map(int, counts[3:5]))
    return total - idle, idle


def _kept_waiting(series: Series) -> set[int]:
    """The calls that waited for a core, or whose hold ran out while the host did."""
    return {
        index
        for index, measured in enumerate(series.measurements)
        if measured.waited_us > max(_WAITED_SHARE * measured.time_us, _WAITED_US)
        or (series.held and not measured.held)
    }


def _on_a_higher_level(series: Series) -> set[int]:
    times_us = [measured.time_us for measured in series.measurements]
    lowest_us = sorted(times_us)[len(times_us) // 10]
    return {i for i, us in enumerate(times_us) if us > _LEVEL_FACTOR * lowest_us + _LEVEL_US}
