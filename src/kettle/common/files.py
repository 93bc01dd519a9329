"""Writing files: with a clear error, in one step, and under a name that is free."""

import itertools
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kettle.common.errors import MachineError
from kettle.common.text import slug

MAX_NAME_CHARS = 100


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MachineError(f"Cannot write to {folder}: {error.strerror}.") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An unused name beside `path`. What the block makes there takes the place of `path`.

    So a reader, a kill or a full disk never leaves half of a file.
    """
    draft = path.with_name(f".kettle-{secrets.token_hex(8)}")
    try:
        yield draft
        draft.replace(path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise


def write_atomically(path: Path, text: str) -> None:
    """Returns only once the text is on disk."""
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())


def safe_names(name: str) -> Iterator[str]:
    """NAME, NAME-2 and so on, made safe in a path, a URL and a shell."""
    stem = slug(name)[-MAX_NAME_CHARS:].strip("-") or "problem"
    return itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))


def unused_path(parent: Path, name: str, suffix: str = "") -> Path:
    paths = (parent / f"{each}{suffix}" for each in safe_names(name))
    return next(path for path in paths if not os.path.lexists(path))
