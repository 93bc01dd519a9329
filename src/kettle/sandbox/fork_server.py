"""The process that confined children fork from: `python -m ... DESCRIPTOR MODULE`.

It imports MODULE, and so torch, once. It never starts CUDA, and never sees a problem, a seed
or a key: children get their work over their own channel.
"""

import gc
import importlib
import os
import signal
import socket
import sys
import warnings
from functools import partial

from kettle.sandbox.channel import Channel, ChannelClosed
from kettle.sandbox.confine import Entry, run_and_exit
from kettle.sandbox.launch import Ended, LaunchRequest, Started
from kettle.sandbox.supervisor import keep

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def serve(requests: Channel, entry: Entry) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # supervisors need no reaping
    while True:
        try:
            message, (control, channel) = requests.receive_with_descriptors()
        except ChannelClosed:
            return
        if os.fork() == 0:
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            launch = LaunchRequest.model_validate_json(message)
            run_and_exit(partial(keep, launch, entry, control, channel))
        os.close(control)
        os.close(channel)


def _preload(module_name: str) -> Entry:
    """With the GPUs hidden: torch's build tools count them, which for a MIG slice starts CUDA."""
    visible = os.environ.get(_VISIBLE)
    os.environ[_VISIBLE] = ""
    entry: Entry = importlib.import_module(module_name).preload()
    del os.environ[_VISIBLE]
    if visible is not None:
        os.environ[_VISIBLE] = visible
    return entry


def main() -> None:
    descriptor, module_name = sys.argv[1:]
    gc.disable()  # it only slows the imports down
    entry: Entry = _preload(module_name) if module_name else os.close
    for record in (LaunchRequest, Started, Ended):
        record.model_rebuild()
    # The only other threads are the idle ones of NumPy's BLAS, which prepares for forks itself.
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
    gc.freeze()  # keeps the children's pages shared
    gc.enable()
    serve(Channel(socket.socket(fileno=int(descriptor))), entry)
    os._exit(0)  # unloading torch takes a second


if __name__ == "__main__":
    main()
