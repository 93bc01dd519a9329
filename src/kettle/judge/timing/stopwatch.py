"""Timing a batch of calls by the judge's own clock.

The inputs reach the worker's memory as the clock starts, and the outputs are taken from it as the
clock stops. So code in the worker can make this time longer, and cannot make it shorter.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain

import torch

from kettle.judge.draws import Draw
from kettle.judge.workers.handle import ReplyT
from kettle.judge.workers.ranks import join_trees, split_tree
from kettle.judge.workers.side import Side
from kettle.records.job_record import JobFailed
from kettle.wire import protocol, replies
from kettle.wire.batch import (
    FINISHED,
    QUEUED,
    RELEASED,
    list_of,
    room_for,
    slots_in,
)
from kettle.wire.driver import api, checked
from kettle.wire.tree import Tree, packed_bytes

_POLL_S = 5e-5
_UNBLOCKING_S = 5
_WAKING_US = 250  # a process takes up to this long to wake on a quiet machine
_HARMLESS_DELAY_SHARE = 0.05

Copy = tuple[torch.Tensor, torch.Tensor]  # to, from


@dataclass(frozen=True)
class Batch:
    draws: Sequence[Draw]
    outputs: Sequence[Tree]  # that each call hands over
    random_seeds: tuple[int | None, ...]
    earlier: Draw  # for the calls that warm up
    ranks: int
    device: torch.device

    @cached_property
    def inputs_by_rank(self) -> list[Tree]:
        return self._by_rank(draw.inputs.tree for draw in self.draws)

    @cached_property
    def outputs_by_rank(self) -> list[Tree]:
        return self._by_rank(self.outputs)

    @cached_property
    def room(self) -> Tree:
        return join_trees(list(map(room_for, self.inputs_by_rank, self.outputs_by_rank)))

    @cached_property
    def secrets(self) -> list[torch.Tensor]:
        """The bytes of each rank's inputs, where no worker can read them."""
        sizes = (max(packed_bytes(tree), 1) for tree in self.inputs_by_rank)
        memories = [torch.empty(size, dtype=torch.uint8, device=self.device) for size in sizes]
        by_rank = map(slots_in, memories, self.inputs_by_rank)
        for draw, *slots in zip(self.draws, *by_rank, strict=True):
            draw.write_to([tensor for slot in slots for tensor in slot.tensors])
        return memories

    def outputs_in(
        self, memories: Sequence[torch.Tensor], orders: Iterable[tuple[int, ...]]
    ) -> list[list[torch.Tensor]]:
        """For each call."""
        each_order = iter(orders)
        by_rank = [
            [[_reordered(t, next(each_order, ())) for t in slot.tensors] for slot in slots]
            for slots in map(slots_in, memories, self.outputs_by_rank)
        ]
        return [list(chain(*parts)) for parts in zip(*by_rank, strict=True)]

    def _by_rank(self, trees: Iterable[Tree]) -> list[Tree]:
        parts = (split_tree(tree, self.ranks) for tree in trees)
        return [list_of(calls) for calls in zip(*parts, strict=True)]


@dataclass(frozen=True)
class Manner:
    """How a worker is to make a batch's calls. `RunBatch` has fields of the same names."""

    queued: bool
    warm_calls: int
    queueing_s: float  # how long it gets to queue them
    running_s: float  # and the GPU to run them
    skips_waits: bool = False
    empty: bool = False


@dataclass(frozen=True)
class Lap:
    time_us: float
    outputs: list[list[torch.Tensor]]  # of each call; none if one had another shape
    all_queued: bool  # before the clock started
    delay_us: float  # how much of the time was load, by the worker's account


