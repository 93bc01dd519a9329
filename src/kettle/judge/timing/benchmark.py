"""Timing: interleaved rounds, each on new values and each checked."""

import contextlib
import statistics as stats
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kettle.judge.correctness import effects, rules
from kettle.judge.correctness.checker import Checker, WrongOutput
from kettle.judge.draws import Draw, reshuffled
from kettle.judge.timing import statistics
from kettle.judge.timing.baselines import give_up_baseline
from kettle.judge.workers.side import Side
from kettle.records.baselines import OtherBaseline
from kettle.records.device import GpuSpecs
from kettle.records.job_record import JobFailed, TimingMethod
from kettle.records.result import BaselineTiming, Launches, Memory, Times, Timing
from kettle.records.roofline import Floor
from kettle.wire.calls import effect_names, returned_tree
from kettle.wire.elements import chunks
from kettle.wire.protocol import Called, Measurement
from kettle.wire.tree import Tree, Values, packed_bytes

_LONGEST_HOLD_S = 0.25
_HOLD_MARGIN_S = 0.02
_WARMED_BELOW_US = 1000
_LOOP_S = 0.01
_LOOP_CALLS = 50
# Up to this size the problem draws each round's inputs; larger ones may be derived from one draw.
_REDRAWN_BYTES = 2**24
# How far the judge's clock may be from a worker's account of a call before that is a lie.
_UNEXPLAINED_FACTOR, _UNEXPLAINED_S = 4, 0.005


@dataclass(eq=False)
class Series:
    """One side's timed calls."""

    side: Side
    hold_s: float = 0
    warm: bool = False
    calls: list[Called] = field(default_factory=list)
    unexplained_s: list[float] = field(default_factory=list)

    @property
    def last(self) -> Measurement:
        return measurement_of(self.calls[-1])

    @property
    def times_us(self) -> list[float]:
        return [measurement_of(called).time_us for called in self.calls]

    def call(
        self, draw: Draw, seed: int | None, *, in_place: bool, like: Tree | None = None
    ) -> Called:
        """It yields the effects that `like` has."""
        options: dict[str, object] = {
            "hold_s": self.hold_s,
            "warm": self.warm,
            "count_memory": not self.calls,
        }
        options["effects"] = like and effect_names(like)
        called = self.side.call(draw, "timed", random_seed=seed, in_place=in_place, **options)
        self.calls.append(called)
        accounted_us = self.last.time_us + self.last.host_us
        self.unexplained_s.append(self.side.last_call_s - accounted_us / 1e6)
        return called

    def forget_last_call(self) -> None:
        del self.calls[-1], self.unexplained_s[-1]


def _is_finite(outputs: Values) -> bool:
    floats = (tensor for tensor in outputs.tensors if tensor.is_floating_point())
    return all(piece.float().isfinite().all() for tensor in floats for (piece,) in chunks(tensor))


def measurement_of(called: Called) -> Measurement:
    assert called.measurement is not None  # Side.call sees to that
    return called.measurement


def hold_for(measurement: Measurement) -> float:
    return min(3 * measurement.host_us / 1e6 + _HOLD_MARGIN_S, _LONGEST_HOLD_S)


def method_of(sides: Sequence[Side], *, held: bool) -> TimingMethod:
    clocks = {side.worker.ready().clock for side in sides}
    if len(clocks) > 1:
        raise JobFailed(
            "harness_error", "mixed_clocks", "CUPTI started in only one of the workers."
        )
    clock = clocks.pop()
    return ("cupti_held" if held else "cupti_unheld") if clock == "cupti" else clock


class Benchmarked(NamedTuple):
    timing: Timing
    memory: Memory | None
    launches: Launches


