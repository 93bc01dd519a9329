"""The files that a problem needs beside it, such as real weights: `FILES = {name: sha256}`.

A job carries only the hash. Reading the problem leaves a link of that name in the cache, and
there the judge looks for the file.
"""

import contextlib
import hashlib
import re
from pathlib import Path

from kettle.common.cache import default_cache_dir
from kettle.common.errors import UsageError
from kettle.common.files import replacing
from kettle.problems.source import declared_value

_LINKS = "files"
_NAME = re.compile(r"[^./\\\0][^/\\\0]{0,199}")
_SHA256 = re.compile(r"[0-9a-f]{64}")


def declared_files(source: str) -> dict[str, str]:
    """None where `FILES` has another form, as it is then the problem's own variable."""
    files = declared_value(source, "FILES")
    if isinstance(files, dict) and all(
        _NAME.fullmatch(str(name)) and _SHA256.fullmatch(str(digest))
        for name, digest in files.items()
    ):
        return {str(name): str(digest) for name, digest in files.items()}
    return {}


def link_files(source: str, folder: Path) -> None:
    for name, digest in declared_files(source).items():
        with contextlib.suppress(OSError):  # whoever needs the file says that it is missing
            _link(folder / name, digest)


def link_blob(path: Path) -> str | None:
    """The hash of a file that comes with none. It is remembered, as data sets are large."""
    try:
        status = path.stat()
        identity = f"{path.resolve()!r} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        known = default_cache_dir() / _LINKS / f"of-{hashlib.sha256(identity.encode()).hexdigest()}"
        if known.is_symlink():
            digest = known.readlink().name
        else:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        _link(path, digest)
        with contextlib.suppress(FileExistsError):
            known.symlink_to(digest)
    except OSError:
        return None
    return digest


def _link(path: Path, digest: str) -> None:
    link = default_cache_dir() / _LINKS / digest
    if path.is_file() and (link.is_symlink() or not link.exists()):
        link.parent.mkdir(parents=True, exist_ok=True)
        with replacing(link) as draft:
            draft.symlink_to(path.resolve())


def copy_file(name: str, digest: str, cache_dir: Path, folder: Path, limit_bytes: int) -> None:
    """Into `folder`, where it must not exist yet."""
    link = cache_dir / _LINKS / digest
    if not link.is_file():
        raise UsageError(
            f"The problem needs its file {name}. Put that beside the problem's own file, and run "
            "`kettle problems PROBLEM` on this machine, so that kettle knows where it is."
        )
    if link.stat().st_size > limit_bytes:
        raise UsageError(
            f"The problem's file {name} is larger than the limit of {limit_bytes:,} bytes "
            "(scratch_bytes)."
        )
    found = hashlib.sha256()
    with link.open("rb") as reader, (folder / name).open("xb") as writer:
        while block := reader.read(2**20):
            found.update(block)
            writer.write(block)
    if found.hexdigest() != digest:
        (folder / name).unlink()
        raise UsageError(f"The problem's file {name} does not have the SHA-256 that FILES gives.")
