"""The worker's part in a batch that the judge times."""

import contextlib
import ctypes
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from kettle.wire import protocol, replies
from kettle.wire.batch import FINISHED, QUEUED, RELEASED, Gate, room_for, slots_in
from kettle.wire.tree import CallNode, Values, flatten_call, unflatten
from kettle.worker.clocks import heap, needless_waits, run_queue
from kettle.worker.clocks.timers import Clock, EventClock
from kettle.worker.layouts import all_dense, lay_out, write
from kettle.worker.link import Link
from kettle.worker.programs.program import Program, seed_generators
from kettle.worker.ranks import Meeting

_PIECE_BYTES = 2**18  # memmove writes a much larger block past the cache
_USUAL_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64)


class _Step:
    """One call: it takes its inputs from the arena, and hands its outputs over there."""

    def __init__(
        self,
        bound: partial[object],
        copies: Sequence[tuple[torch.Tensor, torch.Tensor]],
        target: Values,
        seeding: Callable[[], None],
    ) -> None:
        assert isinstance(target.tree, CallNode)
        self.function: Callable[[], object] = bound
        self.target, self._copies, self._seeding = target, copies, seeding
        self._written = {position: bound.args[position] for position in target.tree.arguments}
        self._returned: object = None
        self.fitted = False
        self.orders: list[tuple[int, ...]] = [()] * len(target.tensors)

    def take(self) -> None:
        _copy_all(self._copies)

    def call(self) -> None:
        self._seeding()
        self._returned = self.function()

    def hand_over(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The copies to make."""
        copies = []
        returned, self._returned = self._returned, None
        if isinstance(returned, torch.Tensor) and not self._written:
            made: Sequence[torch.Tensor] = (returned,)  # describing it takes 20 μs
        else:
            made = flatten_call(returned, self._written, {}).tensors
        self.fitted = len(made) == len(self.orders)
        for index, (slot, tensor) in enumerate(zip(self.target.tensors, made, strict=False)):
            if slot.shape != tensor.shape:  # the judge finds out why
                self.fitted = False
            elif tensor.is_contiguous():
                copies.append((slot, tensor))
            else:  # transposing would take longer than an empty call's copy
                order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
                self.orders[index], stored = tuple(order), tensor.permute(order)
                copies.append((slot.view(stored.shape), stored))
        return copies


class BatchRunner:
    def __init__(
        self, link: Link, device: torch.device, clock: Clock, rank: int, meet: Meeting | None
    ) -> None:
        self._link, self._device, self._clock = link, device, clock
        self._rank, self._meet = rank, meet or (lambda: None)
        if device.type == "cpu":
            heap.keep_freed_memory()
        elif clock.name == "cupti":  # under no profiler. Its first launch loads a module
            torch._foreach_copy_([torch.zeros(1, device=device)], [torch.zeros(1, device=device)])

    def run(self, program: Program, request: protocol.RunBatch) -> replies.BatchEnded:
        self._clock.rest()
        steps, gate = self._warm_steps(program, request), self._link.gate
        with run_queue.own_waits_us() as waited_us, contextlib.ExitStack() as running:
            if gate is None:
                self._ask_for_all_ranks(replies.BatchReady())
            else:
                self._clock.synchronize()
                running.callback(gate.flags.__setitem__, QUEUED, 1)
                running.enter_context(self._link.unannounced())
                if request.skips_waits:
                    running.enter_context(needless_waits.skipped())
                self._link.send(replies.BatchReady())
            woke_s, before_us = time.monotonic(), waited_us()
            if gate is None:
                _one_by_one(steps)
            else:
                self._behind_gate(gate, steps, queued=request.queued)
            done_s, delay_us = time.monotonic(), waited_us() - before_us
        if gate is None:
            self._ask_for_all_ranks(replies.BatchDone())
        return replies.BatchEnded(
            fitted=all(step.fitted for step in steps),
            orders=tuple(order for step in steps for order in step.orders),
            waited_us=0 if request.queued else delay_us,
            woke_s=woke_s,
            done_s=done_s,
        )

    def _ask_for_all_ranks(self, message: replies.WorkerReply) -> None:
        self._meet()
        if self._rank == 0:
            self._link.ask(message)
        self._meet()

    def _behind_gate(self, gate: Gate, steps: Sequence[_Step], *, queued: bool) -> None:
        try:
            if queued:
                gate.queue_wait(RELEASED)
                _one_by_one(steps)
            else:
                gate.flags[QUEUED] = 1
                while not gate.flags[RELEASED]:  # the judge sets it in any case
                    pass
                self._as_a_loop(steps)
            gate.queue_write(FINISHED)
        except BaseException:
            gate.flags[FINISHED] = 1
            raise

    def _as_a_loop(self, steps: Sequence[_Step]) -> None:
        """No copy and no switch of context overlaps the calls, so an empty batch's time adds."""
        for step in steps:
            step.take()
        self._launch_nothing()
        self._clock.synchronize()
        for step in steps:
            step.call()
        self._launch_nothing()
        self._clock.synchronize()
        copies = [pair for step in steps for pair in step.hand_over()]
        if copies and all(slot.dtype in _USUAL_TYPES for slot, _ in copies):
            slots, tensors = zip(*copies, strict=True)
            torch._foreach_copy_(slots, tensors)  # a launch for each would add noise
        else:
            _copy_all(copies)

    def _warm_steps(self, program: Program, request: protocol.RunBatch) -> list[_Step]:
        """The calls that warm up get inputs that it has seen, since the slots hold none yet."""
        given, wanted = self._link.arena.view(room_for(request.inputs, request.outputs)).tensors
        sources, targets = slots_in(given, request.inputs), slots_in(wanted, request.outputs)
        seeds, on_cpu = request.random_seeds, self._device.type == "cpu"
        looping = not (on_cpu or request.queued)
        call_bytes = (given.nbytes + wanted.nbytes) // len(seeds)
        # On the CPU, a copy leaves the inputs in the cache, where a timed call finds them too.
        copying = on_cpu and call_bytes <= heap.LARGEST_BLOCK
        private: Values | None = None

        def step(source: Values, target: Values, seed: int | None) -> _Step:
            nonlocal private
            seeding = partial(seed_generators, seed, self._device)
            if not copying and all_dense(source.tree) and all(t.numel() for t in source.tensors):
                inputs = source
                if not request.empty:
                    inputs = Values(source.tree, list(map(_detached, source.tensors)))
                return _Step(program.bind(inputs), (), target, seeding)
            if looping or private is None or private.tree != source.tree:
                allocate = partial(torch.empty, dtype=torch.uint8, device=self._device)
                private = Values(source.tree, lay_out(source.tree, allocate))
            copies = list(zip(private.tensors, source.tensors, strict=True))
            return _Step(program.bind(private), copies, target, seeding)

        steps = list(map(step, sources, targets, seeds))
        earlier = self._link.arena.view(request.earlier)
        warming = [
            step(Values(earlier.tree, [t.clone() for t in earlier.tensors]), target, seeds[0])
            for target in targets[: request.warm_calls]
        ]
        if request.empty:
            self._do_nothing_in([*steps, *warming], apart=looping)
        if on_cpu:
            heap.touch(given, 0)
            heap.touch(wanted, call_bytes)
        (self._as_a_loop if looping else _one_by_one)(warming)
        return steps

    def _do_nothing_in(self, steps: Sequence[_Step], *, apart: bool) -> None:
        """So that their batch takes all the time that is not a call's."""
        outputs: Values | None = None

        def launching(returned: object) -> object:
            self._launch_nothing()
            return returned

        for step in steps:
            if apart or outputs is None or outputs.tree != step.target.tree:
                outputs = Values(step.target.tree, list(map(torch.zeros_like, step.target.tensors)))
            step.function = partial(_same if apart else launching, unflatten(outputs))

    def _launch_nothing(self) -> None:
        if isinstance(self._clock, EventClock):
            self._clock.launch_nothing()


def _one_by_one(steps: Sequence[_Step]) -> None:
    for step in steps:
        step.take()
        step.call()
        _copy_all(step.hand_over())


def _copy_all(copies: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for pair in copies:
        _copy(*pair)


def _same(returned: object) -> object:
    return returned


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
    start = int(tensor.storage_offset()) * tensor.itemsize
    storage = tensor.untyped_storage()[start : start + tensor.nbytes]
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())
