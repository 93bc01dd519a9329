import contextlib
import fcntl
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from kettle.judge.device_lock import DeviceLock

WAITER = """
import sys
from kettle.judge.device_lock import DeviceLock
identity, log, name = sys.argv[1:]
input()
with DeviceLock([identity], lambda text: print(text, flush=True)).held(), open(log, "a") as file:
    file.write(name)
"""


@pytest.fixture
def identity():
    name = f"test-{uuid.uuid4().hex}"
    yield name
    Path(f"/tmp/kettle-{name}.lock").unlink()


def test_it_still_excludes_others_after_a_cleaner_removed_its_file(identity):
    path, lock = Path(f"/tmp/kettle-{identity}.lock"), DeviceLock([identity], print)
    with lock.held():
        pass
    path.unlink()
    with path.open("w") as others, lock.held(), pytest.raises(BlockingIOError):
        fcntl.flock(others, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_waiters_go_in_order_past_a_killed_and_a_suspended_one(identity, tmp_path):
    log, lock = tmp_path / "order", DeviceLock([identity], lambda text: None)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        waiters = {}
        for name in "skabc":
            command = [sys.executable, "-c", WAITER, identity, log, name]
            waiters[name] = stack.enter_context(subprocess.Popen(command, **pipes))
            stack.callback(waiters[name].kill)
        with lock.held():
            for name, waiter in waiters.items():
                waiter.stdin.write(b"\n")
                waiter.stdin.flush()
                assert b"Waiting" in waiter.stdout.readline()
                if name in "sk":
                    waiter.send_signal(signal.SIGSTOP if name == "s" else signal.SIGKILL)
            with lock.released():
                pass  # and so it goes to the back
            assert log.read_text() == "abc"
