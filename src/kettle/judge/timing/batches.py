"""A call's time by the judge's clock: a batch on secret inputs, less a batch of empty calls."""

import contextlib
import statistics as stats
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from kettle.judge.correctness import effects
from kettle.judge.correctness.checker import WrongOutput
from kettle.judge.correctness.compare import Expected, min_tolerances
from kettle.judge.draws import Draw
from kettle.judge.timing.batch_sizes import BatchSizes, NoBatch
from kettle.judge.timing.load import Untimed, require_own_gpu
from kettle.judge.timing.rounds import Rounds, is_finite
from kettle.judge.timing.series import Series, hold_until_wait
from kettle.judge.timing.stopwatch import Batch, Lap, Manner, Stopwatch
from kettle.judge.workers.handle import Fault
from kettle.judge.workers.ranks import join_trees, split_tree
from kettle.records.job_record import JobFailed
from kettle.wire.driver import DriverError
from kettle.wire.elements import identical
from kettle.wire.tree import CallNode, Tree, Values, tensor_nodes

_WARMED_BELOW_US = 50_000
_TURN_US = 1500  # a batch that is longer may hold another process's turn on the GPU
_LEAST_LAPS, _MOST_EMPTY_LAPS, _EMPTY_AGREEMENT = 2, 10, 1.1
_LAPS_FOR_FEW_CALLS, _REFERENCE_LAPS = 6, 3

Outputs = Sequence[Sequence[torch.Tensor]]  # of each call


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


class _ShapesVary(Exception):
    pass


