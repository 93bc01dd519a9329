"""A worker's entry point and its loop. Under a wrapper: `python -m kettle.worker.main CHANNEL`."""

import contextlib
import importlib
import socket
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

from kettle.records.base import Record
from kettle.sandbox import landlock, semaphores
from kettle.sandbox.channel import Channel, ChannelClosed
from kettle.sandbox.confine import Entry
from kettle.wire import protocol, replies, tree
from kettle.worker.clocks import hold
from kettle.worker.link import Link
from kettle.worker.programs.loading import allow_imports_from, describe
from kettle.worker.ranks import fork_ranks
from kettle.worker.session import WorkerSession
from kettle.worker.warming import warm_libraries


def preload() -> Entry:
    """Do in the fork server what every worker would repeat, or could not do once confined."""
    hold.ptx()
    protocol.parser()
    for module in (protocol, replies, tree):
        for value in vars(module).values():
            if isinstance(value, type) and issubclass(value, Record):
                value.model_rebuild()
    for module_name in ("facts", "stand_in"):  # only the sources that export extends name them
        importlib.import_module(f"kettle.worker.exporting.{module_name}")
    importlib.import_module("numpy.random")
    importlib.import_module("_multiprocessing")
    if torch.version.cuda:
        with contextlib.suppress(ImportError):  # the CPU needs none, and a GPU's judge says so
            importlib.import_module("cuda.bindings.driver")
    return serve


def serve(descriptor: int) -> None:
    tempfile.tempdir = None  # the fork server's is out of reach
    landlock.let_files_move()
    semaphores.allow_unnamed()
    link = _link(descriptor)
    with contextlib.suppress(ChannelClosed):
        start, _ = link.receive()
        assert isinstance(start, protocol.Start)
        allow_imports_from(map(Path, start.import_folders))
        further = [_link(link.receive()[1][0]) for _ in range(1, start.world_size or 1)]
        if further:
            fork_ranks([link, *further], partial(_serve_rank, start))
        else:
            _serve_rank(start, 0, link)


def _link(descriptor: int) -> Link:
    return Link(Channel(socket.socket(fileno=descriptor)))


def _serve_rank(start: protocol.Start, rank: int, link: Link) -> None:
    with contextlib.suppress(ChannelClosed):
        session = WorkerSession(link, start, rank)
        warms = start.device == "cuda" and not start.wrapped
        link.send(replies.Ready(clock=session.clock.name))
        while True:
            request, _ = link.receive()
            if warms and isinstance(request, protocol.Load):
                is_problem = request.role == "problem"
                warm_libraries(request.source, request.precision, is_problem=is_problem)
            reply = _answer(session, request)
            if isinstance(reply, replies.Raised) and reply.device_usable:
                session.release_memory()  # only now has the traceback let go of its tensors
            link.send(reply)


def _answer(session: WorkerSession, request: protocol.Request) -> replies.WorkerReply:
    try:
        return session.handle(request)
    except BaseException as error:  # noqa: BLE001 (the judge decides whose fault it is)
        try:
            session.clock.synchronize()
        except RuntimeError:
            return describe(error, device_usable=False)
        return describe(error, device_usable=True)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
