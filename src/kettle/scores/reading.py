"""Reading many logs, where one that cannot be read must not stop the rest."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from kettle.common.errors import UsageError
from kettle.common.text import visible
from kettle.runs.episode_log import Episode, read_episode
from kettle.runs.finding import Log, find_logs, name_runs
from kettle.scores.summary import Summary, summarise

T = TypeVar("T")
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Unreadable:
    log: Log
    message: str

    def warn(self) -> None:
        _logger.warning("Left out: %s", visible(self.message))

    @property
    def shareable(self) -> str:
        """Reports get shared, so they do not say where the run was kept."""
        short = "/".join([self.log.run, *self.log.path.parts[-3:]])
        return visible(self.message.replace(str(self.log.path), short))


def made_from_log(log: Log, make: Callable[[Log, Episode], T]) -> T | Unreadable:
    try:
        return make(log, read_episode(log.path))
    except UsageError as error:
        return Unreadable(log, str(error))
    except (OverflowError, ValidationError):
        return Unreadable(log, f"{log.path} holds a number or a date that is out of range.")


def read_summaries(runs: Sequence[Path]) -> tuple[list[Summary], list[str]]:
    """Of every episode in these runs, and why any log could not be read."""
    read = [made_from_log(log, summarise) for log in find_logs(name_runs(runs))]
    faults = [each for each in read if isinstance(each, Unreadable)]
    for fault in faults:
        fault.warn()
    return [each for each in read if isinstance(each, Summary)], [f.shareable for f in faults]
