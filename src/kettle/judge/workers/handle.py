"""The judge's end of one worker. Everything that comes from it is hostile input."""

import contextlib
import os
import shutil
import socket
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import torch
from pydantic import ValidationError

from kettle.backends.table import JITS
from kettle.common.errors import MachineError
from kettle.judge.workers.ranks import join_replies, split_request, split_tree
from kettle.records.base import explain
from kettle.records.job import Limits
from kettle.sandbox.channel import (
    Channel,
    ChannelClosed,
    ChannelTimeout,
    MessageTooLarge,
    first_with_input,
)
from kettle.sandbox.command import Wrapper
from kettle.sandbox.launch import Ended
from kettle.sandbox.libc import sealed_memory
from kettle.sandbox.sandbox import Sandbox
from kettle.wire import protocol, replies
from kettle.wire.arena import Arena, head_start_bytes, total_bytes
from kettle.wire.batch import GATE_BYTES, Gate
from kettle.wire.driver import DriverError
from kettle.wire.protocol import LARGE_BYTES
from kettle.wire.tree import Tree, Values, packed_bytes

ReplyT = TypeVar("ReplyT", bound=protocol.Message)
# Answers what a worker asks for in the middle of a request; false if it may not ask that.
RequestHandler = Callable[[replies.WorkerReply], bool]

_START_TIMEOUT_S = 300
_EXIT_GRACE_S = 2
_MUCH_BYTES, _HUGE_SHARE = LARGE_BYTES // 2, 1 / 32
_HOST = torch.device("cpu")


@dataclass
class Fault(Exception):
    """A request got no proper answer. Whose fault that is depends on who was asked what."""

    raised: replies.Raised | None = None
    ended: Ended | None = None
    timed_out: bool = False
    bad_message: str | None = None
    ranks: tuple[int, ...] = ()  # of several: those that raised, or never answered
    out_of_step: bool = False  # only some ranks raised, so all were ended

    @property
    def worker_usable(self) -> bool:
        return self.raised is not None and self.raised.device_usable and not self.out_of_step


def decode(message: bytes) -> replies.WorkerReply:
    try:
        return replies.parser().validate_json(message)
    except ValidationError as error:
        raise Fault(bad_message=explain(error)) from None


@dataclass(frozen=True)
class Setup:
    """All that a worker is started with."""

    limits: Limits = field(default_factory=Limits)
    world_size: int | None = None  # None: no process group
    wrapper: Wrapper | None = None
    readable: tuple[Path, ...] = ()  # the files of the models that the problem names
    makes_streams: bool = False

    def suits(self, wanted: "Setup") -> bool:
        """The limits on time are the judge's to keep, so they may differ."""
        times = {"run_s": wanted.limits.run_s, "build_s": wanted.limits.build_s}
        return replace(self, limits=self.limits.model_copy(update=times)) == wanted


@dataclass(eq=False)
class _Rank:
    channel: Channel
    arena_device: torch.device
    arena: Arena = field(default_factory=Arena.empty)


