"""The client's handle on one judge process."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from kettle.common.errors import MachineError
from kettle.executor.base import Progress
from kettle.problems.hub import CACHE_VARIABLE, hub_cache
from kettle.records.device import Machine
from kettle.records.job import Job
from kettle.records.result import (
    Finished,
    Greeting,
    JudgeMessage,
    Outcome,
    Progressed,
    Refusal,
    judge_messages,
)
from kettle.sandbox.channel import Channel, ChannelClosed, ChannelTimeout

_START_TIMEOUT_S = 600
_EXIT_TIMEOUT_S = 10
# Beyond a job's own limits, for the judge's work between two lines of progress.
_SILENCE_S = 600


class JudgeProcess:
    """Several threads may run jobs on it at once."""

    def __init__(
        self, device_kind: str, cache_dir: Path, env: Mapping[str, str], readable: Sequence[Path]
    ) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="kettle-"))
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        self._machine: Machine | None = None
        self._turn = threading.Lock()  # on its own channel
        self._socket, theirs = socket.socketpair()
        self._channel = Channel(self._socket)
        self._job_sockets: set[socket.socket] = set()
        arguments = [str(theirs.fileno()), device_kind, str(cache_dir), str(self._folder)]
        arguments += map(str, readable)
        with theirs:
            self._process = subprocess.Popen(
                [os.path.normpath(sys.executable), "-P", "-m", "kettle.judge.main", *arguments],
                pass_fds=[theirs.fileno()],
                env={**env, CACHE_VARIABLE: str(hub_cache())},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # Ctrl-C is the client's to handle
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def machine(self) -> Machine:
        with self._turn:
            if self._machine is None:
                greeting = self._hear(self._channel, _START_TIMEOUT_S)
                if isinstance(greeting, Refusal):
                    raise MachineError(greeting.message)
                assert isinstance(greeting, Greeting)
                self._machine = greeting.machine
            return self._machine

    def run(self, job: Job, progress: Progress) -> Outcome:
        self.machine()
        limits = job.settings.limits
        silence_s = limits.build_s + limits.run_s + _SILENCE_S
        ours, theirs = socket.socketpair()
        self._job_sockets.add(ours)
        with contextlib.ExitStack() as stack:
            answers = stack.enter_context(contextlib.closing(Channel(ours)))
            stack.callback(self._job_sockets.remove, ours)
            try:
                with theirs, self._turn:
                    message = job.model_dump_json().encode()
                    self._channel.send(message, [theirs.fileno()], timeout_s=_SILENCE_S)
            except (ChannelClosed, ChannelTimeout) as error:
                raise self._death() from error
            while isinstance(heard := self._hear(answers, silence_s), Progressed):
                progress(heard.text)
        assert isinstance(heard, Finished)
        return heard.outcome

    def interrupt(self) -> None:
        """From any thread: the judge exits with all that it started, and `run` raises."""
        for connection in (self._socket, *self._job_sockets.copy()):
            with contextlib.suppress(OSError):  # it is closed already
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        try:
            # One that has not greeted may be deep in importing torch, and has started no work.
            self._process.wait(_EXIT_TIMEOUT_S if self._machine else 0)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait(_START_TIMEOUT_S)
        self._channel.close()
        self._log.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _hear(self, channel: Channel, timeout_s: float) -> JudgeMessage:
        try:
            return judge_messages().validate_json(channel.receive(timeout_s))
        except ChannelTimeout as error:
            raise MachineError(f"The judge was silent for {timeout_s:.0f} s.") from error
        except ChannelClosed as error:
            raise self._death() from error

    def _death(self) -> MachineError:
        size = os.fstat(self._log.fileno()).st_size
        last_words = os.pread(self._log.fileno(), 1000, max(size - 1000, 0))
        cause = last_words.decode(errors="replace").strip() or "it may have run out of memory"
        return MachineError(f"The judge process ended unexpectedly: {cause}")
