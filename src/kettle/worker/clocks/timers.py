"""Timing one call. The reference and the solution go through this same code."""

import contextlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from time import perf_counter_ns  # bound now, before a solution can replace it
from typing import Protocol

import torch

from kettle.wire.driver import api, checked
from kettle.wire.replies import ClockName, Measurement
from kettle.worker.clocks import run_queue
from kettle.worker.clocks.cupti import Activity, Cupti, CuptiUnavailable
from kettle.worker.clocks.hold import HOLD_KERNEL, MARK_KERNEL, StreamHold
from kettle.worker.ranks import Meeting

# Timestamps of neighbouring kernels on different streams can overlap by this much.
_OVERLAP_NS = 500
# The gap between two queued kernels lies in this range, at a level that differs between processes.
_LEAST_GAP_NS, _MOST_GAP_NS = 1000, 1600
_CLASSIC_WARM_UPS = 3
_SPINS, _SPIN_S = 25, 0.0002  # longer in all than a process's turn on the GPU
_correlation = attrgetter("correlation")


@dataclass(frozen=True)
class TimedCall:
    measurement: Measurement
    ran_past_return: bool = False
    activities: Sequence[Activity] = ()


# Runs right after the call, in stream order, and is not timed.
AfterCall = Callable[[], None]


class Clock(Protocol):
    name: ClockName

    def synchronize(self) -> None: ...

    def time(
        self,
        call: Callable[[], object],
        after: AfterCall,
        hold_s: float,
        waits: run_queue.Waits | None = None,
    ) -> TimedCall: ...

    def time_each(self, calls: Iterable[Callable[[], object]], hold_s: float) -> list[Measurement]:
        return [self.time(call, lambda: None, hold_s).measurement for call in calls]

    def rest(self) -> None:
        """Stop recording, and slowing launches down, until the next timed or watched call."""


class WallClock(Clock):
    name: ClockName = "wall_clock"

    def __init__(self, meet: Meeting | None = None) -> None:
        self._meet = meet

    def synchronize(self) -> None:
        pass

    def time(
        self,
        call: Callable[[], object],
        after: AfterCall,
        hold_s: float,
        waits: run_queue.Waits | None = None,
    ) -> TimedCall:
        if self._meet:
            self._meet()
        waits = waits or run_queue.waits_ns()
        start = perf_counter_ns()
        call()
        time_us = (perf_counter_ns() - start) / 1000
        after()
        waited_us = run_queue.longest_wait_us(waits)
        return TimedCall(Measurement(time_us=time_us, host_us=0, waited_us=waited_us))

    def rest(self) -> None:
        pass


