"""The process that watches one confined program from outside, and sees that nothing outlives it."""

import contextlib
import os
import select
import signal
import socket
import time

from kettle.sandbox import namespaces
from kettle.sandbox.channel import Channel, ChannelClosed
from kettle.sandbox.confine import SIGNAL_STATUS_BASE, Entry, be_first, run_and_exit
from kettle.sandbox.launch import Ended, LaunchRequest, Limit, Started
from kettle.sandbox.policy import Policy
from kettle.sandbox.usage import exceeded_limit, folder_exceeds, out_of_memory_kills

_POLL_S = 0.2
_KEPT_BYTES = 2**17  # from each end of the output
_SEND_TIMEOUT_S = 30


class _Output:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.total_bytes = 0
        self._kept = bytearray()
        os.set_blocking(descriptor, False)

    def read_some(self) -> bool:
        try:
            chunk = os.read(self.descriptor, 2**16)
        except BlockingIOError:
            return False
        self.total_bytes += len(chunk)
        self._kept += chunk
        del self._kept[_KEPT_BYTES:-_KEPT_BYTES]
        return bool(chunk)

    def text(self) -> str:
        kept = self._kept
        if self.total_bytes > len(kept):
            kept = kept[:_KEPT_BYTES] + b"\n[...]\n" + kept[_KEPT_BYTES:]
        return kept.decode(errors="replace")


def keep(launch: LaunchRequest, entry: Entry, control_descriptor: int, channel: int) -> int:
    """Run the program until it ends, passes a limit, or the judge speaks or dies."""
    if "namespaces" in launch.policy.layers:
        # A failure shows in the first child, whose output the judge gets.
        with contextlib.suppress(OSError):
            namespaces.enter_for_children()
    output_reader, output_writer = os.pipe()
    confined_reader, confined_writer = os.pipe()
    alive_reader, alive_writer = os.pipe()
    kills_before = out_of_memory_kills()
    first = os.fork()
    if first == 0:
        for descriptor in (control_descriptor, output_reader, confined_reader, alive_reader):
            os.close(descriptor)
        os.dup2(output_writer, 1)
        os.dup2(output_writer, 2)
        run_and_exit(lambda: be_first(launch, entry, channel, confined_writer, alive_writer))
    for descriptor in (channel, output_writer, confined_writer, alive_writer):
        os.close(descriptor)

    control = Channel(socket.socket(fileno=control_descriptor))
    output = _Output(output_reader)
    limit = None
    try:
        confined = os.read(confined_reader, 1)
        _tell(control, Started(group=first if confined else None))
        limit = _watch(launch.policy, first, output, [control_descriptor, alive_reader])
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(first, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(first, 0)[1])
    while output.total_bytes <= launch.policy.output_bytes and output.read_some():
        pass
    if limit is None and folder_exceeds(launch.policy.scratch, launch.policy.scratch_bytes):
        limit = "scratch"
    if SIGNAL_STATUS_BASE < status <= SIGNAL_STATUS_BASE + signal.SIGRTMAX:
        status = SIGNAL_STATUS_BASE - status
    starved = not limit and status == -signal.SIGKILL and out_of_memory_kills() > kills_before
    ended = Ended(status=status, output=output.text(), limit=limit, host_out_of_memory=starved)
    _tell(control, ended)
    return 0


def _watch(policy: Policy, group: int, output: _Output, ends: list[int]) -> Limit | None:
    poller = select.poll()
    for descriptor in (output.descriptor, *ends):
        poller.register(descriptor, select.POLLIN)
    next_check = time.monotonic() + _POLL_S
    while True:
        ready = dict(poller.poll(_POLL_S * 1000))
        if output.descriptor in ready and not output.read_some():
            poller.unregister(output.descriptor)
        if output.total_bytes > policy.output_bytes:
            return "output"
        if ready.keys() & ends:
            return None
        if time.monotonic() >= next_check:
            if limit := exceeded_limit(policy, group):
                return limit
            next_check = time.monotonic() + _POLL_S


def _tell(control: Channel, message: Started | Ended) -> None:
    with contextlib.suppress(ChannelClosed):
        control.send(message.model_dump_json().encode(), timeout_s=_SEND_TIMEOUT_S)
