"""What the judge asks of either side, the reference or the solution."""

import contextlib
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from kettle.judge.context import Context
from kettle.judge.draws import Draw
from kettle.judge.failure import JobFailed
from kettle.judge.workers.handle import Fault, ReplyT, WorkerHandle
from kettle.wire import protocol
from kettle.wire.tree import Tree, Values


@dataclass(frozen=True)
class Model:
    """All that it takes to construct either side's module the same way."""

    arguments: Values
    seed: int
    randomize_init: bool = False
    eval_mode: bool = False


@dataclass(frozen=True)
class CallStyle:
    how: Literal["plain", "watched", "timed"]
    random_seed: int | None = None
    in_place: bool = False
    hold_s: float = 0
    warm: bool = False
    list_kernels: bool = False
    count_memory: bool = False


class Side(ABC):
    def __init__(self, context: Context, worker: WorkerHandle | None = None) -> None:
        self._context = context
        self.worker = worker or context.new_worker(context.setup)
        self.last_call_s = 0.0  # by the judge's own clock, from request to reply
        self._off_device = contextlib.ExitStack()  # entered while its worker compiles

    @abstractmethod
    def blame(self, fault: Fault, doing: str, *, loading: bool) -> JobFailed: ...

    def ask(
        self,
        request: protocol.Request,
        expected: type[ReplyT],
        doing: str,
        *,
        loading: bool = False,
    ) -> ReplyT:
        try:
            return self.worker.ask(request, expected)
        except Fault as fault:
            raise self.blame(fault, doing, loading=loading) from fault
        finally:
            self._off_device.close()  # a compilation that failed reports no end

    def make_room(self, tree: Tree) -> None:
        try:
            self.worker.make_room(tree)
        except Fault as fault:
            raise self.blame(fault, "between calls", loading=False) from fault

    def construct(self, model: Model) -> None:
        doing = "in its constructor"
        request = protocol.Construct(
            arguments=self._put(model.arguments),
            seed=model.seed,
            randomize_init=model.randomize_init,
        )
        self.ask(request, protocol.Done, doing, loading=True)
        if model.eval_mode:
            self.ask(protocol.UseEvalMode(), protocol.Done, doing, loading=True)

    def load_state(self, state: Values, *, again: bool = False) -> protocol.StateLoaded:
        request = protocol.LoadState(state=self._put(state), again=again)
        return self.ask(request, protocol.StateLoaded, "while loading weights")

    def call(self, draw: Draw, style: CallStyle) -> protocol.Called:
        request = protocol.Call(inputs=self.give(draw), **vars(style))
        start = time.perf_counter()
        called = self.ask(request, protocol.Called, f"on {draw.label}")
        self.last_call_s = time.perf_counter() - start
        if (style.how == "timed" and called.measurement is None) or (
            style.how == "watched" and called.trace is None
        ):
            fault = Fault(bad_message="its answer lacks what was asked for")
            raise self.blame(fault, f"on {draw.label}", loading=False)
        return called

    def time_loop(self, draw: Draw, calls: int, *, classic: bool = False) -> float:
        request = protocol.TimeLoop(
            inputs=self.give(draw), calls=calls, variable=tuple(draw.variable), classic=classic
        )
        return self.ask(request, protocol.Looped, "when called in a loop").call_us

    def repeat(self, draw: Draw, seconds: float) -> float:
        request = protocol.Repeat(inputs=self.give(draw), seconds=seconds)
        return self.ask(request, protocol.Looped, "when called in a loop").call_us

    def give(self, draw: Draw) -> Tree:
        """Write a draw to the arena, for the next request."""
        self.make_room(draw.inputs.tree)
        draw.write_to(self.worker.slots(draw.inputs.tree))
        return draw.inputs.tree

    def _put(self, values: Values) -> Tree:
        self.make_room(values.tree)
        for slot, tensor in zip(self.worker.slots(values.tree), values.tensors, strict=True):
            slot.copy_(tensor)
        return values.tree
