"""The one scheduler: it asks for the next episodes, and plays them side by side."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from kettle.agent.briefing import Briefings
from kettle.common.errors import MachineError, UsageError
from kettle.executor.base import Executor
from kettle.executor.pool import Pool, PoolLost
from kettle.records.events import Event
from kettle.runs.episode_log import EpisodeLog, EpisodeStatus
from kettle.runs.folder import RunFolder
from kettle.search.tally import RunTally, RunWatcher

T = TypeVar("T")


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


# Names episodes by id. It is asked again when those have ended, until it names no new one.
Source = Callable[[], Mapping[str, PlannedEpisode]]


def unfinished(planned: Mapping[str, T], statuses: Mapping[str, EpisodeStatus]) -> dict[str, T]:
    """Those that have begun come first, since they are partly paid for."""
    begun = [id_ for id_, status in statuses.items() if id_ in planned and not status.is_finished]
    fresh = [id_ for id_ in planned if id_ not in statuses]
    return {id_: planned[id_] for id_ in (*begun, *fresh)}


@dataclass
class Scheduler:
    folder: RunFolder
    statuses: Mapping[str, EpisodeStatus]  # as of this start
    executor: Executor
    tally: RunTally
    watcher: RunWatcher
    concurrency: int
    cap: Callable[[], str | None] = lambda: None  # why no more may be spent, if that is so
    pool: Pool | None = None  # to spread episodes over its kinds of device, in place of `executor`
    briefings: Briefings = field(default_factory=Briefings)

    async def run(self, planned: Mapping[str, PlannedEpisode]) -> None:
        """For episodes of which none builds on another."""
        self.watcher.begin(self.tally)
        await self.search([lambda: unfinished(planned, self.statuses)])

    async def search(self, sources: Iterable[Source]) -> None:
        """No source waits for another.

        An episode gets one try. If a fault cuts it short, the next start takes it up.
        """
        source_of: dict[str, Source] = {}
        left: Counter[Source] = Counter()
        queues: dict[EpisodeQueue, None] = {}  # a set that keeps its order

        def ask(source: Source) -> None:
            for id_, episode in source().items():
                if id_ not in source_of:
                    source_of[id_] = source
                    left[source] += 1
                    queues[episode.queue] = None
                    episode.queue.waiting.append((id_, episode))

        def fill() -> None:
            while queue := self._next_queue(queues):
                queue.running += 1
                group.create_task(play(*queue.waiting.popleft()))

        async def play(id_: str, episode: PlannedEpisode) -> None:
            await episode.play(id_, self)
            queue, source = episode.queue, source_of[id_]
            queue.running -= 1
            left[source] -= 1
            if queue.fault and not queue.running:
                self.watcher.note(f"A model has stopped. {queue.fault}")
            if not left[source]:
                ask(source)
            fill()

        with _first_fault():
            async with asyncio.TaskGroup() as group:
                for source in sources:
                    ask(source)
                fill()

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

    def _next_queue(self, queues: Collection[EpisodeQueue]) -> EpisodeQueue | None:
        if self.cap() or sum(queue.running for queue in queues) >= self.concurrency:
            return None
        # The fewest running first, so that a slow provider cannot take every place.
        ready = (queue for queue in queues if queue.has_room)
        return min(ready, key=lambda queue: (queue.running, -len(queue.waiting)), default=None)


async def together(work: Iterable[Coroutine[Any, Any, None]]) -> None:
    with _first_fault():
        async with asyncio.TaskGroup() as group:
            for each in work:
                group.create_task(each)


@contextmanager
def _first_fault() -> Iterator[None]:
    """In a task group, it cancels the others, and is raised once they have all logged that."""
    try:
        yield
    except ExceptionGroup as faults:
        raise faults.exceptions[0] from None
