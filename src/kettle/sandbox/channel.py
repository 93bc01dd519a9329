"""Size-limited messages, with file descriptors, over a Unix socket. Nothing is unpickled."""

import os
import select
import socket
import struct
import time
from collections.abc import Sequence

_HEADER = struct.Struct("<I")
_MAX_DESCRIPTORS = 4
_CHUNK_BYTES = 2**18


class ChannelClosed(Exception):
    pass


class ChannelTimeout(Exception):
    pass


class MessageTooLarge(Exception):
    pass


class Channel:
    """A timeout of None waits for a parent, whose end closes when it dies."""

    def __init__(self, connection: socket.socket, limit_bytes: int = 2**28) -> None:
        self._socket = connection
        self._limit_bytes = limit_bytes
        connection.setblocking(False)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(
        self, message: bytes, descriptors: Sequence[int] = (), timeout_s: float | None = None
    ) -> None:
        deadline = _deadline(timeout_s)
        rest = memoryview(_HEADER.pack(len(message)) + message)
        while rest:
            self._wait(select.POLLOUT, deadline)
            rights = struct.pack(f"{len(descriptors)}i", *descriptors)
            control = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)] if descriptors else []
            try:
                rest = rest[self._socket.sendmsg([rest], control, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                continue
            except ConnectionError as error:
                raise ChannelClosed from error
            descriptors = ()

    def has_input(self, timeout_s: float) -> bool:
        """Whether a message, or the end of the channel, comes in time."""
        try:
            self._wait(select.POLLIN, _deadline(timeout_s))
        except ChannelTimeout:
            return False
        return True

    def receive(self, timeout_s: float | None = None) -> bytes:
        """The next message. The kernel drops any descriptors that came with it."""
        return self._receive(timeout_s, None)

    def receive_with_descriptors(self) -> tuple[bytes, list[int]]:
        """The next message from a trusted parent."""
        descriptors: list[int] = []
        return self._receive(None, descriptors), descriptors

    def _receive(self, timeout_s: float | None, descriptors: list[int] | None) -> bytes:
        deadline = _deadline(timeout_s)
        (length,) = _HEADER.unpack(self._read(_HEADER.size, deadline, descriptors))
        if length > self._limit_bytes:
            limit = f"the limit is {self._limit_bytes:,} (message_bytes)"
            raise MessageTooLarge(f"{length:,} bytes; {limit}")
        return self._read(length, deadline, None)

    def _read(self, count: int, deadline: float | None, descriptors: list[int] | None) -> bytes:
        data = bytearray()
        while len(data) < count:
            self._wait(select.POLLIN, deadline)
            size = min(count - len(data), _CHUNK_BYTES)
            try:
                if descriptors is None:
                    chunk = self._socket.recv(size)
                else:
                    chunk, received, _, _ = socket.recv_fds(self._socket, size, _MAX_DESCRIPTORS)
                    for descriptor in received:
                        os.set_inheritable(descriptor, False)
                    descriptors += received
            except BlockingIOError:
                continue
            except ConnectionError as error:
                raise ChannelClosed from error
            if not chunk:
                raise ChannelClosed
            data += chunk
        return bytes(data)

    def _wait(self, event: int, deadline: float | None) -> None:
        _wait_for_any([self.fileno()], event, deadline)


def first_with_input(channels: Sequence[Channel], timeout_s: float) -> int:
    """The position of a channel that has a message, or has ended."""
    descriptors = [channel.fileno() for channel in channels]
    return descriptors.index(_wait_for_any(descriptors, select.POLLIN, _deadline(timeout_s)))


def _wait_for_any(descriptors: Sequence[int], event: int, deadline: float | None) -> int:
    poller = select.poll()
    for descriptor in descriptors:
        if descriptor < 0:
            raise ChannelClosed
        poller.register(descriptor, event)
    while not (ready := poller.poll(None if deadline is None else _milliseconds_until(deadline))):
        if deadline is not None and time.monotonic() >= deadline:
            raise ChannelTimeout
    return ready[0][0]


def _deadline(timeout_s: float | None) -> float | None:
    return None if timeout_s is None else time.monotonic() + timeout_s


def _milliseconds_until(deadline: float) -> float:
    # poll() takes a C int, so a long wait goes in steps.
    return min(max(deadline - time.monotonic(), 0), 3600) * 1000
