"""What kettle can make again, by key. An entry is a folder of read-only files that appears whole.

`Cache` finds, publishes, locks and trims entries; entries.py checks and removes a single one.
"""

import errno
import hashlib
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from kettle.common.cache import entries
from kettle.common.errors import MachineError

SIZE_CAP_BYTES = 8 * 2**30
_IN_USE_S = 900  # an entry used this recently may be in a running build
_TRIM_EVERY_S = 60
_PUBLISH_S = 120


def default_cache_dir() -> Path:
    if chosen := os.environ.get("KETTLE_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kettle").absolute()


def make_key(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


class NotAFileError(Exception):
    """A compiler left nothing, or a link or a special file, where its product should be."""


def copy_out(source: Path, target: Path) -> None:
    """Copies a file that a confined program wrote, without following it anywhere."""
    try:
        descriptor = os.open(source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        raise NotAFileError(source.name) from error
    try:
        status = os.fstat(descriptor)
        # The blocks on disk bound the copy: a sparse file can claim any size.
        oversized = status.st_size > max(16 * 512 * status.st_blocks, 2**30)
        if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1 or oversized:
            raise NotAFileError(source.name)
        with open(descriptor, "rb", closefd=False) as reader, target.open("xb") as writer:
            shutil.copyfileobj(reader, writer, 2**20)
    finally:
        os.close(descriptor)
    target.chmod(0o444)


class Cache:
    """Raises MachineError, with the remedy, where the folder cannot be used."""

    def __init__(self, cache_dir: Path, cap_bytes: int = SIZE_CAP_BYTES) -> None:
        self._root = cache_dir.resolve() / "build"
        self._entries, self._locks = self._root / "entries", self._root / "locks"
        self._trimmed = self._locks / make_key("trimmed")  # its time is that of the last trim
        self._cap_bytes = cap_bytes

    def prepare(self) -> None:
        with self._faults():
            for folder in (self._entries, self._locks):
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()

    def find(self, key: str) -> Path | None:
        """None for a damaged entry too, which is then built again."""
        entry = self._entries / key
        with self._faults():
            try:
                os.utime(entry)  # the time of last use
            except FileNotFoundError:
                return None
        return entry if entries.is_whole(entry) else None

    def publish(self, key: str, files: Sequence[Path], *, replace: bool = False) -> Path:
        """Copies the files in. Unless told to replace it, an entry that came first stays."""
        self.prepare()
        entry = self._entries / key
        with self._faults():
            with tempfile.TemporaryDirectory(prefix=entries.DRAFT, dir=self._entries) as draft:
                for file in files:
                    copy_out(file, Path(draft, file.name))
                entries.seal(Path(draft))
                with self.lock(make_key("publish"), _PUBLISH_S):
                    if replace or self.find(key) is None:
                        entries.remove(entry)
                        Path(draft).rename(entry)
            stamp = self._trimmed
            if not stamp.exists() or time.time() - stamp.stat().st_mtime > _TRIM_EVERY_S:
                stamp.touch()
                self.trim()
        return entry

    def trim(self) -> None:
        """Drops the entries unused for longest until the rest fit, and killed builds' drafts."""
        sized = self._own_entries()
        total = sum(size for _, size, _ in sized)
        for used, size, entry in sorted(sized):
            unwanted = total > self._cap_bytes or entry.name.startswith(entries.DRAFT)
            if unwanted and time.time() - used > _IN_USE_S:
                with suppress(OSError):
                    entries.remove(entry)
                total -= size

    def clear(self) -> None:
        """Removes every build product, and nothing else."""
        with self._faults():
            own = self._own_entries()
            for _, _, entry in own:
                entries.remove(entry)
            if not own:
                return
            locks = [f for f in self._locks.glob("*") if re.fullmatch(entries.KEY, f.name)]
            for file in (*locks, self._root / "trimmed"):  # an earlier release's stamp
                with suppress(FileNotFoundError):
                    if file.is_file() and file.lstat().st_size == 0:
                        file.unlink()
        for folder in (self._entries, self._locks, self._root):
            with suppress(OSError):  # unless it is empty
                folder.rmdir()

    def size_bytes(self) -> int:
        return sum(size for _, size, _ in self._own_entries())

    @contextmanager
    def lock(self, key: str, timeout_s: float) -> Iterator[None]:
        """Spans threads and processes, and ends with its holder, however that ends."""
        with self._faults():
            self._locks.mkdir(parents=True, exist_ok=True)
            try:
                held = filelock.FileLock(self._locks / key).acquire(timeout_s)
            except filelock.Timeout:
                raise MachineError(
                    f"Another kettle process has held {self._locks / key} for {timeout_s:.0f} s."
                ) from None
        with held:
            yield

    def _own_entries(self) -> list[tuple[float, int, Path]]:
        """Each with the time of its last use and its size."""
        found = []
        for entry in self._entries.iterdir() if self._entries.is_dir() else ():
            with suppress(FileNotFoundError, PermissionError):  # removed, or another user's draft
                if entries.is_ours(entry):
                    size = sum(file.stat().st_size for file in entry.iterdir())
                    found.append((entry.stat().st_mtime, size, entry))
        return found

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            cause = "the disk is full" if full else error.strerror
            remedy = "Make room, or name another folder" if full else "Name a folder of your own"
            raise MachineError(
                f"Cannot write to the cache {self._root}: {cause}. {remedy} in KETTLE_CACHE_DIR."
            ) from error
