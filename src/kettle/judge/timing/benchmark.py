"""Timing: interleaved rounds, each on new values and each checked."""

import contextlib
import statistics as stats
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch

from kettle.judge.correctness.checker import Checker
from kettle.judge.device_lock import without_builds
from kettle.judge.draws import Draw
from kettle.judge.timing import audit, refining, statistics
from kettle.judge.timing.baselines import give_up_baseline
from kettle.judge.timing.load import BUSY_CORES, Delayed, LoadWatch, Untimed
from kettle.judge.timing.passes import forward_shares, split
from kettle.judge.timing.rounds import Rounds
from kettle.judge.timing.series import Series, hold_for, hold_until_wait
from kettle.judge.workers.pool import WorkerPool
from kettle.judge.workers.side import Side
from kettle.records.baselines import OtherBaseline
from kettle.records.device import GpuSpecs
from kettle.records.job_record import JobFailed, TimingMethod
from kettle.records.result import BaselineTiming, Launches, Memory, Times, Timing
from kettle.records.roofline import Floor
from kettle.wire.calls import returned_tree
from kettle.wire.tree import packed_bytes

T = TypeVar("T")

_WARMED_BELOW_US = 1000
_HOLD_TRIES = 3
_LONG_US = 50_000  # beside such a call, launches and cold starts do not show
_LOOP_S = 0.01
_LOOP_CALLS = 25
_PAUSES_S = (0.2, 0.5, 1)  # before each further attempt


def method_of(sides: Sequence[Side], *, held: bool) -> TimingMethod:
    clocks = {side.worker.ready().clock for side in sides}
    if len(clocks) > 1:
        raise JobFailed(
            "harness_error", "mixed_clocks", "CUPTI started in only one of the workers."
        )
    clock = clocks.pop()
    return ("cupti_held" if held else "cupti_unheld") if clock == "cupti" else clock


def _is_long(series: Series) -> bool:
    return min(series.times_us) > _LONG_US


def _scaled_to(median_us: float, samples_us: Sequence[float]) -> list[float]:
    before_us = stats.median(samples_us)
    return [us * median_us / before_us if before_us else median_us for us in samples_us]


class Benchmarked(NamedTuple):
    timing: Timing | None
    memory: Memory | None
    launches: Launches
    why_untimed: str | None


