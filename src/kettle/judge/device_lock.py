"""One evaluation at a time on a device, across all kettle processes that share a /tmp."""

import contextlib
import fcntl
import os
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kettle.records.job_record import JobFailed

# Seldom, since the holder may be a thread of this process, which each poll would interrupt.
_POLL_S, _NEXT_IN_LINE_POLL_S = 0.02, 0.002
_REPORT_EVERY_S = 5
_TIMEOUT_S = 3600
_BUILDS_TIMEOUT_S = 300

_RANGE = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length, pid
_TICKET_BYTES = 4096  # more than the seconds that a waiter can wait
_STALE_S = 3


class DeviceLock:
    """First come, first served. One serves one job.

    These are the OS's locks, so a killed holder or waiter leaves nothing behind.
    """

    def __init__(self, identities: Sequence[str], progress: Callable[[str], None]) -> None:
        self.waited_s = self.held_s = 0.0
        self.on_release: Callable[[], None] = lambda: None
        self._progress = progress
        self._holder: int | None = None
        self._since = 0.0
        # In one order everywhere, so that two jobs never each hold what the other waits for.
        # Not in TMPDIR, which differs between users.
        self._paths = [Path(f"/tmp/kettle-{identity}.lock") for identity in sorted(identities)]
        self._taken = contextlib.ExitStack()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        if self.is_mine():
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
        mine = self.is_mine()
        if mine:
            self._release()
        yield
        if mine:
            self._acquire()

    def is_mine(self) -> bool:
        return self._holder == threading.get_ident()

    def _acquire(self) -> None:
        start = time.monotonic()
        with contextlib.ExitStack() as taken:
            for file in map(_LockFile, self._paths):
                taken.callback(file.close)
                self._wait_for(file, start)
            self._taken = taken.pop_all()
        self._holder, self._since = threading.get_ident(), time.monotonic()
        self.waited_s += self._since - start

    def _wait_for(self, file: "_LockFile", start: float) -> None:
        ticket, next_report = _Ticket(file), start + 0.5
        while not ((is_next := ticket.is_next()) and file.try_to_lock()):
            now = time.monotonic()
            if now > start + _TIMEOUT_S:
                message = f"Other evaluations kept the device busy for {_TIMEOUT_S} s."
                raise JobFailed("harness_error", "device_busy", message)
            if now > next_report:
                self._progress("Waiting for the device")
                next_report = now + _REPORT_EVERY_S
            time.sleep(_NEXT_IN_LINE_POLL_S if is_next else _POLL_S)
        ticket.hand_in()

    def _release(self) -> None:
        if self.is_mine():  # not after a failure while it was released
            self.held_s += time.monotonic() - self._since
            self._holder = None
            self._taken.close()
            self.on_release()


class _LockFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor: int | None = None

    def fileno(self) -> int:
        """Read access is enough to lock a file."""
        if self._descriptor is None:
            try:
                self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW)
            except FileNotFoundError:
                self._descriptor = os.open(self._path, os.O_RDONLY | os.O_NOFOLLOW | os.O_CREAT)
                os.fchmod(self._descriptor, 0o444)
        return self._descriptor

    def try_to_lock(self, operation: int = fcntl.LOCK_EX) -> bool:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(self, operation | fcntl.LOCK_NB)
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(self.fileno()), self._path.lstat()):
                    with contextlib.suppress(PermissionError):  # another user's
                        os.utime(self.fileno())  # cleaners of /tmp go by age
                    return True
            self.close()  # it was removed, and others lock a new file
        return False

    def close(self) -> None:
        if self._descriptor is not None:
            fcntl.flock(self, fcntl.LOCK_UN)  # a child may have a copy of the descriptor
            os.close(self._descriptor)
            self._descriptor = None


class _Ticket:
    """A place in the queue: a shared lock on some bytes of the file, beside its `flock`.

    The bytes start at the time of arrival, and there is one more for each second that the waiter
    has been seen waiting. So the others can pass one that was suspended.
    """

    def __init__(self, file: _LockFile) -> None:
        self._file = file
        self._start = time.monotonic_ns() // 1000 * _TICKET_BYTES

    def is_next(self) -> bool:
        try:
            self._ask(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, self._start, _age_s(self._start) + 1)
            return not self._anyone_between(0, self._start)
        except OSError:  # an emulated kernel may lack these locks, which only keep the order
            return True

    def hand_in(self) -> None:
        with contextlib.suppress(OSError):
            self._ask(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, self._start, _TICKET_BYTES)

    def _anyone_between(self, first: int, end: int) -> bool:
        if first >= end:
            return False
        kind, _, start, length, _ = self._ask(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, first, end - first)
        return kind != fcntl.F_UNLCK and (
            _age_s(start) < length + _STALE_S
            or self._anyone_between(first, start)
            or self._anyone_between(start + length if length else end, end)
        )

    def _ask(self, command: int, kind: int, start: int, length: int) -> tuple[int, ...]:
        asked = _RANGE.pack(kind, os.SEEK_SET, start, length, 0)
        return _RANGE.unpack(fcntl.fcntl(self._file, command, asked))


def _age_s(ticket_start: int) -> int:
    return int(time.monotonic() - ticket_start / _TICKET_BYTES / 1e6)


class _Builds(threading.local):
    """A thread's own build turns its exclusive lock into a shared one, and does not wait for it."""

    def __init__(self) -> None:
        self.file = _LockFile(Path("/tmp/kettle-builds.lock"))


_builds = _Builds()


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
    while not _builds.file.try_to_lock(operation) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    try:
        yield
    finally:
        _builds.file.close()
