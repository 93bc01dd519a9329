"""A judge process: `python -m kettle.judge.main DESCRIPTOR KIND CACHE SCRATCH [READABLE...]`."""

import gc
import os
import select
import shutil
import socket
import sys
import threading
from pathlib import Path
from typing import NoReturn

from kettle.common.errors import MachineError
from kettle.records.job import Job
from kettle.records.result import Finished, Greeting, JudgeMessage, Progressed, Refusal
from kettle.sandbox.channel import Channel, ChannelClosed
from kettle.sandbox.sandbox import Sandbox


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
    sending = threading.Lock()

    def tell(message: JudgeMessage) -> None:
        with sending:
            client.send(message.model_dump_json().encode())

    try:
        try:
            judge = Judge(device_kind, Path(cache_dir), sandbox)
        except MachineError as error:
            tell(Refusal(message=str(error)))
            _leave(sandbox)
        tell(Greeting(machine=judge.machine))
        while True:
            job = Job.model_validate_json(client.receive())
            tell(Finished(outcome=judge.run(job, lambda text: tell(Progressed(text=text)))))
            judge.workers.get_ready()
    except ChannelClosed:
        _leave(sandbox)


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
