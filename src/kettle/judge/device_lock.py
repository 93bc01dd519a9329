"""One evaluation at a time on a device, across all kettle processes that share a /tmp."""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kettle.records.job_record import JobFailed

_POLL_S = 0.002
_REPORT_EVERY_S = 5
_TIMEOUT_S = 3600
_BUILDS, _BUILDS_TIMEOUT_S = Path("/tmp/kettle-builds.lock"), 300

_descriptors: dict[Path, int] = {}


class DeviceLock:
    """OS locks, so a killed holder leaves nothing behind. One serves one job."""

    def __init__(self, identities: Sequence[str], progress: Callable[[str], None]) -> None:
        self.waited_s = self.held_s = 0.0
        self._progress = progress
        self._holder: int | None = None
        self._since = 0.0
        # In one order everywhere, so that two jobs never each hold what the other waits for.
        # Not in TMPDIR, which differs between users.
        self._paths = [Path(f"/tmp/kettle-{identity}.lock") for identity in sorted(identities)]

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        if self._is_mine():
            yield
            return
        self._acquire()
        try:
            yield
        finally:
            self._release()

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Let others use the device meanwhile, if this thread holds it."""
        mine = self._is_mine()
        if mine:
            self._release()
        yield
        if mine:
            self._acquire()

    def _is_mine(self) -> bool:
        return self._holder == threading.get_ident()

    def _acquire(self) -> None:
        start = time.monotonic()
        try:
            for path in self._paths:
                self._wait_for(path, start)
        except BaseException:
            self._unlock()
            raise
        self._holder, self._since = threading.get_ident(), time.monotonic()
        self.waited_s += self._since - start

    def _wait_for(self, path: Path, start: float) -> None:
        next_report = start + 0.5
        while not _try_to_lock(path):
            now = time.monotonic()
            if now > start + _TIMEOUT_S:
                message = f"Other evaluations kept the device busy for {_TIMEOUT_S} s."
                raise JobFailed("harness_error", "device_busy", message)
            if now > next_report:
                self._progress("Waiting for the device")
                next_report = now + _REPORT_EVERY_S
            time.sleep(_POLL_S)

    def _release(self) -> None:
        if self._is_mine():  # not after a failure while it was released
            self.held_s += time.monotonic() - self._since
            self._holder = None
            self._unlock()

    def _unlock(self) -> None:
        for path in self._paths:
            if path in _descriptors:
                fcntl.flock(_descriptors[path], fcntl.LOCK_UN)


def building() -> contextlib.AbstractContextManager[None]:
    """Any number of builds run at once, but none during `without_builds`."""
    return _builds_lock(fcntl.LOCK_SH)


def without_builds() -> contextlib.AbstractContextManager[None]:
    """Waits for the builds of all kettle processes, and keeps new ones from starting."""
    return _builds_lock(fcntl.LOCK_EX)


@contextlib.contextmanager
def _builds_lock(operation: int) -> Iterator[None]:
    """It only keeps timings quiet, so after the deadline the work goes on without it."""
    deadline = time.monotonic() + _BUILDS_TIMEOUT_S
    while not _try_to_lock(_BUILDS, operation) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    try:
        yield
    finally:
        if _BUILDS in _descriptors:
            fcntl.flock(_descriptors[_BUILDS], fcntl.LOCK_UN)


def _try_to_lock(path: Path, operation: int = fcntl.LOCK_EX) -> bool:
    if path not in _descriptors:
        _descriptors[path] = _open(path)
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(_descriptors[path], operation | fcntl.LOCK_NB)
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(_descriptors[path]), path.lstat()):
                with contextlib.suppress(PermissionError):  # another user's
                    os.utime(_descriptors[path])  # cleaners of /tmp go by age
                return True
        os.close(_descriptors.pop(path))  # it was removed, and others lock a new file
    return False


def _open(path: Path) -> int:
    """Read access is enough to lock a file."""
    try:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_CREAT)
        os.fchmod(descriptor, 0o444)
        return descriptor
