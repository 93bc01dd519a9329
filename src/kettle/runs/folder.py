"""A run folder: its layout, its run.json and its lock. No earlier work is ever written over."""

import os
import secrets
import socket
import warnings
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import TypeVar

import filelock
from pydantic import TypeAdapter, ValidationError

from kettle.common.errors import UsageError
from kettle.common.files import unused_path, write_atomically, writing
from kettle.runs.episode_log import EpisodeLog, EpisodeStatus, NotBegun, read_status, store_kernels
from kettle.runs.run_file import RegradeRun, Run, SweepRun

RUN_FILE = "run.json"
EPISODES_FOLDER = "episodes"
EVENTS_FILE = "events.jsonl"
REPORT_FOLDER = "report"
LOCK_FILE = ".kettle-lock"
MENDING = "Mend it, or remove its folder to have that episode run again."

ResumableRun = TypeVar("ResumableRun", Run, SweepRun, RegradeRun)


def default_run_folder() -> Path:
    """A new name under runs/. The random part keeps apart runs that start in the same second."""
    return Path("runs", f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")


@cache
def _any_run() -> TypeAdapter[Run | SweepRun | RegradeRun]:
    return TypeAdapter(Run | SweepRun | RegradeRun)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def report(self) -> Path:
        return self.path / REPORT_FOLDER

    def log_path(self, episode_id: str) -> Path:
        return self.path / EPISODES_FOLDER / episode_id / EVENTS_FILE

    def logs(self) -> list[Path]:
        found = (self.path / EPISODES_FOLDER).glob(f"*/{EVENTS_FILE}")
        return sorted(found, key=lambda log: log.parts[-2])

    def episodes(self) -> Iterator[tuple[str, EpisodeLog]]:
        """With their ids. A log that cannot be read is left out, with a warning."""
        for path in self.logs():
            try:
                with suppress(NotBegun):
                    yield path.parts[-2], EpisodeLog.read(path)
            except UsageError as error:
                warnings.warn(f"Left out: {error}", stacklevel=2)

    def statuses(self) -> tuple[dict[str, EpisodeStatus], dict[str, str]]:
        """By episode id, what each log holds, and what to say of each that cannot be read."""
        statuses, unreadable = {}, {}
        for path in self.logs():
            try:
                with suppress(NotBegun):
                    statuses[path.parts[-2]] = read_status(path)
            except UsageError as error:
                unreadable[path.parts[-2]] = f"Left out: {error} {MENDING}"
        return statuses, unreadable

    def new_episode(self, problem_name: str) -> str:
        """An id that no other process has, since this one made its folder."""
        with writing(self.path):
            while True:
                folder = unused_path(self.path / EPISODES_FOLDER, problem_name)
                with suppress(FileExistsError):  # another process was first
                    folder.mkdir(parents=True)
                    return folder.name

    def discard(self, episode_id: str) -> None:
        """Files that the user has put beside the log stay."""
        log = self.log_path(episode_id)
        with writing(self.path):
            store_kernels(log, None)
            log.unlink()
        with suppress(OSError):
            log.parent.rmdir()

    def check_unused(self) -> None:
        for name in (RUN_FILE, EPISODES_FOLDER, REPORT_FOLDER):
            if os.path.lexists(self.path / name):
                raise UsageError(
                    f"{self.path} already holds {name}, and kettle never writes over a run. "
                    "Choose another folder with --out."
                )

    def create(self, run: Run, *, shared: bool = False) -> None:
        try:
            # Of two processes that want the folder for themselves, only one can make this.
            (self.path / EPISODES_FOLDER).mkdir(parents=True, exist_ok=shared)
        except OSError as error:
            self.check_unused()
            raise UsageError(f"Cannot make the run folder {self.path}: {error.strerror}.") from None
        self.write(run)

    def join(self, run: Run) -> None:
        """Make the run, unless the same kind of work has. Any number of processes may add to it."""
        if not os.path.lexists(self.path / RUN_FILE):
            self.create(run, shared=True)
        with suppress(ValidationError):
            if Run.model_validate_json(self._run_file() or b"").model == run.model:
                return
        raise UsageError(f"{self.path} holds another kind of run. Choose another folder.")

    def write(self, run: Run | SweepRun | RegradeRun) -> None:
        with writing(self.path):
            write_atomically(self.path / RUN_FILE, run.model_dump_json(indent=2) + "\n")

    def record(self) -> Run | SweepRun | RegradeRun | None:
        """Its run.json, of whatever kind, if it has one."""
        if (content := self._run_file()) is None:
            return None
        try:
            return _any_run().validate_json(content)
        except ValidationError:
            raise UsageError(f"{self.path / RUN_FILE} is not one that kettle can read.") from None

    def read(self, kind: type[ResumableRun]) -> ResumableRun | None:
        """None if the folder holds no run. Refuses one that holds another kind of run."""
        if (content := self._run_file()) is None:
            self.check_unused()
            return None
        try:
            return kind.model_validate_json(content)
        except ValidationError:
            name = "search" if kind is Run else kind.model_fields["kind"].default
            raise UsageError(
                f"{self.path} holds a run that is not a {name} which this kettle can resume. "
                "Choose another folder with --out."
            ) from None

    @contextmanager
    def locked(self, kind: type[ResumableRun]) -> Iterator[None]:
        """An OS lock, so a process that is killed leaves nothing in the next one's way."""
        self.read(kind)  # a folder that is refused is left as it was
        folder, is_new = self.path, not self.path.exists()
        lock, holder = filelock.FileLock(folder / LOCK_FILE), folder / f"{LOCK_FILE}-holder"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            who = "another process"
            with suppress(OSError):
                who = holder.read_text(encoding="utf-8", errors="replace")[:200] or who
            raise UsageError(
                f"{folder} is in use by {who}. Wait for it to end, or stop it."
            ) from None
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise UsageError(f"Cannot use the run folder {folder}: {error.strerror}.") from error
        try:
            with writing(folder):
                holder.write_text(
                    f"process {os.getpid()} on {socket.gethostname()}", encoding="utf-8"
                )
            yield
        finally:
            with suppress(OSError):
                holder.unlink()
                if is_new and not (folder / RUN_FILE).exists():  # the run never began
                    (folder / LOCK_FILE).unlink()
                    folder.rmdir()
            lock.release()

    def _run_file(self) -> bytes | None:
        try:
            return (self.path / RUN_FILE).read_bytes().removeprefix(BOM_UTF8)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise UsageError(f"Cannot read {self.path / RUN_FILE}: {error.strerror}.") from error
