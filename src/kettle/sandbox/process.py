"""A judge's handle on one confined process."""

import contextlib
import os
import signal
import socket

from kettle.common.errors import MachineError
from kettle.sandbox.channel import Channel, ChannelClosed, ChannelTimeout
from kettle.sandbox.launch import Ended, Started

_START_TIMEOUT_S = 300  # the fork server may still be importing torch from a slow disk
_END_TIMEOUT_S = 60  # the driver takes its time to free a large or hung GPU context


class ConfinementError(MachineError):
    pass


class ConfinedProcess:
    def __init__(self, control: socket.socket, connection: socket.socket) -> None:
        self.connection = connection
        self._control = Channel(control)
        self._group: int | None = None
        self._started = False
        self._ended: Ended | None = None

    def wait_until_confined(self) -> None:
        if self._started:
            return
        self._started = True
        self._group = Started.model_validate_json(self._hear(_START_TIMEOUT_S)).group
        if self._group is None:
            cause = self.end().output.strip().rpartition("\n")[2]
            raise ConfinementError(f"A process could not be confined: {cause}")

    def pause(self) -> None:
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal(signal.SIGCONT)

    def wait(self, timeout_s: float) -> Ended | None:
        """How it ended, or None if it still runs."""
        self.wait_until_confined()
        if self._ended is None and self._control.has_input(timeout_s):
            self._ended = Ended.model_validate_json(self._hear(_END_TIMEOUT_S))
            self._control.close()
            self.connection.close()
        return self._ended

    def kill(self) -> None:
        """Ask the supervisor to end it, without waiting."""
        if self._ended is None:
            with contextlib.suppress(ChannelClosed):
                self._control.send(b"end", timeout_s=_END_TIMEOUT_S)

    def end(self) -> Ended:
        """Kill all that it started, and wait until that is gone."""
        self.kill()
        if ended := self.wait(_END_TIMEOUT_S):
            return ended
        raise MachineError(f"A killed process was still there after {_END_TIMEOUT_S} s.")

    def _signal(self, number: signal.Signals) -> None:
        if self._group is not None and self._ended is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._group, number)

    def _hear(self, timeout_s: float) -> bytes:
        try:
            return self._control.receive(timeout_s)
        except (ChannelClosed, ChannelTimeout) as error:
            raise MachineError("kettle's fork server stopped answering.") from error
