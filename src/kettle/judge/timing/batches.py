"""A call's time by the judge's clock: a batch on secret inputs, less a batch of empty calls."""

import contextlib
import statistics as stats
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from kettle.judge.correctness import effects
from kettle.judge.correctness.checker import WrongOutput
from kettle.judge.draws import Draw
from kettle.judge.timing.load import Untimed, require_own_gpu
from kettle.judge.timing.rounds import Rounds
from kettle.judge.timing.series import Series, hold_until_wait
from kettle.judge.timing.stopwatch import Batch, Lap, Stopwatch, packed
from kettle.records.job_record import JobFailed
from kettle.wire import protocol
from kettle.wire.driver import DriverError
from kettle.wire.tree import CallNode, Values, packed_bytes, tensor_nodes

# A further try has twice the calls, over which its cold start is spread. After a delay it has half,
# which fit between two interruptions.
_FIRST_CALLS, _LEAST_GROWTH, _MOST_GROWTH = 16, 0.5, 4
_BATCH_US, _WARMED_BELOW_US = 2000, 50_000
_BATCH_BYTES = {"cuda": 2**30, "cpu": 2**23}
_LARGEST_CPU_BYTES = 2**28
_COPIES_ON_GPU = 6  # of a call's bytes, among the judge and the two arenas
_QUEUED_LAUNCHES = 400  # a launch queue takes about 1,000
_STATEFUL_CALLS = 4  # rounding adds up in a module's state
_TURN_US = 1500  # a batch that is longer may hold another process's turn on the GPU
_LEAST_LAPS, _MOST_EMPTY_LAPS, _EMPTY_AGREEMENT = 3, 10, 1.1


class NoBatch(Exception):
    """This problem or machine allows none, whatever the solution does."""


@dataclass(frozen=True)
class Estimate:
    """From one batch. It improves as further empty batches are timed."""

    lap: Lap
    calls: int
    empty_laps_us: list[float]

    @property
    def empty_us(self) -> float:
        return min(self.empty_laps_us) / self.calls

    @property
    def call_us(self) -> float:
        return self.lap.time_us / self.calls - self.empty_us


