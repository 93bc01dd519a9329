"""Holding the times that a solution's worker reports against the judge's own clock.

Load only adds time, so one batch that is fast enough confirms a report, and slow ones accuse
nobody: if all are slow on a quiet machine, the judge's figure takes the report's place.
"""

import math
import statistics as stats
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from kettle.judge.timing.batch_sizes import NoBatch
from kettle.judge.timing.batches import Batches, Estimate
from kettle.judge.timing.load import (
    BUSY_CORES,
    Delayed,
    Disturbed,
    Untimed,
    cores_are_busy,
    require_own_gpu,
)
from kettle.judge.timing.rounds import Rounds
from kettle.judge.timing.series import Series
from kettle.judge.timing.statistics import TICK_US

_BELOW_LAUNCH_FLOOR = 0.8  # the floor's kernel does a little work
_TRIES, _FAILURES, _OWN_SAMPLES = 6, 2, 3
_LEAST_TRIES, _TRYING_S = {"cpu": 3, "cuda": 2}, {"cpu": 1.0, "cuda": 0.3}
_FAR_FACTOR, _FAR_TRIES, _FAR_TRYING_S = 1.2, 10, 2.0
_SLOWED, _EXCUSED_EMPTY_SHARE = 1.3, 0.03
# Without a batch, only a far longer round trip than the reference's shows a false report.
_ROUND_TRIP_FACTOR, _ROUND_TRIP_US = 4, 5000


@dataclass(frozen=True)
class Margin:
    """By how much a report may fall short of a batch's figure: the largest of three."""

    queued: bool  # behind a gate, so that the host's time does not count
    share: float  # of the report
    least_us: float
    empty_share: float  # the empty batch that is subtracted is known no better
    # A report that misses the margin by less is raised to it with no flag, as it may be honest.
    excused_us: float
    excused_factor: float = 1.3

    def least_report_us(self, call_us: float, estimate: Estimate) -> float:
        doubt_us = max(self.least_us, self.empty_share * estimate.empty_us)
        return min(call_us / (1 + self.share), call_us - doubt_us)


# docs/timing.md states these. On the CPU, waking and cold caches are spread over few calls.
CPU_TIME = Margin(queued=False, share=0.15, least_us=7, empty_share=0.05, excused_us=50)
DEVICE_TIME = Margin(queued=True, share=0.15, least_us=1.2, empty_share=0.005, excused_us=2)
# Forking and joining streams takes time before the first kernel and after the last.
_FORKING_DEVICE_TIME = replace(DEVICE_TIME, excused_us=12)
# After a wait that it needs, the host has to wake, which load delays. The call time tells more.
_WAITING_DEVICE_TIME = replace(DEVICE_TIME, excused_us=math.inf)
CALL_TIME = Margin(
    queued=False, share=0.2, least_us=2, empty_share=0.02, excused_us=20, excused_factor=2
)


def margin_for(series: Series, device: torch.device) -> Margin:
    """For the time of single calls."""
    if device.type == "cpu":
        return CPU_TIME
    if not series.held:
        return _WAITING_DEVICE_TIME
    return _FORKING_DEVICE_TIME if series.last.forked else DEVICE_TIME


