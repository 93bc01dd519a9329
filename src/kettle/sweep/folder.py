"""A run folder that one process at a time adds to, and what its episodes have come to."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import filelock
from pydantic import ValidationError

from kettle.agent.folder import check_unused, writing
from kettle.agent.journal import remove_solution
from kettle.common.errors import UsageError
from kettle.records.events import RESUMABLE, EpisodeEnded, EpisodeStarted, Event, ModelReplied
from kettle.records.totals import totals
from kettle.report.site import check_site
from kettle.runs.layout import (
    EPISODES_FOLDER,
    EVENTS_FILE,
    REPORT_FOLDER,
    RUN_FILE,
    RegradeRun,
    SweepRun,
    event_logs,
    read_ends,
    read_events,
)

LOCK_FILE = ".kettle-lock"

Kind = TypeVar("Kind", SweepRun, RegradeRun)


@dataclass(frozen=True, slots=True)
class Stored:
    """What resuming needs to know of one episode's log."""

    label: str
    problem: str
    device: str
    outcome: str
    has_replies: bool
    tokens: int | None
    cost_usd: float | None

    @property
    def is_finished(self) -> bool:
        return self.outcome not in RESUMABLE

    @property
    def holds_work(self) -> bool:
        return self.is_finished or self.has_replies


def read_start_and_last(log: Path) -> tuple[EpisodeStarted, Event] | None:
    """None if the episode has not begun."""
    if (ends := read_ends(log)) is None:
        return None
    if not isinstance(ends[0], EpisodeStarted):
        raise UsageError(f"{log} does not begin with episode_started.")
    return ends[0], ends[1]


def read_stored(folder: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """By episode id, what each log holds, and what to say of each that cannot be read.

    Only the logs of unfinished episodes are read whole.
    """
    stored, unreadable = {}, {}
    for log in event_logs(folder):
        try:
            if ends := read_start_and_last(log):
                stored[log.parent.name] = _sum_up(log, *ends)
        except UsageError as error:
            advice = "Mend it, or remove its folder to have that episode run again."
            unreadable[log.parent.name] = f"Left out: {error} {advice}"
    return stored, unreadable


def _sum_up(log: Path, started: EpisodeStarted, last: Event) -> Stored:
    if isinstance(last, EpisodeEnded) and last.ending not in RESUMABLE:
        has_replies, tokens, cost_usd = True, last.tokens, last.cost_usd
    else:
        replies = [event for event in read_events(log) if isinstance(event, ModelReplied)]
        used = totals(replies)
        has_replies, tokens, cost_usd = bool(replies), used.tokens, used.cost_usd
    return Stored(
        label=started.label or started.model,
        problem=started.problem.name,
        device=started.machine.device.name,
        outcome=last.verdict_or_ending if isinstance(last, EpisodeEnded) else "interrupted",
        has_replies=has_replies,
        tokens=tokens,
        cost_usd=cost_usd,
    )


def discard(folder: Path, episode_id: str) -> None:
    """Files that the user has put beside the log stay."""
    place = folder / EPISODES_FOLDER / episode_id
    with writing(folder):
        remove_solution(place)
        (place / EVENTS_FILE).unlink()
    with suppress(OSError):
        place.rmdir()


def read_record(folder: Path, kind: type[Kind]) -> Kind | None:
    """None if the folder holds no run. Refuses one that holds another kind of run."""
    try:
        return kind.model_validate_json((folder / RUN_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        check_unused(folder)
        return None
    except OSError as error:
        raise UsageError(f"Cannot read {folder / RUN_FILE}: {error.strerror}.") from error
    except ValidationError:
        name = kind.model_fields["kind"].default
        raise UsageError(
            f"{folder} holds a run that is not a {name} which this kettle can resume. "
            "Choose another folder with --out."
        ) from None


def write_record(folder: Path, record: SweepRun | RegradeRun) -> None:
    """In one step, so that a kill or a full disk leaves the old one whole."""
    draft = folder / f".kettle-{RUN_FILE}"
    with writing(folder):
        with draft.open("wb") as file:
            file.write(record.model_dump_json(indent=2).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(folder / RUN_FILE)


@contextmanager
def locked(folder: Path, kind: type[Kind]) -> Iterator[None]:
    """An OS lock, so a process that is killed leaves nothing in the next one's way."""
    read_record(folder, kind)  # a folder that is refused is left as it was
    check_site(folder / REPORT_FOLDER)
    is_new = not folder.exists()
    lock, holder = filelock.FileLock(folder / LOCK_FILE), folder / f"{LOCK_FILE}-holder"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        who = "another process"
        with suppress(OSError):
            who = holder.read_text(encoding="utf-8", errors="replace")[:200] or who
        raise UsageError(f"{folder} is in use by {who}. Wait for it to end, or stop it.") from None
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise UsageError(f"Cannot use the run folder {folder}: {error.strerror}.") from error
    try:
        with writing(folder):
            holder.write_text(f"process {os.getpid()} on {socket.gethostname()}", encoding="utf-8")
        yield
    finally:
        with suppress(OSError):
            holder.unlink()
            if is_new and not (folder / RUN_FILE).exists():  # the run never began
                (folder / LOCK_FILE).unlink()
                folder.rmdir()
        lock.release()
