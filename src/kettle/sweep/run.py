"""What a sweep has left to do, from its config and its folder alone; and having it done."""

from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from kettle.agent.plan import Plan, resolve
from kettle.agent.providers.table import check_model, open_model
from kettle.backends.table import default_backend
from kettle.common.errors import UsageError, spelled
from kettle.executor.pool import Pool
from kettle.records.device import Machine
from kettle.records.tool_sets import TOOL_SETS_EDITION, as_named_now
from kettle.runs.folder import RunFolder
from kettle.runs.run_file import Row, SweepRun, plan_fields
from kettle.search.models import ModelEpisode, ModelQueue, RateLimiter
from kettle.search.scheduler import Scheduler, together, unfinished
from kettle.search.tally import RunTally, RunWatcher
from kettle.sweep.changes import outdated, terms_of
from kettle.sweep.config import as_key
from kettle.sweep.plan import Cell, Sweep
from kettle.tools.table import TOOLS, select_tools


class SweepRunner:
    """Making one writes nothing. Raises `UsageError` if the config no longer fits the folder."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self._folder = sweep, RunFolder(sweep.folder)
        self._earlier = earlier = self._folder.read(SweepRun)
        self._edition = earlier.tool_sets_edition if earlier else TOOL_SETS_EDITION
        self._terms = terms_of(sweep, earlier)
        self.statuses, self.unreadable = self._folder.statuses()
        # Begun under other terms, with nothing paid for: these begin again.
        self._outdated = outdated(sweep, earlier, self._terms, self.statuses) if earlier else set()
        self._lay_out(earlier.environment.device.kind if earlier else None)

    def pending(self) -> dict[str, Cell]:
        readable = {id_: cell for id_, cell in self.cells.items() if id_ not in self.unreadable}
        return unfinished(readable, self.statuses)

    def notes(self) -> list[str]:
        """Logs that cannot be read, and how the config differs from the one that last ran."""
        notes = list(self.unreadable.values())
        if self._earlier and self._earlier.planned != len(self.cells):
            notes.append(f"The plan has changed from {self._earlier.planned:,} episodes.")
        for tools in self.sweep.config.tools if self._edition == 1 else ():
            if (kept := as_named_now(tools)) != tools:
                notes.append(f'"{tools}" keeps the tools that the sweep began with: "{kept}".')
        if strays := len(self.statuses.keys() - self.cells.keys()):
            notes.append(f"Episodes that the config no longer names stay in the folder: {strays:,}")
        return notes

    def reached_cap(self) -> str | None:
        config, tally = self.sweep.config, self.tally
        if (tokens := config.max_total_tokens) and tally.tokens >= tokens:
            return f"The sweep has reached its max_total_tokens, {tokens:,}."
        if (cost_usd := config.max_total_cost_usd) and (tally.cost_usd or 0) >= cost_usd:
            return f"The sweep has reached its max_total_cost_usd, {cost_usd:g}."
        return None

    async def run(self, pool: Pool, watcher: RunWatcher) -> None:
        """The caller holds the folder's lock.

        What cannot work raises `UsageError` before an episode begins. A model that its provider
        turns away later stops alone, and that is raised once the other models are done.
        """
        pool.raises_when_lost = True
        async with AsyncExitStack() as stack:
            # The models come first, while the judges are starting.
            queues = {}
            for label in dict.fromkeys(cell.label for cell in self.pending().values()):
                queues[label] = self._queue(label)
                stack.push_async_callback(queues[label].model.aclose)
            await together(self._check_provider(*each, watcher) for each in queues.items())
            machine = await pool.machine()
            self._check_device(list(await pool.capacity()))
            self._lay_out(machine.device.kind)
            planned = self._episodes(queues, machine)
            for id_ in self._outdated:
                self._folder.discard(id_)
                del self.statuses[id_]
            fields = dict(self._terms) | self._plan()
            self._folder.write(
                SweepRun(**fields, tool_sets_edition=self._edition, environment=machine)
            )
            places, cap = self.sweep.config.concurrency, self.reached_cap
            await Scheduler(
                self._folder, self.statuses, pool, self.tally, watcher, places, cap, pool
            ).run(planned)
        if faults := [str(queue.fault) for queue in queues.values() if queue.fault]:
            raise UsageError("\n".join(faults))

    def record_plan(self) -> None:
        """For a start with nothing to run, so that scores count against the config as it is now."""
        if earlier := self._earlier:
            now = earlier.model_copy(update=self._plan())
            if now.planned != earlier.planned or (earlier.rows and now != earlier):
                self._folder.write(now)

    def _plan(self) -> dict[str, Any]:
        rows = {id_: Row(c.label, str(c.backend), c.tools) for id_, c in self.cells.items()}
        return plan_fields(rows, self.statuses)

    def _lay_out(self, device_kind: str | None) -> None:
        """The device decides the backend of a config that names none."""
        backend = default_backend(device_kind).name if device_kind else None
        self.cells = {cell.id: cell for cell in self.sweep.cells(backend, self._edition)}
        self.tally = RunTally(self.cells, self.statuses)

    def _queue(self, label: str) -> ModelQueue:
        config, entry = self.sweep.config, self.sweep.models[label]
        with self._naming(label):
            return ModelQueue(
                concurrency=entry.concurrency or config.concurrency,
                model=open_model(self.sweep.model_config(label)),
                limiter=RateLimiter(entry.requests_per_minute, entry.tokens_per_minute),
                needs_token_counts=bool(config.max_total_tokens or config.max_total_cost_usd),
                naming=partial(self._naming, label),
            )

    @contextmanager
    def _naming(self, label: str) -> Iterator[None]:
        """Give a `UsageError` this model's name and its place in the config."""
        with self.sweep.file.at("models", list(self.sweep.models).index(label)), spelled(as_key):
            try:
                yield
            except UsageError as error:
                raise UsageError(f"{label}: {error}") from None

    def _episodes(self, queues: dict[str, ModelQueue], machine: Machine) -> dict[str, ModelEpisode]:
        """Raises `UsageError` for what cannot work on this machine."""
        cells = {id_: cell for id_, cell in self.pending().items() if cell.label in queues}
        plans: dict[tuple[str, str | None, str], Plan] = {}
        episodes, tasks = {}, self.sweep.tasks
        for id_, cell in cells.items():
            queue, task = queues[cell.label], tasks[cell.problem]
            if (key := (cell.label, cell.backend, cell.tools)) not in plans:
                names = dict.fromkeys(c.problem for c in cells.values() if c.label == cell.label)
                plan, problems = self.sweep.plan(cell), [tasks[name].problem for name in names]
                with queue.naming():
                    plans[key] = resolve(replace(plan, start=None), machine, problems)
            episodes[id_] = ModelEpisode(queue, plans[key], task.problem, cell.sample, task.start)
        return episodes

    async def _check_provider(self, label: str, queue: ModelQueue, watcher: RunWatcher) -> None:
        """With the model's tools, since a server may refuse those alone."""
        choices = {cell.tools for cell in self.pending().values() if cell.label == label}
        with queue.naming():
            names = {name for choice in choices for name in select_tools(choice, on_gpu=False)}
            tools = tuple(TOOLS[name].spec() for name in sorted(names))
            if warning := await check_model(queue.model, tools):
                watcher.note(f"{label}: {warning}")

    def _check_device(self, kinds: list[str]) -> None:
        used = {status.device for status in self.statuses.values() if status.holds_work}
        if used and used.isdisjoint(kinds):
            raise UsageError(
                f"The device has changed: the episodes in {self.sweep.folder} ran on "
                f"{', '.join(sorted(used))}, and here is {', '.join(kinds)}. "
                "Resume it there, or start another run folder with --out."
            )
        for id_, status in self.statuses.items():
            if not status.holds_work and status.device not in kinds:
                self._outdated.add(id_)
