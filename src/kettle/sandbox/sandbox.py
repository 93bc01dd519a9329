"""Starts confined workers and commands, with as many layers as this host has."""

import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

from kettle.common.errors import MachineError
from kettle.records.job import Limits
from kettle.sandbox.channel import Channel, ChannelClosed, ChannelTimeout
from kettle.sandbox.command import Command, Completed, Wrapper
from kettle.sandbox.host_limits import host_limits
from kettle.sandbox.launch import LaunchRequest
from kettle.sandbox.policy import (
    LAYERS,
    Layer,
    Policy,
    clean_environment,
    device_paths,
)
from kettle.sandbox.process import ConfinedProcess, ConfinementError
from kettle.sandbox.system_paths import system_paths

_PACKAGE = Path(__file__).parents[1]
_POLL_S = 0.05
_SEND_TIMEOUT_S = 300
# An OpenMP thread spins for milliseconds before it sleeps, even while the thread that it waits for
# has no core. A few hundred microseconds still bridge the gap between two operators.
_BRIEF_SPINS = {"GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"}


def memory_limit_bytes(limits: Limits) -> int:
    return limits.memory_bytes or host_limits().memory_bytes * 3 // 4


class Sandbox:
    """`preload` names a module whose `preload()` returns the function that workers run.

    With None it can only run commands.
    """

    def __init__(
        self,
        preload: str | None,
        scratch_root: Path,
        hidden: Sequence[Path] = (),
        wanted: Sequence[Layer] = LAYERS,
        user_folders: Sequence[Path] = (),
    ) -> None:
        self.user_folders = tuple(user_folders)  # workers may read them
        self.scratch_root = scratch_root.resolve()
        self._hidden = (_PACKAGE / "suite", *hidden)
        self._wanted = wanted
        self._system_paths = system_paths()
        self._sending = threading.Lock()
        ours, theirs = socket.socketpair()
        with theirs:
            module = "kettle.sandbox.fork_server"
            self._parent = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), preload or ""],
                pass_fds=[theirs.fileno()],
                # Lets torch count GPUs without starting CUDA, which no fork would survive.
                env=clean_environment() | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"} | _BRIEF_SPINS,
                stdin=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,  # supervisors must survive the judge to clean up after it
            )
        self._requests = Channel(ours)

    def close(self) -> None:
        self._requests.close()
        self._parent.kill()
        self._parent.wait(_SEND_TIMEOUT_S)

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        """Those that work here, found by trying them: all at once, else one at a time."""
        if self._can_use(tuple(self._wanted)):
            return tuple(self._wanted)
        working: tuple[Layer, ...] = ()
        for layer in self._wanted:
            if self._can_use((*working, layer)):
                working += (layer,)
        return working

    def make_scratch(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch_root, prefix=""))

    def start_worker(
        self,
        scratch: Path,
        limits: Limits,
        *,
        gpu: bool,
        env: Mapping[str, str],
        ranks: int | None = None,
        wrapper: Wrapper | None = None,
        readable: Sequence[Path] = (),
        program: Sequence[str] = (),
    ) -> ConfinedProcess:
        """Forked, unless a `wrapper` is to start `program` in the entry point's place."""
        # A worker that is not forked has to import kettle.
        readable = (*readable, _PACKAGE.parent, *wrapper.readable) if wrapper else readable
        policy = self._policy(
            self.layers, scratch, limits, (*self.user_folders, *readable), gpu=gpu
        )
        policy = policy.model_copy(
            update={
                "loopback": ranks is not None,
                "children_use_gpu": gpu and (wrapper is not None or (ranks or 1) > 1),
            }
        )
        if wrapper is None:
            return self._launch(LaunchRequest(policy=policy, env=dict(env)))
        argv, env = (*wrapper.argv, *program), {**env, **wrapper.env}
        return self._launch(LaunchRequest(policy=policy, env=env, argv=argv, takes_channel=True))

    def run(
        self, command: Command, limits: Limits, abandoned: threading.Event | None = None
    ) -> Completed:
        policy = self._policy(self.layers, command.scratch, limits, command.readable)
        process = self._launch(
            LaunchRequest(policy=policy, env=dict(command.env), argv=tuple(command.argv))
        )
        process.wait_until_confined()
        deadline = time.monotonic() + command.timeout_s
        while not (ended := process.wait(_POLL_S)):
            late = time.monotonic() > deadline
            if late or (abandoned and abandoned.is_set()):
                ended = process.end()
                return Completed(ended.status, ended.output, "time" if late else None)
        return Completed(ended.status, ended.output, ended.limit)

    def _can_use(self, layers: tuple[Layer, ...]) -> bool:
        scratch = self.make_scratch()
        policy = self._policy(layers, scratch, Limits())
        process = self._launch(LaunchRequest(policy=policy, env={}, argv=("true",)))
        try:
            process.wait_until_confined()
        except ConfinementError:
            return False
        finally:
            process.end()
            shutil.rmtree(scratch)
        return True

    def _policy(
        self,
        layers: tuple[Layer, ...],
        scratch: Path,
        limits: Limits,
        readable: Sequence[Path] = (),
        *,
        gpu: bool = False,
    ) -> Policy:
        return Policy(
            layers=layers,
            scratch=scratch.resolve(),
            readable=(*self._system_paths, *(path for path in readable if path.exists())),
            hidden=(*self._hidden, self.scratch_root),
            devices=device_paths(gpu=gpu),
            memory_bytes=memory_limit_bytes(limits),
            processes=limits.processes,
            scratch_bytes=limits.scratch_bytes,
            output_bytes=limits.output_bytes,
        )

    def _launch(self, launch: LaunchRequest) -> ConfinedProcess:
        control, supervisors_end = socket.socketpair()
        connection, programs_end = socket.socketpair()
        with supervisors_end, programs_end, self._sending:
            descriptors = [supervisors_end.fileno(), programs_end.fileno()]
            try:
                self._requests.send(launch.model_dump_json().encode(), descriptors, _SEND_TIMEOUT_S)
            except (ChannelClosed, ChannelTimeout) as error:
                raise MachineError("kettle's fork server stopped answering.") from error
        return ConfinedProcess(control, connection)
