"""A run folder on disk: its layout, and the append-only event logs in it."""

import os
from codecs import BOM_UTF8
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError
from pydantic_core import from_json

from kettle.common.errors import UsageError
from kettle.records.base import Record
from kettle.records.device import Machine
from kettle.records.events import Budget, Event, ModelOptions, Timestamped
from kettle.records.job import Settings

RUN_FILE = "run.json"
EPISODES_FOLDER = "episodes"
EVENTS_FILE = "events.jsonl"
SOLUTION_FILE = "solution.py"
REPORT_FOLDER = "report"
_BLOCK_BYTES = 2**14  # holds most events


class Run(Timestamped):
    """The run.json of one model on some problems."""

    format_version: Literal[1] = 1
    model: str
    model_options: ModelOptions = ModelOptions()
    backend: str
    tools: tuple[str, ...]
    settings: Settings
    budget: Budget
    environment: Machine


class SweptModel(ModelOptions):
    model: str


class SweptProblem(Record):
    """Texts are kept as SHA-256 digests."""

    source: str
    start_from: str | None = None
    source_gpu: str | None = None


class SweepTerms(Record):
    """All that gives a sweep's episodes their meaning, under the config's own keys."""

    settings: Settings
    budget: Budget
    fallback: bool
    hide_speedup: bool
    prompts: str | None  # a digest of the user's templates
    models: dict[str, SweptModel]  # by label
    problems: dict[str, SweptProblem]  # by name


class SweepRun(SweepTerms, Timestamped):
    """The run.json of a sweep, as of its latest start."""

    format_version: Literal[1] = 1
    kind: Literal["sweep"] = "sweep"
    planned: int
    environment: Machine


class RegradeRun(Timestamped):
    """The run.json of a regrade. Its episodes' logs hold their settings."""

    format_version: Literal[1] = 1
    kind: Literal["regrade"] = "regrade"
    origin: str  # the name of the folder that the solutions came from
    planned: int
    environment: Machine


def event_logs(run_folder: Path) -> list[Path]:
    return sorted((run_folder / EPISODES_FOLDER).glob(f"*/{EVENTS_FILE}"), key=_episode_id)


def _episode_id(log: Path) -> str:
    return log.parts[-2]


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
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the line"
        raise UsageError(
            f"{where} is not an event that this kettle can read ({place}: {first['msg']})."
        ) from error


@cache
def _event_adapter() -> TypeAdapter[Event]:
    return TypeAdapter(Event)
