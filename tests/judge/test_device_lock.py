import fcntl
import uuid
from pathlib import Path

import pytest

from kettle.judge.device_lock import DeviceLock


def test_it_still_excludes_others_after_a_cleaner_removed_its_file():
    identity = f"test-{uuid.uuid4().hex}"
    path, lock = Path(f"/tmp/kettle-{identity}.lock"), DeviceLock([identity], print)
    try:
        with lock.held():
            pass
        path.unlink()
        with path.open("w") as others, lock.held(), pytest.raises(BlockingIOError):
            fcntl.flock(others, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        path.unlink()