class Stopwatch:
    """For one side. The time that it takes is not charged to that side's limit."""

    def __init__(self, side: Side) -> None:
        self._side = side
        self._gate = side.worker.gate

    def time(self, batch: Batch, manner: Manner) -> Lap | None:
        """None if the worker did not do its part, or not in time."""
        worker, secrets = self._side.worker, batch.secrets
        self._side.make_room(batch.room)
        request = protocol.RunBatch(
            inputs=join_trees(batch.inputs_by_rank),
            outputs=join_trees(batch.outputs_by_rank),
            random_seeds=batch.random_seeds,
            queued=manner.queued,
            earlier=self._side.give(batch.earlier),
            warm_calls=manner.warm_calls,
            empty=manner.empty,
            skips_waits=manner.skips_waits,
        )
        room = worker.slots(batch.room)
        given, made = room[::2], room[1::2]
        taken = [torch.zeros_like(memory) for memory in made]
        steps: list[type[replies.WorkerReply]] = [replies.BatchReady]
        steps += [] if self._gate else [replies.BatchDone]
        time_us: float | None = None
        started, stopped, all_queued = 0.0, 0.0, False

        def serve(message: replies.WorkerReply) -> bool:
            nonlocal time_us, started, stopped, all_queued
            now = time.monotonic()
            if not steps or not isinstance(message, steps[0]):
                return False
            steps.pop(0)
            if self._gate:
                all_queued = _wait_until(lambda: self._flag(QUEUED), manner.queueing_s)
                time_us = self._release((given[0], secrets[0]), (taken[0], made[0]), manner)
                return True
            if isinstance(message, replies.BatchDone):
                _copy(taken, made)
                stopped, time_us = now, (now - started) * 1e6
            else:
                _copy(given, secrets)
                started = time.monotonic()
            worker.answer(protocol.Proceed())
            return True

        if self._gate:
            self._gate.flags[QUEUED] = self._gate.flags[RELEASED] = self._gate.flags[FINISHED] = 0
        ended = self._ask(request, replies.BatchEnded, serve)
        if time_us is None:
            return None
        waits_us = [ended.waited_us]
        if not self._gate:
            waits_us += (ended.woke_s - started) * 1e6, (stopped - ended.done_s) * 1e6
        delay_us = sum(max(us - _WAKING_US, 0) for us in waits_us)
        outputs = batch.outputs_in(taken, ended.orders) if ended.fitted and not manner.empty else []
        # A longer one shows only that its clock is not the judge's.
        matters = _HARMLESS_DELAY_SHARE * time_us < delay_us < time_us
        return Lap(time_us, outputs, all_queued, delay_us if matters else 0)

    def _ask(
        self,
        request: protocol.Request,
        expected: type[ReplyT],
        serve: Callable[[replies.WorkerReply], bool],
    ) -> ReplyT:
        worker = self._side.worker
        usual, seconds_left = worker.serve, worker.seconds_left
        worker.serve = lambda message: serve(message) or usual(message)
        try:
            return self._side.ask(request, expected, "when called in a loop")
        finally:
            worker.serve, worker.seconds_left = usual, seconds_left

    def _flag(self, flag: int) -> bool:
        return self._gate is not None and self._gate.flags[flag] == 1

    def _release(self, inputs: Copy, outputs: Copy, manner: Manner) -> float | None:
        """All in stream order, so that a busy host adds next to nothing."""
        gate, cuda, (start, end) = self._gate, api(), _events()
        assert gate is not None

        def has_ended() -> bool:
            return bool(cuda.cuEventQuery(end)[0] != cuda.CUresult.CUDA_ERROR_NOT_READY)

        def unblock() -> bool:
            gate.flags[FINISHED] = 1
            return has_ended()

        try:
            checked(cuda.cuEventRecord(start, 0))
            torch.Tensor.copy_(*inputs)
            gate.queue_write(RELEASED)
            gate.queue_wait(FINISHED)
            torch.Tensor.copy_(*outputs)
            checked(cuda.cuEventRecord(end, 0))
            if _wait_until(has_ended, manner.running_s):
                return float(checked(cuda.cuEventElapsedTime(start, end))) * 1000
        finally:
            gate.flags[RELEASED] = 1
            if not _wait_until(unblock, _UNBLOCKING_S):
                self._side.worker.close()  # only then can nothing clear the flag again
                gate.flags[FINISHED] = 1
                message = "The GPU did not finish a batch of calls."
                raise JobFailed("harness_error", "machine_fault", message)
        return None


@cache
def _events() -> tuple[object, object]:
    return checked(api().cuEventCreate(0)), checked(api().cuEventCreate(0))


def _copy(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _reordered(slot: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    if not order or sorted(order) != list(range(slot.dim())):
        return slot
    stored = slot.view([slot.shape[axis] for axis in order])
    return stored.permute([order.index(axis) for axis in range(slot.dim())]).contiguous()


def _wait_until(condition: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return met
