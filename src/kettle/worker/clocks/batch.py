"""The worker's part in a batch that the judge times."""

import ctypes
import os
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.utils.dlpack import from_dlpack

from kettle.wire import protocol
from kettle.wire.batch import FINISHED, QUEUED, RELEASED, Gate, halves, room_for, slots_in
from kettle.wire.tree import Values, flatten_call, tensor_nodes, unflatten
from kettle.worker.clocks import run_queue
from kettle.worker.clocks.timers import Clock, EventClock
from kettle.worker.layouts import lay_out, write
from kettle.worker.link import Link
from kettle.worker.programs.program import Program, seed_generators

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_HEAP_BLOCK = 2**25  # as glibc has it after a process has run for a while
_SPARE_BLOCKS = 4
_PIECE_BYTES = 2**18  # memmove writes a much larger block past the cache


class BatchRunner:
    def __init__(self, link: Link, device: torch.device, clock: Clock) -> None:
        self._link, self._device, self._clock = link, device, clock
        self._gate: Gate | None = None

    def open_gate(self) -> None:
        _, (descriptor,) = self._link.ask(protocol.GateWanted())
        try:
            self._gate = Gate(descriptor)
        finally:
            os.close(descriptor)

    def run(self, program: Program, request: protocol.RunBatch) -> None:
        self._clock.rest()
        steps = self._steps(program, request)
        self._clock.synchronize()
        if not request.queued:
            with run_queue.own_waits_us() as waited_us:
                self._link.ask(protocol.BatchReady())
                woke_s, before_us = time.monotonic(), waited_us()
                for step in steps:
                    step()
                self._clock.synchronize()
                done = protocol.BatchDone(
                    waited_us=waited_us() - before_us, woke_s=woke_s, done_s=time.monotonic()
                )
                self._link.ask(done)
            return
        assert self._gate is not None
        self._link.send(protocol.BatchReady())
        try:
            self._gate.queue_wait(RELEASED)
            for step in steps:
                step()
            self._gate.queue_write(FINISHED)
        except BaseException:
            self._gate.flags[FINISHED] = 1
            raise
        finally:
            self._gate.flags[QUEUED] = 1

    def _steps(self, program: Program, request: protocol.RunBatch) -> list[Callable[[], None]]:
        """Each takes one call's inputs from the arena, and puts its outputs there."""
        inputs, outputs, calls = request.inputs, request.outputs, len(request.random_seeds)
        (room,) = self._link.arena.view(room_for(inputs, outputs, calls)).tensors
        given, wanted = halves(room, inputs, calls)
        sources, targets = slots_in(given, inputs, calls), slots_in(wanted, outputs, calls)
        # On the CPU, a copy leaves the inputs in the cache, where a timed call finds them too.
        dense = all(node.layout is None and node.numel for node in tensor_nodes(inputs).values())
        private = None
        if self._device.type == "cpu" or not dense:
            allocate = partial(torch.empty, dtype=torch.uint8, device=self._device)
            private = Values(inputs, lay_out(inputs, allocate))
        stand_in = self._stand_in(request, targets[0]) if request.empty else None

        def step(source: Values, target: Values, seed: int | None) -> Callable[[], None]:
            bound = program.bind(private or Values(inputs, list(map(_detached, source.tensors))))
            call = stand_in or bound
            copies = list(zip(private.tensors, source.tensors, strict=True)) if private else []
            written = {position: bound.args[position] for position in outputs.arguments}

            def run() -> None:
                for pair in copies:
                    _copy(*pair)
                seed_generators(seed, self._device)
                returned = call()
                if isinstance(returned, torch.Tensor) and not written:
                    made: Sequence[torch.Tensor] = (returned,)  # describing it takes 20 μs
                else:
                    made = flatten_call(returned, written, {}).tensors
                for slot, tensor in zip(target.tensors, made, strict=False):
                    if slot.shape == tensor.shape:  # if not, the judge finds out why
                        _copy(slot, tensor)

            return run

        steps = list(map(step, sources, targets, request.random_seeds))
        earlier = [t.clone() for t in self._link.arena.view(inputs).tensors if request.warm]
        if self._device.type == "cpu":
            _avoid_page_faults(room, room.nbytes // calls)
        if request.warm:  # on inputs that it has seen, since the slots hold none yet
            step(Values(inputs, earlier), targets[0], request.random_seeds[0])()
        return steps

    def _stand_in(self, request: protocol.RunBatch, like: Values) -> Callable[[], object]:
        """Computes nothing, so that a batch of these takes all the time that is not a call's."""
        returned = unflatten(Values(like.tree, [torch.zeros_like(t) for t in like.tensors]))

        def call() -> object:
            if request.queued and isinstance(self._clock, EventClock):
                self._clock.launch_nothing()
            if request.waits:
                self._clock.synchronize()
            return returned

        return call


def _avoid_page_faults(room: torch.Tensor, call_bytes: int) -> None:
    """A first touch of a page takes longer than most calls spend on it.

    Timed calls find the heap as the last call left it, but setting up a batch makes malloc give
    memory back. So from here on it keeps its memory; nothing but batches is timed after this.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
    sizes = [min(call_bytes, _LARGEST_HEAP_BLOCK // 2)] * _SPARE_BLOCKS
    for memory in [room, *(torch.empty(size, dtype=torch.uint8) for size in sizes)]:
        ctypes.memset(memory.data_ptr(), 0, memory.nbytes)


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """On the CPU, in one thread where it can be: a team of threads waits for its slowest."""
    plain = target.is_cpu and source.is_cpu and target.is_contiguous() and source.is_contiguous()
    if plain and target.dtype == source.dtype and not (source.is_conj() or source.is_neg()):
        for start in range(0, target.nbytes, _PIECE_BYTES):
            nbytes = min(_PIECE_BYTES, target.nbytes - start)
            ctypes.memmove(target.data_ptr() + start, source.data_ptr() + start, nbytes)
    else:
        write(target, source)


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory at the start of a storage of its own, as `as_strided` may assume."""
    memory = from_dlpack(tensor.reshape(-1).view(torch.uint8))
    return memory.view(tensor.dtype).view(tensor.shape)
