"""Replacing a file in one step, so that a reader, a kill or a full disk never leaves half of it."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An unused name beside `path`. What the block makes there takes the place of `path`."""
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
