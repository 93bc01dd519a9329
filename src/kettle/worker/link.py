"""A worker's end of its channel and arena."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from functools import partial

import torch

from kettle.sandbox.channel import Channel
from kettle.wire import protocol, replies
from kettle.wire.arena import Arena
from kettle.wire.batch import Gate
from kettle.wire.elements import identical
from kettle.wire.tree import Tree, Values, packed_bytes
from kettle.worker.layouts import Allocate, Retype, all_dense, lay_out, may_overlap, write


class Link:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._asking = threading.Lock()  # a solution may build from several threads
        self._announces = True
        self.arena = Arena.empty()
        self.gate: Gate | None = None

    def close(self) -> None:
        self._channel.close()

    def send(self, message: replies.WorkerReply) -> None:
        self._channel.send(message.model_dump_json().encode())

    def receive(self) -> tuple[protocol.Request, list[int]]:
        """The next request. A new arena or gate is mapped here, whenever it comes."""
        message, descriptors = self._channel.receive_with_descriptors()
        request = protocol.parser().validate_json(message)
        if isinstance(request, protocol.MapArena):
            self.arena = Arena.empty()
            self.arena = Arena.open(descriptors[0], request.nbytes, torch.device(request.device))
            os.close(descriptors.pop())
        elif isinstance(request, protocol.OpenGate):
            self.gate = Gate(descriptors[0])
            os.close(descriptors.pop())
        return request, descriptors

    def ask(self, message: replies.WorkerReply) -> tuple[protocol.Request, list[int]]:
        with self._asking:
            self.send(message)
            return self.receive()

    def announcer(self, message: replies.WorkerReply) -> Callable[..., None]:
        """A hook that tells the judge, and returns when the judge lets it go on."""

        def hook(*_: object, **__: object) -> None:
            if self._announces:
                self.ask(message)

        return hook

    @contextlib.contextmanager
    def unannounced(self) -> Iterator[None]:
        """While the judge waits at the gate and cannot answer, compiling is part of the call."""
        self._announces = False
        try:
            yield
        finally:
            self._announces = True

    def take(
        self,
        tree: Tree,
        device: torch.device,
        into: Values | None = None,
        *,
        allocate: Allocate | None = None,
        retype: Retype | None = None,
    ) -> Values:
        """Private copies of the arena's tensors, laid out as they were drawn."""
        if not (into or allocate or retype) and all_dense(tree):
            return Values(tree, [t.to(device, copy=True) for t in self.arena.view(tree).tensors])
        if into is None:
            allocate = allocate or partial(torch.empty, dtype=torch.uint8, device=device)
            into = Values(tree, lay_out(tree, allocate, retype))
        for target, shared in zip(into.tensors, self.arena.view(tree).tensors, strict=True):
            write(target, shared)
        if retype is None and may_overlap(tree):
            self.arena.write(into)  # the judge may have varied two views of one element apart
        return into

    def changed(self, taken: Values) -> set[int]:
        """Those that no longer equal the arena's."""
        pairs = enumerate(zip(taken.tensors, self.arena.view(taken.tree).tensors, strict=True))
        return {index for index, pair in pairs if not identical(*pair)}

    def store(self, values: Values) -> Tree:
        """Hand tensors to the judge, which makes room only for what it expects."""
        if not self.arena.fits(values.tree):
            self.ask(replies.RoomWanted(nbytes=packed_bytes(values.tree)))
            if not self.arena.fits(values.tree):
                return values.tree
        self.arena.write(values)
        return values.tree
