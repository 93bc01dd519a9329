"""One folder of the cache: whether kettle wrote it, and whether it is still as written."""

import json
import os
import re
import secrets
import stat
import time
import zlib
from contextlib import suppress
from pathlib import Path

KEY = "[0-9a-f]{32}"
DRAFT = "draft-"
_CHECKSUMS = ".kettle-checksums.json"
_FOLDER = re.compile(rf"{KEY}|{DRAFT}(?:{KEY}|\w{{8}})")
# Tells our folders that lack checksums: a killed build's, a damaged one, an earlier release's.
_PRODUCT = re.compile(
    r"(?:part|binding)\.o|(?:extension|libc10\w*|libtorch\w*)\.so|(?:check|symbols)\.txt"
    r"|(?:names|ceilings)\.json|host\.h|precompiled\.h(?:\.gch)?|jit\.tar"
)
_ALWAYS_READ_BYTES = 8 * 2**20
_TRUSTED_S = 86_400


def seal(folder: Path) -> None:
    checksums = {file.name: _checksum(file) for file in folder.iterdir()}
    (folder / _CHECKSUMS).write_text(json.dumps(checksums), encoding="utf-8")
    folder.chmod(0o755)


def is_whole(entry: Path) -> bool:
    """Reading a precompiled header would slow every hit.

    So a large file is read only after a write to it, after a boot, and once a day. The time of the
    checksums' file says when that last happened.
    """
    checksums = _checksums(entry)
    try:
        read_at = (entry / _CHECKSUMS).stat().st_mtime
        recent = 0 <= time.time() - read_at < min(_TRUSTED_S, time.monotonic())
        statuses = {name: (entry / name).stat() for name in checksums}
        due = [
            name
            for name, status in statuses.items()
            if not (recent and status.st_size > _ALWAYS_READ_BYTES and status.st_ctime < read_at)
        ]
        if any(_checksum(entry / name) != checksums[name] for name in due):
            return False
    except OSError:
        return False
    if any(statuses[name].st_size > _ALWAYS_READ_BYTES for name in due):
        with suppress(OSError):
            os.utime(entry / _CHECKSUMS)
    return bool(checksums)


def is_ours(entry: Path) -> bool:
    """The cache may be a folder that the user keeps things in too, so a name proves nothing."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if _FOLDER.fullmatch(entry.name) and not entry.is_symlink():
            return 0 < len(_own_files(entry)) == len(list(entry.iterdir()))
    return False


def remove(entry: Path) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):  # another process was first
        # Renamed first, so that nobody finds half of it.
        draft = entry.rename(entry.with_name(DRAFT + secrets.token_hex(16)))
        for file in [] if draft.is_symlink() else _own_files(draft):
            file.unlink()
        with suppress(OSError):
            draft.rmdir()


def _own_files(entry: Path) -> list[Path]:
    listed = {_CHECKSUMS, *_checksums(entry)}
    may_be_writable = entry.name.startswith(DRAFT) or (entry / _CHECKSUMS).exists()

    def is_own(name: str, mode: int) -> bool:
        is_product = _PRODUCT.fullmatch(name) and (may_be_writable or not mode & 0o222)
        return stat.S_ISREG(mode) and bool(name in listed or is_product)

    return [file for file in entry.iterdir() if is_own(file.name, file.lstat().st_mode)]


def _checksums(entry: Path) -> dict[str, object]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((entry / _CHECKSUMS).read_bytes()))
    return {}


def _checksum(file: Path) -> str:
    size = crc = 0
    with file.open("rb") as reader:
        while block := reader.read(2**20):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return f"{size}:{crc:08x}"