class WorkerHandle:
    """Paused between requests, so that it can take no time from the other side."""

    def __init__(self, sandbox: Sandbox, device: torch.device, setup: Setup) -> None:
        self.setup = setup
        self.scratch = sandbox.make_scratch()
        self.seconds_left = setup.limits.run_s
        self.serve: RequestHandler = lambda _: False
        self.is_sound = True  # it has answered every request, and none with a failure
        self.data_files: list[str] | None = None  # of the problem, once it has imported one
        self.jobs = 0  # that it has served
        self.gate: Gate | None = None  # for batches on a GPU
        self._device = device
        self._ready: replies.Ready | None = None
        self._process = sandbox.start_worker(
            self.scratch,
            setup.limits,
            gpu=device.type == "cuda",
            env=_environment(device, setup),
            ranks=setup.world_size,
            wrapper=setup.wrapper,
            readable=setup.readable,
            program=(os.path.normpath(sys.executable), "-P", "-m", "kettle.worker.main"),
        )
        first = Channel(self._process.connection, setup.limits.message_bytes)
        start = protocol.Start(
            device=device.type,
            world_size=setup.world_size,
            wrapped=setup.wrapper is not None,
            import_folders=tuple(map(str, sandbox.user_folders)),
        )
        first.send(start.model_dump_json().encode())
        # A profiler or sanitizer cannot follow shared device memory, and other ranks' GPUs are
        # not the judge's.
        self._ranks = [_Rank(first, _HOST if setup.wrapper else device)]
        for _ in range(1, setup.world_size or 1):
            ours, theirs = socket.socketpair()
            with theirs:
                first.send(protocol.Proceed().model_dump_json().encode(), [theirs.fileno()])
            self._ranks.append(_Rank(Channel(ours, setup.limits.message_bytes), _HOST))
        self._asking = self._ranks[0]

    def ready(self) -> replies.Ready:
        """Wait for its start. No user's code has run yet, so a failure is the machine's."""
        if self._ready is None:
            self._process.wait_until_confined()
            try:
                ready, *_ = [decode(r.channel.receive(_START_TIMEOUT_S)) for r in self._ranks]
            except MessageTooLarge as error:
                self._process.end()
                raise MachineError(f"A worker's first message has {error}.") from error
            except (ChannelClosed, ChannelTimeout) as error:
                ended = self._process.wait(_EXIT_GRACE_S) or self._process.end()
                cause = f"the {ended.limit} limit is too low" if ended.limit else ended.output
                raise MachineError(f"A worker could not start: {cause[-1000:]}") from error
            assert isinstance(ready, replies.Ready)
            self._ready = ready
        return self._ready

    def ask(self, request: protocol.Request, expected: type[ReplyT]) -> ReplyT:
        parts = dict(zip(self._ranks, split_request(request, len(self._ranks)), strict=True))
        return join_replies(request, self._ask(parts, expected))

    def answer(self, message: protocol.Request, descriptors: Sequence[int] = ()) -> None:
        """To the rank whose request is being served."""
        self._send(self._asking, message, descriptors)

    def open_shared_memory(self, *, gate: bool) -> None:
        """An arena that most problems never outgrow, and a gate where batches will need one."""
        first = self._ranks[0]
        if first.arena_device.type != "cuda":
            return
        if not first.arena.nbytes:
            self._replace_arena(first, head_start_bytes(self._device))
        if gate and not self.gate and len(self._ranks) == 1 and self.arena_device == self._device:
            descriptor = sealed_memory(GATE_BYTES)
            try:
                with contextlib.suppress(DriverError):  # its times are then checked more coarsely
                    self.gate = Gate(descriptor)
                    self._ask({first: protocol.OpenGate()}, replies.Done, [descriptor])
            finally:
                os.close(descriptor)

    def make_room(self, tree: Tree) -> None:
        for rank, part in self._parts(tree):
            if not rank.arena.fits(part):
                self._replace_arena(rank, packed_bytes(part))

    @property
    def arena_device(self) -> torch.device:
        return self._ranks[0].arena.device

    @property
    def arena_bytes(self) -> int:
        return self._ranks[0].arena.nbytes

    @property
    def holds_much_memory(self) -> bool:
        return self.arena_bytes >= _MUCH_BYTES

    @property
    def is_huge(self) -> bool:
        """Whether a job, which holds some sixteen times its arena, may fill the GPU."""
        if self._device.type != "cuda":
            return self.holds_much_memory
        return self.arena_bytes > _HUGE_SHARE * total_bytes(self._device)

    def shed_memory(self, from_bytes: int = _MUCH_BYTES) -> None:
        """Before a wait in which others may need the device."""
        if self.arena_bytes >= from_bytes:
            self._replace_arena(self._ranks[0], 1)
            torch.cuda.empty_cache()

    def grant_room(self, nbytes: int) -> None:
        """Answer a `RoomWanted`."""
        _grow(self._asking, nbytes, self.answer)

    def slots(self, tree: Tree) -> Sequence[torch.Tensor]:
        """Where to write the tensors of the next request."""
        return [t for rank, part in self._parts(tree) for t in rank.arena.view(part).tensors]

    def view(self, tree: Tree) -> Values:
        """What it stored, valid until the next request."""
        return Values(tree, [tensor.to(self._device) for tensor in self.slots(tree)])

    def copy(self, tree: Tree) -> Values:
        return Values(tree, [tensor.to(self._device, copy=True) for tensor in self.slots(tree)])

    def finish(self, timeout_s: float) -> Ended:
        """Let it exit by itself, so that its wrapper can write a report."""
        with contextlib.suppress(OSError):
            self._process.connection.shutdown(socket.SHUT_RDWR)
        return self._process.wait(timeout_s) or self._process.end()

    def kill(self) -> None:
        self.is_sound = False
        self._process.kill()

    def close(self) -> None:
        self.is_sound = False
        self._process.end()
        for rank in self._ranks:
            rank.channel.close()
            rank.arena = Arena.empty()
        self.gate = None
        shutil.rmtree(self.scratch, ignore_errors=True)

    def _parts(self, tree: Tree) -> list[tuple[_Rank, Tree]]:
        return list(zip(self._ranks, split_tree(tree, len(self._ranks)), strict=True))

    def _replace_arena(self, rank: _Rank, nbytes: int) -> None:
        _grow(rank, nbytes, lambda request, given: self._ask({rank: request}, replies.Done, given))

    def _send(self, rank: _Rank, message: protocol.Request, descriptors: Sequence[int]) -> None:
        """Only once all that the judge wrote to or read from the arena is done."""
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        rank.channel.send(message.model_dump_json().encode(), descriptors, self.seconds_left)

    def _ask(
        self,
        parts: dict[_Rank, protocol.Request],
        expected: type[ReplyT],
        descriptors: Sequence[int] = (),
    ) -> list[ReplyT]:
        was_sound, self.is_sound = self.is_sound, False
        self.ready()
        self._process.resume()
        answers: dict[_Rank, ReplyT] = {}
        raised: dict[_Rank, replies.Raised] = {}
        waiting = list(parts)
        try:
            for rank, request in parts.items():
                self._send(rank, request, descriptors)
            while waiting:
                # The other ranks may be waiting for the one that raised.
                reply = self._next_reply(waiting, _EXIT_GRACE_S if raised else self.seconds_left)
                if isinstance(reply, expected):
                    answers[self._asking] = reply
                elif isinstance(reply, replies.Raised):
                    raised[self._asking] = reply
                elif self.serve(reply):
                    continue
                else:
                    raise Fault(bad_message=f"{reply.reply} was not expected")
                waiting.remove(self._asking)
        except ChannelClosed:
            raise Fault(ended=self._process.wait(_EXIT_GRACE_S) or self._process.end()) from None
        except ChannelTimeout:
            ended = self._process.end()
            if not raised:
                raise Fault(ended=ended, timed_out=True, ranks=self._numbers(waiting)) from None
        except MessageTooLarge as error:
            raise Fault(bad_message=f"it has {error}") from None
        finally:
            if self.setup.wrapper is None:  # a tool would take the stop for an event to report
                self._process.pause()
        if raised:
            first, ranks = next(iter(raised.values())), self._numbers(list(raised))
            raise Fault(raised=first, ranks=ranks, out_of_step=len(raised) < len(parts))
        self.is_sound = was_sound
        return [answers[rank] for rank in parts]

    def _next_reply(self, waiting: Sequence[_Rank], patience_s: float) -> replies.WorkerReply:
        start = time.monotonic()
        try:
            if self.seconds_left <= 0:
                raise ChannelTimeout
            self._asking = waiting[first_with_input([rank.channel for rank in waiting], patience_s)]
            left_s = self.seconds_left - (time.monotonic() - start)
            return decode(self._asking.channel.receive(left_s))
        finally:
            self.seconds_left -= time.monotonic() - start

    def _numbers(self, ranks: Sequence[_Rank]) -> tuple[int, ...]:
        return tuple(sorted(map(self._ranks.index, ranks))) if len(self._ranks) > 1 else ()


def _grow(rank: _Rank, nbytes: int, send: Callable[[protocol.MapArena, list[int]], object]) -> None:
    rank.arena = Arena.empty()
    rank.arena, descriptor = Arena.create(nbytes, rank.arena_device)
    try:
        send(
            protocol.MapArena(nbytes=rank.arena.nbytes, device=str(rank.arena.device)), [descriptor]
        )
    finally:
        os.close(descriptor)


def _environment(device: torch.device, setup: Setup) -> dict[str, str]:
    env = {"USER": "kettle", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    if device.type == "cpu":
        for jit in JITS:
            env |= jit.interpreter or {}
        return env | {"CUDA_VISIBLE_DEVICES": ""}
    ranks = setup.world_size or 1
    if ranks == 1 and not setup.makes_streams:
        # The driver makes one context at a time, and seven idle queues are a quarter of that work.
        env["CUDA_DEVICE_MAX_COPY_CONNECTIONS"] = "1"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")
    return env | {"CUDA_VISIBLE_DEVICES": ",".join(visible[:ranks])}
