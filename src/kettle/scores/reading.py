"""Finding and reading the logs of many runs. One that cannot be read must not stop the rest."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from kettle.common.errors import UsageError
from kettle.common.text import file_stem, visible
from kettle.runs.episode_log import EpisodeLog
from kettle.runs.folder import EPISODES_FOLDER, RUN_FILE, RunFolder
from kettle.scores.summary import FoundLog, Summary, summarise

T = TypeVar("T")
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Unreadable:
    log: FoundLog
    message: str

    def warn(self) -> None:
        _logger.warning("Left out: %s", visible(self.message))

    @property
    def shareable(self) -> str:
        """Reports get shared, so they do not say where the run was kept."""
        short = "/".join([self.log.run, *self.log.path.parts[-3:]])
        return visible(self.message.replace(str(self.log.path), short))


def made_from_log(log: FoundLog, make: Callable[[FoundLog, EpisodeLog], T]) -> T | Unreadable:
    try:
        return make(log, EpisodeLog.read(log.path))
    except UsageError as error:
        return Unreadable(log, str(error))
    except (OverflowError, ValidationError):
        return Unreadable(log, f"{log.path} holds a number or a date that is out of range.")


def read_summaries(runs: dict[str, Path]) -> tuple[list[Summary], list[str]]:
    """Of every episode in these runs, and why any log could not be read."""
    read = [made_from_log(log, summarise) for log in find_logs(runs)]
    faults = [each for each in read if isinstance(each, Unreadable)]
    for fault in faults:
        fault.warn()
    return [each for each in read if isinstance(each, Summary)], [f.shareable for f in faults]


def name_runs(runs: Sequence[Path]) -> dict[str, Path]:
    """Each folder once, under the shortest end of its path that tells it from the others."""
    folders = list(dict.fromkeys(map(_run_folder, runs)))
    named = {}
    for folder in folders:
        others = [other.parts for other in folders if other != folder]
        depth = 1
        while any(other[-depth:] == folder.parts[-depth:] for other in others):
            depth += 1
        named["/".join(folder.parts[-depth:])] = folder
    # A folder's name need not be valid UTF-8.
    return {
        name.encode(errors="backslashreplace").decode(): folder for name, folder in named.items()
    }


def find_logs(runs: dict[str, Path]) -> list[FoundLog]:
    logs = []
    for run, folder in runs.items():
        for path in RunFolder(folder).logs():
            name = path.parts[-2]
            logs.append(FoundLog(path, run, f"episodes/{file_stem(name, f'{run}/{name}')}.html"))
    return logs


def _run_folder(run: Path) -> Path:
    try:
        if (run / RUN_FILE).is_file() or (run / EPISODES_FOLDER).is_dir():
            return run.resolve()
        exists = run.exists()
    except OSError as error:
        raise UsageError(f"Cannot read {run}: {error.strerror}.") from error
    if not exists:
        raise UsageError(f"There is no run at {run}.")
    raise UsageError(f"{run} is not a run folder: it has no {RUN_FILE} and no {EPISODES_FOLDER}/.")
