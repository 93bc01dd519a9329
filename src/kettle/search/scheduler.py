"""The one scheduler: it asks a strategy for the next episodes, and plays them side by side."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from kettle.common.errors import MachineError, UsageError
from kettle.executor.base import Executor
from kettle.executor.pool import Pool, PoolLost
from kettle.records.events import Event
from kettle.runs.episode_log import EpisodeLog, EpisodeStatus
from kettle.runs.folder import RunFolder
from kettle.search.strategies import STRATEGIES
from kettle.search.tally import RunTally, RunWatcher


@dataclass(eq=False)
class EpisodeQueue:
    """The episodes that share a limit, such as those of one model."""

    concurrency: int
    waiting: "deque[tuple[str, PlannedEpisode]]" = field(default_factory=deque)
    running: int = 0
    fault: UsageError | None = None  # such as no credit; other queues go on

    @property
    def has_room(self) -> bool:
        return bool(self.waiting) and not self.fault and self.running < self.concurrency


class PlannedEpisode(Protocol):
    @property
    def queue(self) -> EpisodeQueue: ...

    async def play(self, id_: str, scheduler: "Scheduler") -> None:
        """Begin the episode, or go on with it, and give its events to `scheduler.observe`."""


@dataclass
class Scheduler:
    folder: RunFolder
    statuses: Mapping[str, EpisodeStatus]  # as of when the strategy was last asked
    executor: Executor
    tally: RunTally
    watcher: RunWatcher
    concurrency: int
    cap: Callable[[], str | None] = lambda: None  # why no more may be spent, if that is so
    pool: Pool | None = None  # to spread episodes over its kinds of device, in place of `executor`

    async def run(
        self, planned: Mapping[str, PlannedEpisode], strategy: str = "independent"
    ) -> None:
        """An episode gets one try. If a fault cuts it short, the next start takes it up."""
        self.watcher.begin(self.tally)
        tried: set[str] = set()
        while (named := STRATEGIES[strategy](planned, self.statuses)).keys() - tried:
            for id_, episode in named.items():
                if id_ not in tried:
                    episode.queue.waiting.append((id_, episode))
            tried.update(named)
            queues = list(dict.fromkeys(episode.queue for episode in named.values()))
            await together(self._serve(queues) for _ in range(self.concurrency))
            self.statuses, _ = self.folder.statuses()

    def observe(self, log: EpisodeLog, event: Event) -> None:
        self.tally.count(event)
        self.watcher.observe(log, event)

    async def executor_for(self, id_: str) -> Executor | None:
        """An episode keeps to the kind of device that it began on. None: that kind has gone."""
        if self.pool is None:
            return self.executor
        begun = self.statuses.get(id_)
        try:
            return await self.pool.pinned(begun.device if begun else None)
        except MachineError as error:  # the episodes of other kinds of device can go on
            if isinstance(error, PoolLost) or not begun:
                raise
            self.tally.outcomes["machine_error"] += 1
            self.watcher.note(f"{id_} cannot go on. {error}")
            return None

    async def _serve(self, queues: list[EpisodeQueue]) -> None:
        while not self.cap() and (ready := [queue for queue in queues if queue.has_room]):
            # The fewest running first, so that a slow provider cannot take every place.
            queue = min(ready, key=lambda queue: (queue.running, -len(queue.waiting)))
            id_, episode = queue.waiting.popleft()
            queue.running += 1
            await episode.play(id_, self)
            queue.running -= 1
            if queue.fault and not queue.running:
                self.watcher.note(f"A model has stopped. {queue.fault}")


async def together(work: Iterable[Coroutine[Any, Any, None]]) -> None:
    """The first fault cancels the others, and is raised once they have all logged that."""
    try:
        async with asyncio.TaskGroup() as group:
            for each in work:
                group.create_task(each)
    except ExceptionGroup as faults:
        raise faults.exceptions[0] from None