class EventClock(Clock):
    """For a GPU without CUPTI. It sees the default stream only, and adds a few microseconds."""

    name: ClockName = "cuda_events"

    def __init__(self, device: torch.device, meet: Meeting | None = None) -> None:
        self._hold = StreamHold()
        self._meet = meet or (lambda: None)
        self._device = device

    @cached_property
    def _l2_filler(self) -> torch.Tensor:
        """Twice the size of the cache."""
        l2_bytes = torch.cuda.get_device_properties(self._device).L2_cache_size
        return torch.empty(l2_bytes // 2, dtype=torch.float32, device=self._device)

    def synchronize(self) -> None:
        checked(api().cuCtxSynchronize())

    def time(
        self,
        call: Callable[[], object],
        after: AfterCall,
        hold_s: float,
        waits: run_queue.Waits | None = None,
    ) -> TimedCall:
        cuda = api()
        start, end = (checked(cuda.cuEventCreate(0)) for _ in range(2))
        with self._held(hold_s):
            checked(cuda.cuEventRecord(start, 0))
            host_us = _host_us(call)
            checked(cuda.cuEventRecord(end, 0))
            after()
        time_us = checked(cuda.cuEventElapsedTime(start, end)) * 1000
        for event in (start, end):
            checked(cuda.cuEventDestroy(event))
        return TimedCall(Measurement(time_us=time_us, host_us=host_us, held=self._hold.lasted))

    def rest(self) -> None:
        pass

    def launch_nothing(self) -> None:
        self._hold.mark()

    def slowdown(self) -> float:
        """How much longer than their due some kernels take that each spin for a set time."""
        cuda = api()
        self.rest()
        start, end = (checked(cuda.cuEventCreate(0)) for _ in range(2))
        self._hold.hold(_SPIN_S)
        checked(cuda.cuEventRecord(start, 0))
        for _ in range(_SPINS):
            self._hold.hold(_SPIN_S)
        checked(cuda.cuEventRecord(end, 0))
        self.synchronize()
        elapsed_s: float = checked(cuda.cuEventElapsedTime(start, end)) / 1000
        for event in (start, end):
            checked(cuda.cuEventDestroy(event))
        return elapsed_s / (_SPINS * _SPIN_S)

    def _flush_l2(self) -> None:
        api().cuCtxResetPersistingL2Cache()  # fails on cards that have no such lines
        self._l2_filler.zero_()
        self._l2_filler.sum()  # leaves clean lines, so the call does not pay to write ours back

    @contextlib.contextmanager
    def _held(self, hold_s: float) -> Iterator[None]:
        self._flush_l2()
        self.synchronize()
        self._meet()
        self._hold.hold(hold_s)
        try:
            yield
            self._meet()  # or one rank's kernels would wait for another's host
        finally:
            self._hold.release()
        self.synchronize()


class CuptiClock(EventClock):
    """From the first start to the last end of all that the call launched, on any stream."""

    name: ClockName = "cupti"

    def __init__(self, device: torch.device, meet: Meeting | None = None) -> None:
        self.cupti = Cupti()
        super().__init__(device, meet)
        self._hold.mark()
        self.synchronize()
        if not any(activity.end_ns for activity in self.cupti.drain()[0]):
            raise CuptiUnavailable("no activity was recorded")

    def time(
        self,
        call: Callable[[], object],
        after: AfterCall,
        hold_s: float,
        waits: run_queue.Waits | None = None,
    ) -> TimedCall:
        queued = self._queue(call, after, hold_s)
        activities, _ = self.cupti.drain()
        self.rest()
        return self._read(activities, _markers(activities)[-3:], *queued)

    def time_each(self, calls: Iterable[Callable[[], object]], hold_s: float) -> list[Measurement]:
        """Fetching the records takes longer than a short call, so it is done once for all."""
        queued = [self._queue(call, lambda: None, hold_s) for call in calls]
        activities = sorted(self.cupti.drain()[0], key=_correlation)
        self.rest()
        markers, measurements = _markers(activities)[-3 * len(queued) :], []
        for index, each in enumerate(queued):
            own = markers[3 * index : 3 * index + 3]
            first, last = (
                bisect_left(activities, m.correlation, key=_correlation) for m in own[::2]
            )
            measurements.append(self._read(activities[first:last], own, *each).measurement)
        return measurements

    def _queue(
        self, call: Callable[[], object], after: AfterCall, hold_s: float
    ) -> tuple[float, bool]:
        """Returns the host's time, and whether the hold lasted."""
        self.cupti.record_device(True)
        with self._held(hold_s):
            host_us = _host_us(call)
            self._hold.mark()
            after()
            self._hold.mark()
        return host_us, self._hold.lasted

    def _read(
        self,
        activities: Sequence[Activity],
        markers: Sequence[Activity],
        host_us: float,
        held: bool,
    ) -> TimedCall:
        hold, mark, last = markers
        inside = [a for a in activities if hold.correlation < a.correlation < mark.correlation]
        # Between the two marks, only the copies of `after` are expected.
        later = any(
            a.correlation > last.correlation or not (a.is_pytorch_kernel or a.name == "memcpy")
            for a in activities
            if a.correlation > mark.correlation and a is not last
        )
        unjoined = any(
            a.stream != mark.stream and a.end_ns > mark.start_ns + _OVERLAP_NS for a in inside
        )
        measurement = Measurement(
            time_us=span_ns(inside) / 1000,
            host_us=host_us,
            held=held,
            forked=any(activity.stream != mark.stream for activity in inside),
            launches=len(inside),
        )
        return TimedCall(measurement, unjoined or later, inside)

    def rest(self) -> None:
        self.cupti.record_device(False)


def _markers(activities: Iterable[Activity]) -> list[Activity]:
    """Three for each timed call: its hold, the end of the call, and the end of `after`."""
    return sorted((a for a in activities if a.name in (HOLD_KERNEL, MARK_KERNEL)), key=_correlation)


def span_ns(activities: Iterable[Activity]) -> int:
    """From the first start to the last end, with each usual gap at its least."""
    total_ns, reached_ns = 0, None
    for activity in sorted(activities, key=lambda activity: activity.start_ns):
        reached_ns = activity.start_ns if reached_ns is None else reached_ns
        gap_ns = activity.start_ns - reached_ns
        total_ns += max(activity.end_ns - reached_ns, 0)
        total_ns -= max(min(gap_ns, _MOST_GAP_NS) - _LEAST_GAP_NS, 0)
        reached_ns = max(reached_ns, activity.end_ns)
    return total_ns


def clock_for(device: torch.device, meet: Meeting | None = None, *, cupti: bool = True) -> Clock:
    if device.type == "cpu":
        return WallClock(meet)
    if cupti:
        with contextlib.suppress(CuptiUnavailable):
            return CuptiClock(device, meet)
    return EventClock(device, meet)


def call_time_us(clock: Clock, calls: Iterable[Callable[[], object]]) -> float:
    """Wall clock per call, with the calls queued back to back."""
    queued = list(calls)
    clock.rest()
    clock.synchronize()
    start = perf_counter_ns()
    for call in queued:
        call()
    clock.synchronize()
    return (perf_counter_ns() - start) / 1000 / len(queued)


def classic_times_us(clock: Clock, call: Callable[[], object], trials: int) -> tuple[float, ...]:
    """As KernelBench times: events around each call on the same inputs, after a cache flush."""
    for _ in range(_CLASSIC_WARM_UPS):
        call()
    if not isinstance(clock, EventClock):
        return tuple(_host_us(call) for _ in range(trials))
    times_ms = []
    clock.rest()
    for _ in range(trials):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        clock.synchronize()
        torch.empty(2**25, dtype=torch.int64, device="cuda").fill_(1)
        start.record()
        call()
        end.record()
        clock.synchronize()
        times_ms.append(start.elapsed_time(end))
    return tuple(time_ms * 1000 for time_ms in times_ms)


def _host_us(call: Callable[[], object]) -> float:
    start = perf_counter_ns()
    call()
    return (perf_counter_ns() - start) / 1000