class Batches:
    def __init__(self, rounds: Rounds, device: torch.device) -> None:
        self._rounds, self._checker, self._device = rounds, rounds.checker, device
        self._reference, self._solution = rounds.reference, rounds.solution
        self._theirs, self._ours = Stopwatch(self._reference.side), Stopwatch(self._solution.side)
        self._ranks = self._checker.settings.world_size
        self._yielded = self._reference.calls[-1].outputs
        self._shapes_vary = any(call.outputs != self._yielded for call in self._reference.calls)
        self.sizes = BatchSizes(rounds, device)
        self.reference_delayed = False
        # A solution must wait to learn a shape, and may join its streams by waiting.
        self._may_skip_waits = not (self._shapes_vary or self._solution.last.forked)
        self._derives = rounds.all_variable
        self._empty_laps_us: dict[object, list[float]] = defaultdict(list)

    def of_solution(self, *, queued: bool) -> Estimate | None:
        """None unless every output is right."""
        if queued and self._may_skip_waits and not self._solution.held:
            if estimate := self._estimate(queued=True, skips_waits=True):
                return estimate
            self._may_skip_waits = False
        estimate = self._estimate(queued=queued)
        self.sizes.learn(
            estimate.lap if estimate else None, estimate.calls if estimate else 0, queued=queued
        )
        return estimate

    def of_reference(self, *, queued: bool) -> float:
        batch, _ = self._draw(self._reference, queued=queued)
        manner = self._manner(self._reference, batch, queued=queued)
        least_us = min(self._reference_lap(batch, manner).time_us for _ in range(_REFERENCE_LAPS))
        return (least_us - min(self._time_empty(batch, manner))) / len(batch.draws)

    def _estimate(self, *, queued: bool, skips_waits: bool = False) -> Estimate | None:
        batch, yields = self._draw(self._solution, queued=queued, skips_waits=skips_waits)
        manner = self._manner(self._solution, batch, queued=queued, skips_waits=skips_waits)
        wanted = self._answers_to(batch)
        if any(draw.variation for draw in batch.draws) and self._derives and wanted == []:
            self._derives = False  # the problem needs some structure that deriving breaks
            return self._estimate(queued=queued, skips_waits=skips_waits)
        empty_laps_us = self._time_empty(batch, manner)
        if queued and empty_laps_us[0] > _TURN_US:
            require_own_gpu(self._reference)
        effects.align_state(self._checker.reference, self._solution.side)
        lap = self._solution_lap(batch, manner)
        try:
            made = lap.outputs if lap else []
            right = self._agree(batch, wanted, made) or self._check(batch, manner, yields, made)
        except _ShapesVary:
            if self._shapes_vary:
                raise NoBatch("the outputs' shapes vary for the same inputs") from None
            self._shapes_vary = True
            return self._estimate(queued=queued)
        if lap is None or not right or (skips_waits and not lap.all_queued):
            return None
        if self._device.type == "cpu":  # it may have been slower only while the empty ones ran
            self._time_empty(batch, manner)
        return Estimate(replace(lap, outputs=[]), len(batch.draws), empty_laps_us)

    def _solution_lap(self, batch: Batch, manner: Manner) -> Lap | None:
        try:
            return self._ours.time(batch, manner)
        except JobFailed as failed:  # it has passed every other call, so the batch may be at fault
            fault = failed.__cause__
            if manner.skips_waits and isinstance(fault, Fault) and fault.worker_usable:
                return None
            raise Untimed(f"it failed in a batch. {str(failed)[:500].rstrip('.')}") from failed

    def _draw(
        self, series: Series, *, queued: bool, skips_waits: bool = False
    ) -> tuple[Batch, list[Tree]]:
        """With all that the reference yields for each call."""
        repeatable, base = self._checker.survey.repeatable, self._rounds.base
        calls = self.sizes.calls(series, queued=queued)
        if queued and not (series.held or skips_waits):
            calls = 1  # after a wait, the host's time before the next call would count
        draws = [self._rounds.next_draw("in a batch")]
        derives = self._derives and self._compares_at_once
        for _ in range(1, calls):  # a draw of the problem's own takes a request
            drawn = self._rounds.derived_from(draws[0]) if derives else None
            draws.append(drawn or self._rounds.next_draw("in a batch"))
        seeds = tuple(self._checker.next_random_seed() for _ in draws)
        yields = [self._yielded] * calls
        self._shapes_vary |= any(draw.inputs.tree != base.inputs.tree for draw in draws)
        if self._shapes_vary:
            if not repeatable:  # only one call can be undone
                draws, seeds = draws[:1], seeds[:1]
            yields = list(map(self._call_reference, draws, seeds))
            if not repeatable:
                self._checker.reference.rewind()
        outputs = list(map(self._handed_over, yields))
        return Batch(draws, outputs, seeds, base, self._ranks, self._device), yields

    def _handed_over(self, yielded: Tree) -> Tree:
        def required(call: Tree) -> Tree:
            assert isinstance(call, CallNode)
            written = {p: t for p, t in call.arguments.items() if p not in call.optional_arguments}
            return CallNode(returned=call.returned, arguments=written, state={})

        return join_trees(list(map(required, split_tree(yielded, self._ranks))))

    def _manner(
        self, series: Series, batch: Batch, *, queued: bool, skips_waits: bool = False
    ) -> Manner:
        calls, repeatable = len(batch.draws), self._checker.survey.repeatable
        warm_calls = calls if repeatable and self._device.type == "cuda" and not queued else 1
        if self.sizes.rough_us(series) > _WARMED_BELOW_US or (self._shapes_vary and not repeatable):
            warm_calls = 0
        trips_s = calls * stats.median(series.round_trips_us) / 1e6
        queueing_s = min(trips_s, 1) + 0.1
        if queued and not series.held:
            queueing_s = calls * series.hold_s + hold_until_wait(1000)
        return Manner(queued, warm_calls, queueing_s, 10 * trips_s + 2, skips_waits)

    def _time_empty(self, batch: Batch, manner: Manner) -> list[float]:
        """In the reference's worker, which can be trusted. It goes on until the least two agree."""
        laps_us = self._empty_laps_us[len(batch.draws), manner.queued, batch.room.model_dump_json()]
        manner = replace(
            manner, empty=True, skips_waits=False, warm_calls=min(manner.warm_calls, 1)
        )
        least = max(_LEAST_LAPS, _LAPS_FOR_FEW_CALLS // len(batch.draws))
        if self.sizes.is_large:
            least = _LEAST_LAPS
        elif self._device.type == "cpu":
            least = _LAPS_FOR_FEW_CALLS
        while True:
            laps_us.append(self._reference_lap(batch, manner).time_us)
            laps_us.sort()
            agree = len(laps_us) >= least and laps_us[1] <= _EMPTY_AGREEMENT * laps_us[0]
            if agree or len(laps_us) >= _MOST_EMPTY_LAPS:
                return laps_us

    def _reference_lap(self, batch: Batch, manner: Manner) -> Lap:
        with self._giving_up_on_failure():
            lap = self._theirs.time(batch, manner)
        if lap is None:
            raise NoBatch("the reference's own batch did not end")
        self.reference_delayed |= lap.delay_us > 0
        if self._device.type == "cuda":  # its host may have waited before the clock started
            return lap
        return replace(lap, time_us=max(lap.time_us - lap.delay_us, 0))

    def _check(
        self,
        batch: Batch,
        manner: Manner,
        yields: Sequence[Tree],
        made: Outputs,
    ) -> bool:
        # The reference makes every call in any case, which keeps modules with state in step.
        if manner.warm_calls and not self._checker.survey.repeatable:
            self._call_reference(batch.earlier, batch.random_seeds[0])
        right, varied = bool(made), False
        for index, (draw, seed) in enumerate(zip(batch.draws, batch.random_seeds, strict=True)):
            varied |= self._call_reference(draw, seed) != yields[index]
            if right and not varied:
                given = dict(zip(tensor_nodes(batch.outputs[index]), made[index], strict=True))
                right = self._is_right(draw, seed, yields[index], given)
        if varied:
            raise _ShapesVary
        return right

    @property
    def _compares_at_once(self) -> bool:
        """Whether the reference's own batch can give the answers, in one request."""
        survey = self._checker.survey
        return (
            survey.repeatable
            and len(survey.origins) == len(tensor_nodes(self._yielded))
            and not (self._shapes_vary or survey.has_check)
            and not self._checker.reference.may_leave_unwritten
            and not any(call.reused_outputs for call in self._reference.calls)
        )

    def _answers_to(self, batch: Batch) -> Outputs | None:
        """Empty if the reference fails on these inputs."""
        if len(batch.draws) == 1 or not self._compares_at_once:
            return None
        manner = replace(self._manner(self._reference, batch, queued=False), warm_calls=0)
        try:
            answers = self._reference_lap(batch, manner).outputs
        except NoBatch:
            return []
        return answers if is_finite(answers[-1] if answers else ()) else []

    def _agree(self, batch: Batch, wanted: Outputs | None, made: Outputs) -> bool:
        if not (wanted and made):
            return False
        survey, paths = self._checker.survey, list(tensor_nodes(self._yielded))
        for index, path in enumerate(tensor_nodes(batch.outputs[0])):
            theirs, ours = (torch.stack([call[index] for call in side]) for side in (wanted, made))
            if identical(theirs, ours):
                continue
            types = survey.origins[paths.index(path)].float_types
            expected = Expected(
                theirs, None, min_tolerances(types, self._checker.settings.precision)
            )
            if not expected.accepts(expected.measure(ours)):
                return False
        return True

    def _call_reference(self, draw: Draw, seed: int | None) -> Tree:
        with self._giving_up_on_failure():
            return self._reference.side.call(draw, "plain", random_seed=seed).outputs

    def _is_right(
        self, draw: Draw, seed: int | None, yielded: Tree, given: dict[str, torch.Tensor]
    ) -> bool:
        def actual(outputs: Values, masks: effects.Masks) -> Values:
            pairs = zip(tensor_nodes(outputs.tree), outputs.tensors, strict=True)
            tensors = [given[path] if path in given else t.clone() for path, t in pairs]
            return effects.masked(Values(outputs.tree, tensors), outputs, masks)

        try:
            self._rounds.check(draw, seed, yielded, actual)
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
            self._theirs = Stopwatch(self._reference.side)
            if isinstance(error, JobFailed) and error.failure.reason != "out_of_memory":
                raise NoBatch(str(error)[:300]) from error
            raise self.sizes.lack_of_memory() from error