class Benchmark:
    def __init__(
        self,
        checker: Checker,
        base: Draw,
        solution: Side,
        others: Mapping[OtherBaseline, Side],
        gpu: GpuSpecs | None,
    ) -> None:
        self._checker, self._problem, self._base, self._gpu = checker, checker.reference, base, gpu
        self._reference, self._solution = Series(checker.reference), Series(solution)
        self._others = {row: Series(side) for row, side in others.items()}
        # Deriving leaves indices and masks as they are, and work on them could be kept.
        all_variable = len(base.variable) == len(base.inputs.tensors)
        self._redraws = self._base.inputs.nbytes <= _REDRAWN_BYTES or not all_variable
        self._may_derive = bool(self._base.variable)
        self._rounds = 0

    @property
    def _pair(self) -> list[Series]:
        """These two decide the method, so that no other baseline can move their ratio."""
        return [self._reference, self._solution]

    @property
    def _all(self) -> list[Series]:
        return [*self._pair, *self._others.values()]

    def run(self, floor: Floor | None, own_time_share: float | None) -> Benchmarked:
        self._checker.notes.progress("Timing")
        held = self._warm_up()
        start = time.monotonic()
        while not statistics.has_enough([s.times_us for s in self._all], time.monotonic() - start):
            self._round()
        self._check_against_own_clock()
        self._check_against_physics()
        times = {series: self._times(series) for series in self._pair}
        for row, series in list(self._others.items()):
            with self._dropping_on_failure(row):
                times[series] = self._times(series)

        def against(baseline: Series) -> BaselineTiming:
            ratio, low, high = statistics.speedup(baseline.times_us, self._solution.times_us)
            return BaselineTiming(times=times[baseline], speedup=ratio, speedup_ci=(low, high))

        eager = against(self._reference)
        median_us = max(times[self._solution].median_us, statistics.TICK_US)
        others = {row.field: against(series) for row, series in self._others.items()}
        timing = Timing(
            method=method_of([series.side for series in self._all], held=held),
            speedup=eager.speedup,
            speedup_ci=eager.speedup_ci,
            solution=times[self._solution],
            reference=eager.times,
            floor=floor,
            sol=floor.time_us / median_us if floor else None,
            **others,
        )
        theirs, ours = (series.calls[0].peak_bytes for series in self._pair)
        memory = None
        if ours is not None and theirs is not None:
            memory = Memory(solution_bytes=ours, reference_bytes=theirs)
        theirs, ours = (series.last.launches for series in self._pair)
        launches = Launches(solution=ours, reference=theirs, own_time_share=own_time_share)
        return Benchmarked(timing, memory, launches)

    def _warm_up(self) -> bool:
        """Untimed rounds, which also find whether every side's stream can be held."""
        self._round()
        held = False
        if self._gpu:
            for series in self._all:
                series.hold_s = hold_for(series.last)
            for _ in range(2):  # the first may still be loading a kernel or growing the allocator
                self._round()
                if all(series.last.held for series in self._all):
                    break
            if held := all(series.last.held for series in self._pair):
                for row in [row for row, series in self._others.items() if not series.last.held]:
                    self._drop(row, "it waits for the device, so it cannot be timed as the rest")
            else:
                self._checker.notes.flags.add("stream_not_held")
        else:
            self._round()
        short = all(series.last.time_us < _WARMED_BELOW_US for series in self._pair)
        for series in self._all:
            series.warm = short and not self._gpu and self._checker.survey.repeatable
            series.hold_s = series.hold_s if held else 0
            series.calls.clear()
            series.unexplained_s.clear()
        return held

    def _round(self) -> None:
        self._rounds += 1
        in_place = self._rounds % 2 == 0
        draw = self._next_draw("overwritten in place" if in_place else "at new addresses")
        seed = self._checker.next_random_seed()
        effects.align_state(self._problem, self._solution.side)
        if (wanted := self._call_reference(draw, seed, in_place=in_place)) is None:
            self._problem.rewind()
            self._redraws, self._may_derive = True, False
            self._round()
            return
        solution = self._solution.side
        solution.make_room(wanted.outputs)
        called = self._solution.call(draw, seed, in_place=in_place, like=wanted.outputs)
        rules.check_structure(
            returned_tree(called.outputs), returned_tree(wanted.outputs), draw.label
        )
        rules.check_side_effects(called, wanted, draw.inputs.tree, draw.label)
        with effects.explaining(called, wanted.outputs, draw):
            self._check(draw, seed, called, wanted.outputs)
        for row, series in list(self._others.items()):
            with self._dropping_on_failure(row):
                series.call(draw, seed, in_place=in_place)

    def _check(self, draw: Draw, seed: int | None, called: Called, wanted: Tree) -> None:
        """A timed call's memory is not filled, so it takes more runs to tell what is garbage."""

        def compare(outputs: Values, masks: effects.Masks = ()) -> None:
            actual = effects.comparable(self._solution.side, called, outputs, draw, masks)
            self._checker.check_quickly(draw, seed, outputs, actual)

        if not self._problem.may_leave_unwritten:
            compare(self._problem.worker.view(wanted))
            return
        outputs = self._problem.worker.copy(wanted)
        if not self._problem.left_unwritten:
            with contextlib.suppress(WrongOutput):
                compare(outputs)
                return
        outputs, masks = effects.find_unwritten(self._problem, draw, seed, outputs)
        compare(outputs, masks)

    def _call_reference(self, draw: Draw, seed: int | None, *, in_place: bool) -> Called | None:
        """None if it needs some structure that deriving values breaks."""
        try:
            wanted = self._reference.call(draw, seed, in_place=in_place)
        except JobFailed as failed:
            if draw.variation is None or failed.failure.verdict != "problem_error":
                raise
            self._problem.recover()
            return None
        if draw.variation is None or _is_finite(self._problem.worker.view(wanted.outputs)):
            return wanted
        self._reference.forget_last_call()
        return None

    @contextlib.contextmanager
    def _dropping_on_failure(self, row: OtherBaseline) -> Iterator[None]:
        try:
            yield
        except JobFailed as failed:
            self._drop(row, str(failed))

    def _drop(self, row: OtherBaseline, why: str) -> None:
        give_up_baseline(self._checker.notes, row, why)
        del self._others[row]

    def _next_draw(self, placing: str) -> Draw:
        label = f"timed call {self._rounds} (new values, {placing})"
        if self._redraws:
            draw = self._problem.draw(label, "timed", self._rounds)
            if draw.inputs.tree == self._base.inputs.tree or not self._may_derive:
                return draw
            self._redraws = False  # its shapes vary in a way that kettle cannot hold still
        return reshuffled(self._base, label, self._checker.seeds.derive("timed", self._rounds))

    def _times(self, series: Series) -> Times:
        # The same count on every side keeps modules with state in step.
        slowest_us = max(s.last.time_us + s.last.host_us for s in self._pair)
        calls = min(max(int(_LOOP_S * 1e6 / (slowest_us + 1)), 1), _LOOP_CALLS)
        return statistics.summarise(series.times_us, series.side.time_loop(self._base, calls))

    def _check_against_own_clock(self) -> None:
        """Both workers handle the same bytes, so they should leave about as much unexplained."""
        usual_s = max(stats.median(self._reference.unexplained_s), 0)
        least_s = min(self._solution.unexplained_s)
        if least_s > _UNEXPLAINED_FACTOR * usual_s + _UNEXPLAINED_S:
            message = (
                f"By the judge's clock each call took at least {least_s * 1000:.1f} ms longer than "
                "the solution's process reported. Leave the timers alone."
            )
            raise JobFailed("rejected", "timer_mismatch", message)

    def _check_against_physics(self) -> None:
        gpu = self._gpu
        if gpu is None or not gpu.peak_bandwidth_gb_s or self._checker.settings.world_size > 1:
            return
        declared = self._base.least_bytes
        moved = declared or self._base.inputs.nbytes + packed_bytes(
            returned_tree(self._reference.calls[-1].outputs)
        )
        floor_us = (moved - 2 * gpu.l2_bytes) / gpu.peak_bandwidth_gb_s / 1000
        median_us = stats.median(self._solution.times_us)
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
