"""A judge process: `python -m kettle.judge.main DESCRIPTOR KIND CACHE SCRATCH [READABLE...]`.

Each job comes with a socket of its own, on which it is answered.
"""

import contextlib
import gc
import os
import select
import shutil
import socket
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from kettle.common.errors import MachineError
from kettle.records.job import Job
from kettle.records.result import Finished, Greeting, JudgeMessage, Progressed, Refusal
from kettle.sandbox.channel import Channel, ChannelClosed
from kettle.sandbox.sandbox import Sandbox

if TYPE_CHECKING:
    from kettle.judge.judge import Judge

_MOST_JOBS = 2048  # the client decides how many run at once
_REST_AFTER_S = 2
# After each operator, the thread that has the device may wait this long for one that builds.
_SWITCH_S = 0.0002


def main() -> None:
    descriptor, device_kind, cache_dir, scratch_root, *readable = sys.argv[1:]
    client = Channel(socket.socket(fileno=int(descriptor)))
    # First, so that the fork server imports torch while this process does.
    sandbox = Sandbox(
        "kettle.worker.main",
        Path(scratch_root),
        hidden=[Path(cache_dir)],
        user_folders=[*map(Path, readable)],
    )
    threading.Thread(target=_leave_with, args=(client, sandbox), daemon=True).start()
    gc.disable()  # it only slows the imports down
    from kettle.judge.judge import Judge

    gc.freeze()
    gc.enable()
    sys.setswitchinterval(_SWITCH_S)
    try:
        try:
            judge = Judge(device_kind, Path(cache_dir), sandbox)
        except MachineError as error:
            _tell(client, Refusal(message=str(error)))
            _leave(sandbox)
        _tell(client, Greeting(machine=judge.machine))
        threads = ThreadPoolExecutor(_MOST_JOBS)
        while True:
            while not client.has_input(_REST_AFTER_S):
                judge.rest()
            message, (answers,) = client.receive_with_descriptors()
            channel = Channel(socket.socket(fileno=answers))
            threads.submit(_serve, judge, Job.model_validate_json(message), channel, sandbox)
    except ChannelClosed:
        _leave(sandbox)


def _serve(judge: "Judge", job: Job, client: Channel, sandbox: Sandbox) -> None:
    sending = threading.Lock()

    def tell(message: JudgeMessage) -> None:
        with sending, contextlib.suppress(ChannelClosed):
            _tell(client, message)

    with contextlib.closing(client):
        try:
            judge.serve(
                job,
                lambda text: tell(Progressed(text=text)),
                lambda outcome: tell(Finished(outcome=outcome)),
            )
        except BaseException:  # noqa: BLE001 (the client starts another judge)
            traceback.print_exc()
            _leave(sandbox)


def _tell(client: Channel, message: JudgeMessage) -> None:
    client.send(message.model_dump_json().encode())


def _leave_with(client: Channel, sandbox: Sandbox) -> None:
    """Stop in the middle of a job when the client cancels it, or dies."""
    poller = select.poll()
    poller.register(client.fileno(), select.POLLRDHUP)
    poller.poll()
    _leave(sandbox)


def _leave(sandbox: Sandbox) -> NoReturn:
    """Each supervisor sees this process go, and ends its own group."""
    try:
        sandbox.close()
        shutil.rmtree(sandbox.scratch_root, ignore_errors=True)
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