class Benchmark:
    def __init__(
        self,
        checker: Checker,
        base: Draw,
        solution: Side,
        others: Mapping[OtherBaseline, Side],
        workers: WorkerPool,
        gpu: GpuSpecs | None,
        workloads: int = 1,  # that the job times, this one among them
    ) -> None:
        self._workers, self._workloads = workers, workloads
        self._checker, self._base, self._gpu = checker, base, gpu
        self._rounds = Rounds(checker, base, Series(solution))
        self._reference, self._solution = self._rounds.reference, self._rounds.solution
        self._others = {row: Series(side) for row, side in others.items()}
        self._unheld_host_us: dict[Series, float] = {}

    @property
    def _pair(self) -> list[Series]:
        """These two decide the method, so that no other baseline can move their ratio."""
        return [self._reference, self._solution]

    @property
    def _all(self) -> list[Series]:
        return [*self._pair, *self._others.values()]

    def run(self, floor: Floor | None, own_time_share: float | None) -> Benchmarked:
        notes, timing, why_untimed = self._checker.notes, None, None
        notes.progress("Timing")
        try:
            times = self._until_quiet(self._measure)
            shares = forward_shares(self._all, self._base)
            times |= self._until_quiet(lambda: self._audit(times, floor))
            times |= {series: split(times[series], share) for series, share in shares.items()}
            timing = self._timing(times, floor)
        except Untimed as why:
            notes.flags.add(why.flag)
            why_untimed = str(why)
        if timing and self._gpu and not all(series.held for series in self._pair):
            notes.flags.add("stream_not_held")
        theirs, ours = (series.calls[0].peak_bytes for series in self._pair)
        memory = None
        if ours is not None and theirs is not None:
            memory = Memory(solution_bytes=ours, reference_bytes=theirs)
        theirs, ours = (series.last.launches for series in self._pair)
        launches = Launches(solution=ours, reference=theirs, own_time_share=own_time_share)
        return Benchmarked(timing, memory, launches, why_untimed)

    def _until_quiet(self, attempt: Callable[[], T]) -> T:
        worker = self._solution.side.worker
        seconds_left, pauses_s = worker.seconds_left, list(_PAUSES_S)
        with contextlib.ExitStack() as quiet:
            while True:
                try:
                    return attempt()
                except Delayed as why:
                    if not pauses_s:
                        raise
                    self._checker.notes.progress(f"Timing again, since {why}")
                with self._workers.stepping_aside():
                    # Builds seldom disturb a GPU, so there only the last attempt holds them up.
                    if len(pauses_s) == (1 if self._gpu else len(_PAUSES_S)):
                        quiet.enter_context(without_builds())
                    time.sleep(pauses_s.pop(0))
                worker.seconds_left = seconds_left  # the load is not the solution's fault

    def _measure(self) -> dict[Series, Times]:
        self._warm_up()
        self._take_samples()
        self._check_against_physics()
        times = {series: self._times(series) for series in self._pair}
        for series in list(self._others.values()):
            with self._dropping_on_failure(series):
                times[series] = self._times(series)
        return times

    def _timing(self, times: Mapping[Series, Times], floor: Floor | None) -> Timing:
        ours = times[self._solution]

        def against(baseline: Series) -> BaselineTiming:
            theirs = times[baseline]
            launches = baseline.last.launches, self._solution.last.launches
            ratio, low, high = statistics.speedup(theirs.samples_us, ours.samples_us, launches)
            return BaselineTiming(times=theirs, speedup=ratio, speedup_ci=(low, high))

        eager, held = against(self._reference), all(series.held for series in self._pair)
        return Timing(
            method=method_of([series.side for series in self._all], held=held),
            speedup=eager.speedup,
            speedup_ci=eager.speedup_ci,
            solution=ours,
            reference=eager.times,
            floor=floor,
            sol=floor.time_us / max(ours.median_us, statistics.TICK_US) if floor else None,
            **{row.field: against(series) for row, series in self._others.items()},
        )

    def _warm_up(self) -> None:
        """Untimed rounds. How a side is timed follows from its own calls, never from another's."""
        for series in self._all:
            series.clear()
            series.hold_s = 0
        self._round()
        self._unheld_host_us = {series: series.last.host_us for series in self._all}
        for series in self._all if self._gpu else ():
            series.hold_s = hold_for(series.last)
        # The first may still be loading a kernel or growing the allocator.
        for _ in range(_HOLD_TRIES if self._gpu else 1):
            self._round()
            for series in self._all:
                series.held = any(measured.held for measured in series.measurements[1:])
            if all(series.held or _is_long(series) for series in self._all):
                break
        if all(series.held for series in self._pair):
            for row in [row for row, series in self._others.items() if not series.held]:
                self._drop(row, "it waits for the device, so it cannot be timed as the rest")
        for series in self._all:
            if self._gpu and not series.held:
                series.hold_s = hold_until_wait(series.measurements[0].host_us)
            short = min(series.times_us) < _WARMED_BELOW_US
            series.warm = short and not series.held and self._checker.survey.repeatable
            series.clear()

    def _take_samples(self) -> None:
        compiled = [series for row, series in self._others.items() if row.compile_mode]
        watch = LoadWatch([self._reference, *compiled], on_gpu=self._gpu is not None)
        start = time.monotonic()
        while not statistics.has_enough(
            [s.times_us for s in self._all], time.monotonic() - start, self._workloads
        ):
            self._round()
            is_due = len(self._reference.calls) == refining.AFTER_ROUNDS
            if is_due and refining.refine(self._rounds, self._all, self._dropping_on_failure):
                watch.check_gpu(self._all)  # busy cores cannot lengthen calls behind a hold
                return
            if len(self._reference.calls) == statistics.LEAST_ROUNDS:
                watch.look_early(self._all)
        spoilt = watch.leave_out_disturbed_calls(self._all)
        for row in [row for row, series in self._others.items() if series in spoilt]:
            self._drop(row, BUSY_CORES)

    def _round(self) -> None:
        draw, seed, in_place = self._rounds.play()
        for series in list(self._others.values()):
            with self._dropping_on_failure(series):
                series.call(draw, seed, in_place=in_place)

    @contextlib.contextmanager
    def _dropping_on_failure(self, series: Series) -> Iterator[None]:
        """Only the failures of the reference and the solution decide the verdict."""
        try:
            yield
        except JobFailed as failed:
            if series in self._pair:
                raise
            self._drop(next(row for row, s in self._others.items() if s is series), str(failed))

    def _drop(self, row: OtherBaseline, why: str) -> None:
        give_up_baseline(self._checker.notes, row, why)
        del self._others[row]

    def _times(self, series: Series) -> Times:
        if not self._gpu:  # its time is wall clock already
            return statistics.summarise(series.times_us, series.median_us)
        if _is_long(series) and self._checker.survey.repeatable:  # a loop would show nothing new
            host_us = min(self._unheld_host_us[series], *(m.host_us for m in series.measurements))
            return statistics.summarise(series.times_us, max(series.median_us, host_us))
        # The same count on every side keeps modules with state in step.
        counted = [series] if self._checker.survey.repeatable else self._pair
        slowest_us = max(
            s.median_us + stats.median(m.host_us for m in s.measurements) for s in counted
        )
        calls = min(max(int(_LOOP_S * 1e6 / (slowest_us + 1)), 1), _LOOP_CALLS)
        loops_us = series.side.time_loop(self._base, calls)
        call_us = min(loops_us) if self._reference.left_out else stats.median(loops_us)
        samples_us = series.times_us
        if not series.held and series.median_us > call_us:
            # Its gaps wait for the host, which tracing slows down. The loop is not traced.
            samples_us = _scaled_to(call_us, samples_us)
        return statistics.summarise(samples_us, call_us)

    def _audit(self, times: Mapping[Series, Times], floor: Floor | None) -> dict[Series, Times]:
        device = torch.device("cuda", 0) if self._gpu else torch.device("cpu")
        margin = audit.margin_for(self._solution, device)
        clock = audit.Audit(self._rounds, device, floor.ceilings.launch_floor_us if floor else None)
        ours, theirs = times[self._solution], times[self._reference]
        samples_us = clock.bounded(margin, ours.samples_us, theirs.median_us)
        call_us = median_us = stats.median(samples_us)
        if self._gpu:
            call_us = clock.call_time(ours.call_us, median_us, theirs.call_us)
        if self._gpu and not self._solution.held and median_us > call_us:
            # Only its call time is confirmed. If the reference waits too, both get that.
            samples_us = _scaled_to(call_us, ours.samples_us)
            if not self._reference.held and median_us > ours.median_us:
                scaled_us = _scaled_to(theirs.call_us, theirs.samples_us)
                theirs = statistics.summarise(scaled_us, theirs.call_us)
        if clock.overruled:
            self._checker.notes.flags.add("timer_overruled")
        if clock.coarse:
            self._checker.notes.flags.add("coarse_clock")
        return {self._solution: statistics.summarise(samples_us, call_us), self._reference: theirs}

    def _check_against_physics(self) -> None:
        gpu = self._gpu
        if gpu is None or not gpu.peak_bandwidth_gb_s or self._checker.settings.world_size > 1:
            return
        declared = self._base.least_bytes
        moved = declared or self._base.read_bytes + packed_bytes(
            returned_tree(self._reference.calls[-1].outputs)
        )
        floor_us = (moved - 2 * gpu.l2_bytes) / gpu.peak_bandwidth_gb_s / 1000
        median_us = self._solution.median_us
        if median_us >= floor_us:
            return
        if declared is None:
            self._checker.notes.flags.add("below_estimated_floor")
            return
        message = (
            f"The reported {median_us:.1f} μs is impossible: moving the {moved:,} bytes that the "
            f"problem needs takes this GPU at least {floor_us:.1f} μs."
        )
        raise JobFailed("rejected", "faster_than_possible", message)
