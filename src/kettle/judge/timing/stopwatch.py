"""Timing a batch of calls by the judge's own clock.

The inputs reach the worker's memory as the clock starts, and the outputs are taken from it as the
clock stops. So code in the worker can make this time longer, and cannot make it shorter.
"""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch

from kettle.judge.draws import Draw
from kettle.judge.workers.side import Side
from kettle.records.job_record import JobFailed
from kettle.wire import protocol
from kettle.wire.arena import sealed_memory
from kettle.wire.batch import (
    FINISHED,
    GATE_BYTES,
    QUEUED,
    RELEASED,
    Gate,
    halves,
    room_for,
    slots_in,
)
from kettle.wire.driver import api, checked
from kettle.wire.tree import Values, packed_bytes

_POLL_S = 5e-5
_UNBLOCKING_S = 5
_WAKING_US = 250  # a process takes up to this long to wake on a quiet machine


@dataclass(frozen=True)
class Batch:
    request: protocol.RunBatch
    inputs: torch.Tensor  # the bytes of all calls' inputs, where no worker can read them
    earlier: Draw  # for a call that warms up
    queueing_s: float  # how long the worker gets to queue its calls
    running_s: float  # and the GPU to run them


@dataclass(frozen=True)
class Lap:
    time_us: float
    outputs: list[Values]
    all_queued: bool  # before the clock started
    delay_us: float  # how much of the time was load, by the worker's account


def packed(draws: list[Draw], device: torch.device) -> torch.Tensor:
    tree = draws[0].inputs.tree
    memory = torch.empty(len(draws) * packed_bytes(tree), dtype=torch.uint8, device=device)
    for draw, slot in zip(draws, slots_in(memory, tree, len(draws)), strict=True):
        draw.write_to(slot.tensors)
    return memory


class Stopwatch:
    """For one side. The time that it takes is not charged to that side's limit."""

    def __init__(self, side: Side) -> None:
        self._side = side
        self._gate: Gate | None = None

    def _open_gate(self) -> None:
        descriptor = sealed_memory(GATE_BYTES)

        def serve(message: protocol.WorkerReply) -> bool:
            if wanted := isinstance(message, protocol.GateWanted):
                self._side.worker.answer(protocol.Proceed(), [descriptor])
            return wanted

        try:
            self._gate = Gate(descriptor)
            self._ask(protocol.OpenGate(), serve)
        finally:
            os.close(descriptor)

    def time(self, batch: Batch, *, empty: bool = False) -> Lap | None:
        """None if the worker did not do its part, or not in time."""
        request, worker = batch.request.model_copy(update={"empty": empty}), self._side.worker
        calls = len(request.random_seeds)
        room = room_for(request.inputs, request.outputs, calls)
        self._side.make_room(room)
        if request.queued and not self._gate:
            self._open_gate()
        if request.warm:
            self._side.give(batch.earlier)
        given, made = halves(worker.slots(room)[0], request.inputs, calls)
        taken = torch.zeros_like(made, device=batch.inputs.device)
        steps: list[type[protocol.WorkerReply]] = [protocol.BatchReady]
        steps += [] if request.queued else [protocol.BatchDone]
        time_us: float | None = None
        started, delay_us, all_queued = 0.0, 0.0, False

        def serve(message: protocol.WorkerReply) -> bool:
            nonlocal time_us, started, delay_us, all_queued
            now = time.monotonic()
            if not steps or not isinstance(message, steps[0]):
                return False
            steps.pop(0)
            if request.queued:
                all_queued = _wait_until(lambda: self._flag(QUEUED), batch.queueing_s)
                time_us = self._release(batch, given, made, taken)
                return True
            if isinstance(message, protocol.BatchDone):
                _copy(taken, made)
                time_us = (now - started) * 1e6
                waking_us = (message.woke_s - started) * 1e6, (now - message.done_s) * 1e6
                delay_us = sum(max(us - _WAKING_US, 0) for us in (*waking_us, message.waited_us))
                delay_us = delay_us if delay_us < time_us else 0  # its clock is not the judge's
            else:
                _copy(given, batch.inputs)
                started = time.monotonic()
            worker.answer(protocol.Proceed())
            return True

        if self._gate:
            self._gate.flags[QUEUED] = self._gate.flags[RELEASED] = self._gate.flags[FINISHED] = 0
        self._ask(request, serve)
        if time_us is None:
            return None
        outputs = [] if empty else slots_in(taken, request.outputs, calls)
        return Lap(time_us, outputs, all_queued, delay_us)

    def _ask(
        self, request: protocol.Request, serve: Callable[[protocol.WorkerReply], bool]
    ) -> None:
        worker = self._side.worker
        usual, seconds_left = worker.serve, worker.seconds_left
        worker.serve = lambda message: serve(message) or usual(message)
        try:
            self._side.ask(request, protocol.Done, "when called in a loop")
        finally:
            worker.serve, worker.seconds_left = usual, seconds_left

    def _flag(self, flag: int) -> bool:
        return self._gate is not None and self._gate.flags[flag] == 1

    def _release(
        self, batch: Batch, given: torch.Tensor, made: torch.Tensor, taken: torch.Tensor
    ) -> float | None:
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
            given.copy_(batch.inputs)
            gate.queue_write(RELEASED)
            gate.queue_wait(FINISHED)
            taken.copy_(made)
            checked(cuda.cuEventRecord(end, 0))
            if _wait_until(has_ended, batch.running_s):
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


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    target.copy_(source)
    if source.is_cuda or target.is_cuda:
        torch.cuda.synchronize()


def _wait_until(condition: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return met
