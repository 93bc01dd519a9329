"""What the judge asks of either side, the reference or the solution."""

import contextlib
import shutil
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Literal

from kettle.common.cache import NotAFileError, make_key
from kettle.judge.context import JobContext
from kettle.judge.draws import Draw
from kettle.judge.recipe import Recipe
from kettle.judge.workers.handle import Fault, ReplyT, WorkerHandle
from kettle.records.baselines import OtherBaseline
from kettle.records.job_record import JobFailed
from kettle.wire import protocol, replies
from kettle.wire.protocol import ARCHIVE
from kettle.wire.tree import Tree, Values

_LOADING = (protocol.Load, protocol.Construct, protocol.Place, protocol.UseEvalMode)
# A constructor that was this quick runs again within a turn, which is not worth giving up for it.
_QUICK_S = 0.05
_CONSTRUCTING = "in its constructor"
# An evaluation compiles for more shapes than a single call does.
_FULLEST_FIRST = ("evaluate", "profile", "compile", "compile_reference")


class Side(ABC):
    _step_s: float | None = None  # a time limit for each request, in place of one for all

    def __init__(self, context: JobContext, worker: WorkerHandle | None = None) -> None:
        self._context = context
        self.worker = worker or context.workers.take()
        self.worker.serve = self._serve
        self.last_call_s = 0.0  # by the judge's own clock, from request to reply
        self._off_device = contextlib.ExitStack()  # entered while its worker compiles
        self._on_device: contextlib.ExitStack | None = None  # while its constructor runs
        self._prepared: Recipe | None = None
        self._constructs_quickly = False

    @abstractmethod
    def blame(self, fault: Fault, doing: str, *, loading: bool) -> JobFailed: ...

    def ask(self, request: protocol.Request, expected: type[ReplyT], doing: str) -> ReplyT:
        self.worker.seconds_left = self._step_s or self.worker.seconds_left
        try:
            return self.worker.ask(request, expected)
        except Fault as fault:
            raise self.blame(fault, doing, loading=isinstance(request, _LOADING)) from fault
        finally:
            self._off_device.close()  # a compilation that failed reports no end

    def make_room(self, tree: Tree) -> None:
        try:
            self.worker.make_room(tree)
        except Fault as fault:
            raise self.blame(fault, "between calls", loading=False) from fault

    def prepare(self, recipe: Recipe) -> None:
        """Run the constructor ahead of `construct`. It gets the device only if it uses it."""
        aside = self._context.workers.stepping_aside()
        with (
            contextlib.nullcontext() if self._constructs_quickly else aside,
            contextlib.ExitStack() as self._on_device,
        ):
            try:
                self._open_shared_memory()
                arguments = self.give(Draw("its arguments", recipe.arguments))
                start, seed, varied = time.monotonic(), recipe.seed, recipe.varied
                request = protocol.Construct(arguments=arguments, seed=seed, varied=varied)
                self.ask(request, replies.Done, _CONSTRUCTING)
            finally:
                self._on_device = None
            self._prepared, self._constructs_quickly = recipe, time.monotonic() - start < _QUICK_S

    def construct(self, recipe: Recipe) -> None:
        if not (self._prepared and self._prepared.constructs_like(recipe)):
            self.prepare(recipe)
        self._prepared = None
        self.ask(protocol.Place(), replies.Done, _CONSTRUCTING)
        if recipe.eval_mode:
            self.ask(protocol.UseEvalMode(), replies.Done, _CONSTRUCTING)

    def load_state(self, state: Values, *, again: bool = False) -> replies.StateLoaded:
        request = protocol.LoadState(state=self.give(Draw("its weights", state)), again=again)
        return self.ask(request, replies.StateLoaded, "while loading weights")

    def adopt_state(self, state: Values) -> None:
        request = protocol.AdoptState(state=self.give(Draw("its buffers", state)))
        self.ask(request, replies.Done, "while its buffers were set")

    def call(
        self, draw: Draw, how: Literal["plain", "watched", "timed"], **options: Any
    ) -> replies.Called:
        """The options are the other fields of `protocol.Call`."""
        request = protocol.Call(inputs=self.give(draw), how=how, **options)
        start = time.perf_counter()
        called = self.ask(request, replies.Called, f"on {draw.label}")
        self.last_call_s = time.perf_counter() - start
        if {"timed": called.measurement, "watched": called.trace, "plain": called}[how] is None:
            fault = Fault(bad_message="its answer lacks what was asked for")
            raise self.blame(fault, f"on {draw.label}", loading=False)
        return called

    def time_loop(self, draw: Draw, calls: int, *, classic: bool = False) -> tuple[float, ...]:
        request = protocol.TimeLoop(
            inputs=self.give(draw), calls=calls, variable=tuple(draw.variable), classic=classic
        )
        return self.ask(request, replies.Looped, "when called in a loop").calls_us

    def repeat(self, draw: Draw, seconds: float) -> float:
        request = protocol.Repeat(inputs=self.give(draw), seconds=seconds)
        return self.ask(request, replies.Looped, "when called in a loop").calls_us[0]

    def give(self, draw: Draw) -> Tree:
        """Write a draw to the arena, for the next request."""
        self.make_room(draw.inputs.tree)
        draw.write_to(self.worker.slots(draw.inputs.tree))
        return draw.inputs.tree

    def _open_shared_memory(self) -> None:
        """The driver takes its time over this, so it is done before the first turn."""
        try:
            self.worker.open_shared_memory(gate=self._context.settings.timing)
        except Fault as fault:
            raise self.blame(fault, "between calls", loading=False) from fault

    def _serve(self, request: replies.WorkerReply) -> bool:
        match request:
            case replies.JitStarted():
                self._off_device.enter_context(self._context.workers.leaving_device())
            case replies.JitFinished():
                self._off_device.close()
            case replies.DeviceWanted() if self._on_device is not None:
                self._on_device.enter_context(self._context.workers.using_device())
            case replies.RoomWanted():
                pass  # none is granted: outputs that do not fit are not the reference's
            case _:
                return False
        self.worker.answer(protocol.Proceed())
        return True


class JitCache:
    """Keeps what Triton and Inductor compiled, for one problem, source and toolchain only.

    The archive is written by confined code, so the judge never looks inside it.
    """

    def __init__(self, context: JobContext, source: str | OtherBaseline) -> None:
        settings, machine = context.settings, context.host.machine
        owner = (context.job.problem, source, machine.device.name, machine.versions)
        self._cache = context.host.cache
        self.key = make_key("jit", *owner, settings.precision, settings.sizes, settings.backward)
        self._task = context.job.task
        # Under a chosen seed the inputs repeat, and a solution could keep its answers here.
        self._enabled = isinstance(source, OtherBaseline) or settings.seed is None

    def find(self) -> Path | None:
        entries = (self._cache.find(make_key(self.key, task)) for task in _FULLEST_FIRST)
        return next(filter(None, entries), None) if self._enabled else None

    def restore(self, side: Side) -> None:
        """Before the side loads its source."""
        if entry := self.find():
            with contextlib.suppress(FileNotFoundError):  # cleared meanwhile
                shutil.copyfile(entry / ARCHIVE, side.worker.scratch / ARCHIVE)

    def save(self, side: Side) -> None:
        key = make_key(self.key, self._task)
        if self._enabled and not self._cache.find(key):
            side.ask(protocol.PackJitFiles(), replies.Done, "while its builds were saved")
            with contextlib.suppress(NotAFileError):
                self._cache.publish(key, [side.worker.scratch / ARCHIVE])
