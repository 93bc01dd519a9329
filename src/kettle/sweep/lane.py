"""One model's part of a sweep: its queue of episodes, its rate limits, and why it has stopped."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

from kettle.agent.journal import Observer
from kettle.agent.model import Halted
from kettle.agent.plan import Plan, resolve
from kettle.agent.providers.table import open_model
from kettle.agent.run import play_episode
from kettle.common.errors import UsageError, spelled
from kettle.executor.base import Executor
from kettle.records.device import Machine
from kettle.records.events import Event, ModelReplied
from kettle.runs.layout import EPISODES_FOLDER
from kettle.search.limiter import RateLimiter
from kettle.sweep.config import as_key
from kettle.sweep.plan import Cell, Sweep

# A guess at a first request, which its reply corrects.
PROMPT_TOKENS = 2000
CHARS_PER_TOKEN = 3


class Lane:
    def __init__(self, sweep: Sweep, label: str) -> None:
        self.label = label
        self.queue: deque[Cell] = deque()
        self.running = 0
        self.fault: UsageError | None = None  # such as no credit; other models go on
        self._sweep = sweep
        entry = sweep.models[label]
        self._concurrency = entry.concurrency or sweep.config.concurrency
        self._limiter = RateLimiter(entry.requests_per_minute, entry.tokens_per_minute)
        self._plans: dict[tuple[str | None, str], Plan] = {}
        with self.blaming():
            self.model = open_model(sweep.model_config(label))

    @property
    def has_room(self) -> bool:
        return bool(self.queue) and not self.fault and self.running < self._concurrency

    @contextmanager
    def next_cell(self) -> Iterator[Cell]:
        self.running += 1
        try:
            yield self.queue.popleft()
        finally:
            self.running -= 1

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """Give a `UsageError` this model's name and its place in the config."""
        index = list(self._sweep.models).index(self.label)
        with self._sweep.file.at("models", index), spelled(as_key):
            try:
                yield
            except UsageError as error:
                raise UsageError(f"{self.label}: {error}") from None

    def take(self, cells: list[Cell], machine: Machine) -> None:
        """Raises `UsageError` for what cannot work on this machine."""
        self.queue.extend(cells)
        tasks = [self._sweep.tasks[name] for name in dict.fromkeys(c.problem for c in self.queue)]
        problems = [task.problem for task in tasks]
        for key, cell in {(cell.backend, cell.tools): cell for cell in self.queue}.items():
            plan = replace(self._sweep.plan(cell), start=None)
            with self.blaming():
                self._plans[key] = resolve(plan, self.model, machine, problems)

    async def play(
        self, cell: Cell, executor: Executor, observer: Observer, cap: Callable[[], str | None]
    ) -> None:
        """`cap` says why the sweep may send no more requests, if that is so."""
        task, plan = self._sweep.tasks[cell.problem], self._plans[cell.backend, cell.tools]
        estimate = PROMPT_TOKENS + len(task.problem.source) // CHARS_PER_TOKEN

        def check() -> None:
            if reason := cap() or (self.fault and str(self.fault)):
                raise Halted(reason)

        @asynccontextmanager
        async def gate() -> AsyncIterator[None]:
            await self._limiter.admit(estimate, check)
            yield

        def observe(episode_id: str, event: Event) -> None:
            nonlocal estimate
            if isinstance(event, ModelReplied):
                estimate = self._charge(event, estimate)
            observer(episode_id, event)

        try:
            with self.blaming():
                await play_episode(
                    executor,
                    self.model,
                    replace(plan, start=task.start or plan.start),
                    task.problem,
                    self._sweep.folder / EPISODES_FOLDER / cell.id,
                    sample=cell.sample,
                    gate=gate,
                    observer=observe,
                )
        except UsageError as error:
            self.fault = self.fault or error

    def _charge(self, event: ModelReplied, estimate: int) -> int:
        """Returns the estimate for the next request, which holds all of this one."""
        if usage := event.reply.usage:
            self._limiter.correct(usage.input_tokens + usage.output_tokens - estimate)
            return usage.input_tokens + usage.output_tokens
        config = self._sweep.config
        if event.reply.provider_items and (config.max_total_tokens or config.max_total_cost_usd):
            reason = "The server counts no tokens, so the sweep's cap cannot be kept."
            self.fault = UsageError(f"{self.label}: {reason}")
        return estimate