class Batches:
    def __init__(self, rounds: Rounds, device: torch.device) -> None:
        self._rounds, self._checker, self._device = rounds, rounds.checker, device
        self._reference, self._solution = rounds.reference, rounds.solution
        self._theirs, self._ours = Stopwatch(self._reference.side), Stopwatch(self._solution.side)
        self._yielded = self._reference.calls[-1].outputs
        self._call_bytes = packed_bytes(rounds.base.inputs.tree) + packed_bytes(self._yielded) + 1
        self.reference_delayed = False
        self._growth = {False: 1.0, True: 1.0}  # by `queued`
        self._stateful_calls = _STATEFUL_CALLS
        self._queue_room = _QUEUED_LAUNCHES  # in calls
        self._empty_laps_us: dict[object, list[float]] = defaultdict(list)

    def of_solution(self, *, queued: bool) -> Estimate | None:
        """None unless every output is right."""
        draws, batch = self._prepare(self._solution, queued=queued)
        empty_laps_us = self._time_empty(batch)
        if queued and empty_laps_us[0] > _TURN_US:
            require_own_gpu(self._reference)
        effects.align_state(self._checker.reference, self._solution.side)
        try:
            lap = self._ours.time(batch)
        except JobFailed as failed:  # it has passed every other call, so the batch may be at fault
            raise Untimed(f"it failed in a batch. {str(failed)[:500].rstrip('.')}") from failed
        right = lap is not None
        # The reference makes every call in any case, which keeps modules with state in step.
        seeds = batch.request.random_seeds
        if batch.request.warm and not self._checker.survey.repeatable:
            self._call_reference(batch.earlier, seeds[0])
        for index, (draw, seed) in enumerate(zip(draws, seeds, strict=True)):
            self._call_reference(draw, seed)
            right = right and lap is not None and self._is_right(draw, seed, lap.outputs[index])
        if lap is None or not right:
            self._stateful_calls = 1
            return None
        growth = self._growth[queued] * (0.5 if lap.delay_us else 2)
        self._growth[queued] = min(max(growth, _LEAST_GROWTH), _MOST_GROWTH)
        if queued and not lap.all_queued:
            self._queue_room = len(draws) // 4
        return Estimate(replace(lap, outputs=[]), len(draws), empty_laps_us)

    def of_reference(self, *, queued: bool) -> float:
        draws, batch = self._prepare(self._reference, queued=queued)
        least_us = min(self._reference_lap_us(batch) for _ in range(2 * _LEAST_LAPS))
        return (least_us - min(self._time_empty(batch))) / len(draws)

    def _prepare(self, series: Series, *, queued: bool) -> tuple[list[Draw], Batch]:
        yielded, base = self._yielded, self._rounds.base
        if not isinstance(yielded, CallNode):
            raise NoBatch("there are several ranks")
        waits = queued and not series.held
        calls = min(self._calls_that_fit(), 1 if waits else self._calls(series, queued=queued))
        draws = [self._rounds.next_draw("in a batch") for _ in range(calls)]
        if any(draw.inputs.tree != base.inputs.tree for draw in draws):
            raise NoBatch("the inputs' shapes vary")
        optional = yielded.optional_arguments
        written = {p: tree for p, tree in yielded.arguments.items() if p not in optional}
        request = protocol.RunBatch(
            inputs=base.inputs.tree,
            outputs=CallNode(returned=yielded.returned, arguments=written, state={}),
            random_seeds=tuple(self._checker.next_random_seed() for _ in draws),
            queued=queued,
            waits=waits,
            warm=self._rough_us(series) < _WARMED_BELOW_US,
        )
        trips_s = calls * stats.median(series.round_trips_us) / 1e6
        queueing_s = series.hold_s + hold_until_wait(1000) if waits else min(trips_s, 1) + 0.1
        inputs = packed(draws, self._device)
        return draws, Batch(request, inputs, base, queueing_s, running_s=10 * trips_s + 2)

    def _calls_that_fit(self) -> int:
        if self._reference.side.worker.arena_device != self._device:
            raise NoBatch("this driver cannot share device memory")
        room = _LARGEST_CPU_BYTES
        if self._device.type == "cuda":
            free = torch.cuda.mem_get_info()[0] - (self._reference.calls[0].peak_bytes or 0)
            room = free // _COPIES_ON_GPU
        if room < self._call_bytes:
            raise NoBatch("the inputs and outputs are too large")
        return room // self._call_bytes

    def _calls(self, series: Series, *, queued: bool) -> int:
        growth = self._growth[queued]
        limits = [
            growth * _FIRST_CALLS,
            growth * _BATCH_US // self._rough_us(series) + 1,
            (1 if self._device.type == "cuda" else growth)
            * _BATCH_BYTES[self._device.type]
            // self._call_bytes,
        ]
        if self._checker.reference.keeps_state and not self._checker.survey.repeatable:
            limits.append(self._stateful_calls)
        if queued:
            limits.append(self._queue_room)
            copies = len(tensor_nodes(self._yielded)) + len(self._rounds.base.inputs.tensors)
            limits.append(_QUEUED_LAUNCHES // ((series.last.launches or 10) + copies + 1))
        return max(int(min(limits)), 1)

    def _rough_us(self, series: Series) -> float:
        """A call's time, whatever its worker says."""
        handling_us = 2 * stats.median(self._reference.round_trips_us)
        return max(series.median_us, min(series.round_trips_us) - handling_us, 1)

    def _time_empty(self, batch: Batch) -> list[float]:
        """In the reference's worker, which can be trusted. It goes on until the least two agree."""
        request = batch.request
        laps_us = self._empty_laps_us[len(request.random_seeds), request.queued, request.waits]
        while True:
            laps_us.append(self._reference_lap_us(batch, empty=True))
            laps_us.sort()
            agree = len(laps_us) >= _LEAST_LAPS and laps_us[1] <= _EMPTY_AGREEMENT * laps_us[0]
            if agree or len(laps_us) >= _MOST_EMPTY_LAPS:
                return laps_us

    def _reference_lap_us(self, batch: Batch, *, empty: bool = False) -> float:
        with self._giving_up_on_failure():
            lap = self._theirs.time(batch, empty=empty)
        if lap is None:
            raise NoBatch("the reference's own batch did not end")
        self.reference_delayed |= lap.delay_us > 0
        return max(lap.time_us - lap.delay_us, 0)

    def _call_reference(self, draw: Draw, seed: int | None) -> None:
        with self._giving_up_on_failure():
            wanted = self._reference.side.call(draw, "plain", random_seed=seed).outputs
        if wanted != self._yielded:
            raise NoBatch("the outputs' shapes vary")

    def _is_right(self, draw: Draw, seed: int | None, made: Values) -> bool:
        given = dict(zip(tensor_nodes(made.tree), made.tensors, strict=True))

        def actual(outputs: Values, masks: effects.Masks) -> Values:
            pairs = zip(tensor_nodes(outputs.tree), outputs.tensors, strict=True)
            tensors = [given[path] if path in given else t.clone() for path, t in pairs]
            return effects.masked(Values(outputs.tree, tensors), outputs, masks)

        try:
            self._rounds.check(draw, seed, self._yielded, actual)
        except WrongOutput:
            return False
        return True

    @contextlib.contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        """The reference has passed every other call, so the batch is at fault."""
        try:
            yield
        except (JobFailed, DriverError, torch.OutOfMemoryError) as error:
            self._checker.reference.recover()
            raise NoBatch(str(error)[:300]) from error
