"""The lines of an append-only event log."""

import os
from codecs import BOM_UTF8
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from kettle.common.errors import UsageError
from kettle.records.base import explain
from kettle.records.events import Event

_BLOCK_BYTES = 2**14  # holds most events


def append_event(log: Path, event: Event) -> None:
    """Return only once the event is on disk, on a line of its own."""
    with log.open("a+b") as file:
        size = file.tell()
        file.seek(max(0, size - 1))
        if file.read(1) not in (b"", b"\n"):
            file.seek(0)
            if _is_torn(last := file.read().splitlines(keepends=True)[-1]):
                file.truncate(size - len(last))
            else:
                file.write(b"\n")
        file.write(event.model_dump_json().encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def read_events(log: Path) -> list[Event]:
    """Every whole event."""
    try:
        lines = _whole_lines(log.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {log}: {error.strerror}.") from error
    return [_parse(line, f"{log}, line {number},") for number, line in lines]


def read_ends(log: Path) -> tuple[Event, Event] | None:
    """The first and the last whole event, with nothing between them read. None: there is none."""
    try:
        with log.open("rb", buffering=_BLOCK_BYTES) as file:
            if not (head := next(filter(None, map(_whole_lines, file)), None)):
                return None
            start, step, tail = file.seek(0, os.SEEK_END), _BLOCK_BYTES, head[:0]
            while start > 0 and len(tail) < 2:  # the first may be only a line's end
                start, step = max(0, start - step), step * 4
                file.seek(start)
                tail = _whole_lines(file.read())
    except OSError as error:
        raise UsageError(f"Cannot read {log}: {error.strerror}.") from error
    first = _parse(head[0][1], f"The first line of {log}")
    return first, _parse(tail[-1][1], f"The last line of {log}")


def _whole_lines(data: bytes) -> list[tuple[int, bytes]]:
    """With their numbers, and without what an editor or a crash has left."""
    lines = data.splitlines(keepends=True)
    if lines and _is_torn(lines[-1]):
        lines.pop()
    bare = (line.removeprefix(BOM_UTF8).strip() for line in lines)
    return [(number, line) for number, line in enumerate(bare, start=1) if line]


def _is_torn(line: bytes) -> bool:
    """A write that was cut short: the start of an event, or the zeros that a crash can leave."""
    line = line.removeprefix(BOM_UTF8)
    if line.endswith((b"\n", b"\r")) or not line.startswith((b"{", b"\0")):
        return False
    try:
        from_json(line)
    except ValueError:
        return True
    return False


def _parse(line: bytes, where: str) -> Event:
    try:
        return _event_adapter().validate_json(line)
    except ValidationError as error:
        raise UsageError(
            f"{where} is not an event that this kettle can read ({explain(error)})."
        ) from error


@cache
def _event_adapter() -> TypeAdapter[Event]:
    return TypeAdapter(Event)