class Audit:
    def __init__(self, rounds: Rounds, device: torch.device, launch_floor_us: float | None) -> None:
        self._checker, self._device = rounds.checker, device
        self._reference, self._solution = rounds.reference, rounds.solution
        self._batches = Batches(rounds, device)
        self._floor_us = max(min(launch_floor_us or 0, self._reference.median_us), TICK_US)
        self._estimates: dict[bool, list[Estimate]] = defaultdict(list)  # by `queued`
        self._least_tries = _LEAST_TRIES[device.type]
        self.coarse = self.overruled = False

    def bounded(
        self, margin: Margin, samples_us: Sequence[float], reference_us: float
    ) -> Sequence[float]:
        """The reported samples, or those that take their place."""
        reported_us = stats.median(samples_us)
        # A call that is slow beside all the handling around it needs no batch.
        if min(self._solution.round_trips_us) <= (1 + margin.share) * reported_us:
            return samples_us
        if not self.coarse:
            try:
                if self._confirm(margin, reported_us):
                    return samples_us
                return self._corrected(margin, samples_us, reference_us)
            except (NoBatch, torch.OutOfMemoryError) as error:
                why = error if isinstance(error, NoBatch) else self._batches.sizes.lack_of_memory()
                if not isinstance(why, NoBatch):
                    raise why from error
                self._checker.notes.progress(f"The judge's clock times no batch: {why}")
                self.coarse = True
        return self._by_round_trips(margin, reported_us) or samples_us

    def call_time(self, reported_us: float, device_us: float, reference_us: float) -> float:
        """On a GPU, given the device time that was confirmed."""
        if self._batches.sizes.is_huge:  # the host's share is too small to be worth the memory
            return max(reported_us, device_us)
        try:
            return stats.median(self.bounded(CALL_TIME, [reported_us], reference_us))
        except Delayed:  # busy cores may lengthen a call time, but must not cost the speedup
            if not (estimates := self._estimates[CALL_TIME.queued]):
                raise
            least_us = min(CALL_TIME.least_report_us(each.call_us, each) for each in estimates)
            return max(reported_us, least_us)

    def _confirm(self, margin: Margin, reported_us: float) -> bool:
        def confirms(estimate: Estimate) -> bool:
            least_us = margin.least_report_us(estimate.call_us, estimate)
            return (
                _is_credible(estimate)
                and self._is_possible(reported_us)
                and reported_us >= least_us
            )

        estimates, start, failures = self._estimates[margin.queued], time.monotonic(), 0
        while not any(map(confirms, estimates)):
            if self._has_tried_enough(margin, reported_us, time.monotonic() - start):
                return False
            if estimate := self._batches.of_solution(queued=margin.queued):
                estimates.append(estimate)
            elif (failures := failures + 1) == _FAILURES:
                raise Untimed("called in a batch, it gave wrong outputs or none")
        return True

    def _has_tried_enough(self, margin: Margin, reported_us: float, elapsed_s: float) -> bool:
        estimates, kind = self._estimates[margin.queued], self._device.type
        if len(estimates) < self._least_tries:
            return False
        least_us = min(margin.least_report_us(each.call_us, each) for each in estimates)
        if margin.queued and least_us > _FAR_FACTOR * reported_us and estimates[-1].lap.all_queued:
            # Each turn that a starting worker takes on the GPU adds the same, so two may agree.
            return len(estimates) >= _FAR_TRIES or elapsed_s > _FAR_TRYING_S
        late = elapsed_s > _TRYING_S[kind]
        return late or _prompt(estimates) >= _TRIES or _agree(margin, estimates)

    def _corrected(
        self, margin: Margin, samples_us: Sequence[float], reference_us: float
    ) -> Sequence[float]:
        reported_us, estimates = stats.median(samples_us), self._estimates[margin.queued]
        if not all(map(_is_credible, estimates)):
            raise Delayed(BUSY_CORES)
        theirs_us = reference_us
        # Modules with state would fall out of step, and waking from a wait is not the batch's cost.
        if self._checker.survey.repeatable and (self._reference.held or not margin.queued):
            theirs_us = self._whole(margin, self._batches.of_reference(queued=margin.queued))
        self._require_quiet(estimates, slowed=theirs_us > _SLOWED * reference_us + margin.least_us)

        def adjusted(call_us: float) -> float:
            """What batches add to the reference's known time, they add to the solution's too."""
            return call_us - (theirs_us - reference_us) * min(max(call_us / theirs_us, 0), 1)

        # A CPU's speed comes and goes, so there the quickest batch is quicker than the median call.
        on_cpu = self._device.type == "cpu"
        bounds_us = sorted(
            margin.least_report_us(min(adjusted(each.call_us), each.call_us), each)
            for each in estimates
        )
        least_us = bounds_us[_prompt(estimates) // 3 if on_cpu else 0]
        # The start and the end of a batch vary by a few per cent of an empty one.
        excused_us = margin.excused_us + _EXCUSED_EMPTY_SHARE * estimates[-1].empty_us
        if self._is_possible(reported_us) and (
            margin.excused_factor * reported_us + excused_us >= least_us
        ):
            return [us + max(least_us - reported_us, 0) for us in samples_us]
        if not margin.queued and cores_are_busy():
            raise Delayed(BUSY_CORES)  # not every wait for a core is counted
        self.overruled = True
        own_us = sorted(adjusted(self._whole(margin, each.call_us)) for each in estimates)
        return [max(us, self._floor_us) for us in own_us[:_OWN_SAMPLES]]

    def _require_quiet(self, estimates: Sequence[Estimate], *, slowed: bool) -> None:
        delayed = _prompt(estimates) < self._least_tries
        if (slowed or (delayed and self._batches.reference_delayed)) and cores_are_busy():
            raise Disturbed(BUSY_CORES)
        if delayed:
            raise Delayed(BUSY_CORES)
        if self._device.type == "cuda":
            require_own_gpu(self._reference)

    def _by_round_trips(self, margin: Margin, reported_us: float) -> list[float] | None:
        """Both workers handle the same bytes, so they should leave about as much unexplained."""
        usual_us = max(stats.median(_unexplained_us(self._reference)), 0)
        unexplained_us = sorted(_unexplained_us(self._solution))
        allowed_us = _ROUND_TRIP_FACTOR * usual_us + _ROUND_TRIP_US + margin.share * reported_us
        if unexplained_us[0] > allowed_us:
            self.overruled = True
            return [reported_us + us - usual_us for us in unexplained_us[:_OWN_SAMPLES]]
        if not self._is_possible(reported_us):
            raise Untimed("its process reported less time than one launch takes")
        return None

    def _is_possible(self, reported_us: float) -> bool:
        return reported_us >= _BELOW_LAUNCH_FLOOR * self._floor_us

    def _whole(self, margin: Margin, beyond_empty_us: float) -> float:
        """An empty call behind the gate still launches a kernel."""
        return max(beyond_empty_us + (self._floor_us if margin.queued else 0), self._floor_us)


def _is_credible(estimate: Estimate) -> bool:
    """Far less than an empty batch shows only that load slowed all of those down."""
    return estimate.call_us >= -estimate.empty_us / 4


def _agree(margin: Margin, estimates: Sequence[Estimate]) -> bool:
    """Whether none was delayed, and a further one is unlikely to be much quicker."""
    first, second, *_ = sorted(estimates, key=lambda estimate: estimate.call_us)
    close = margin.least_report_us(second.call_us, second) <= first.call_us
    return close and _prompt(estimates) == len(estimates)


def _prompt(estimates: Sequence[Estimate]) -> int:
    """How many had no delay. A worker that lies about that only ends up untimed, or overruled."""
    return sum(not estimate.lap.delay_us for estimate in estimates)


def _unexplained_us(series: Series) -> list[float]:
    pairs = zip(series.round_trips_us, series.measurements, strict=True)
    return [trip_us - measured.time_us - measured.host_us for trip_us, measured in pairs]
