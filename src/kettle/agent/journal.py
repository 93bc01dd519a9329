"""An episode's events: on disk first, then in its state."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Self

from kettle.agent.folder import new_name, writing
from kettle.agent.state import State
from kettle.common.errors import UsageError
from kettle.records.events import EpisodeEnded, EpisodeStarted, Event, ToolFinished
from kettle.runs.layout import EVENTS_FILE, SOLUTION_FILE, append_event, read_events

# Called with the episode's id and each new event, once the event is on disk.
Observer = Callable[[str, Event], None]


class Journal:
    def __init__(self, folder: Path | None, started: EpisodeStarted, observer: Observer | None):
        """With no folder, nothing is stored."""
        self.state = State(started)
        self._folder = folder
        self._observer = observer

    @classmethod
    def begin(
        cls, folder: Path | None, started: EpisodeStarted, observer: Observer | None = None
    ) -> Self:
        if folder:
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
        journal = cls(folder, started, observer)
        journal.record(started)
        return journal

    @classmethod
    def read(cls, folder: Path, observer: Observer | None = None) -> Self | None:
        """None if the episode has not begun."""
        log = folder / EVENTS_FILE
        events = read_events(log) if log.exists() else []
        if not events:
            return None
        if not isinstance(events[0], EpisodeStarted):
            raise UsageError(f"{log} does not begin with episode_started, so it cannot be resumed.")
        journal = cls(folder, events[0], observer)
        for event in events:
            journal.state.apply(event)
        return journal

    def record(self, event: Event) -> None:
        if self._folder:
            with writing(self._folder):
                _store(self._folder, event)
        self.state.apply(event)
        if self._observer:
            self._observer(self.state.started.episode_id, event)


def remove_solution(folder: Path, coming: str = "") -> None:
    """Only if kettle wrote it: for an ending that is taken back, or just before a kill."""
    file, log = folder / SOLUTION_FILE, folder / EVENTS_FILE
    if file.is_file() and not file.is_symlink():
        logged = [
            e.solution for e in read_events(log) if isinstance(e, EpisodeEnded | ToolFinished)
        ]
        content = file.read_bytes()
        if any((each or "").encode().startswith(content) for each in (coming, *logged)):
            file.unlink()


def _store(folder: Path, event: Event) -> None:
    if isinstance(event, EpisodeEnded):
        remove_solution(folder, event.solution or "")
        if event.solution is not None:
            if os.path.lexists(file := folder / SOLUTION_FILE):  # the user's
                file.rename(new_name(folder, "solution_yours", ".py"))
            file.write_bytes(event.solution.encode())
    append_event(folder / EVENTS_FILE, event)
