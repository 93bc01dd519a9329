"""Playing a sweep's pending episodes, many at a time."""

from contextlib import AsyncExitStack

from kettle.agent.providers.table import check_model
from kettle.common.errors import MachineError, UsageError
from kettle.executor.base import Executor
from kettle.executor.pool import Pool, PoolLost
from kettle.records.events import Event
from kettle.runs.layout import SweepRun
from kettle.sweep.agenda import Agenda
from kettle.sweep.config import SweepConfig
from kettle.sweep.crew import together
from kettle.sweep.folder import discard, write_record
from kettle.sweep.lane import Lane
from kettle.sweep.plan import Cell
from kettle.sweep.tally import Tally, Watcher


async def run_sweep(agenda: Agenda, pool: Pool, watcher: Watcher) -> None:
    """The caller holds the folder's lock.

    What cannot work raises `UsageError` before an episode begins. A model that its provider turns
    away later stops alone, and that is raised once the other models are done.
    """
    sweep, pool.raises_when_lost = agenda.sweep, True
    async with AsyncExitStack() as stack:
        # The models come first, while the judges are starting.
        lanes = []
        for label in dict.fromkeys(cell.label for cell in agenda.pending()):
            lanes.append(lane := Lane(sweep, label))
            stack.push_async_callback(lane.model.aclose)
        await together(_check_provider(lane, watcher) for lane in lanes)
        machine = await pool.machine()
        _check_device(agenda, list(await pool.capacity()))
        agenda.lay_out(machine.device.kind)
        pending = agenda.pending()
        for lane in lanes:
            lane.take([cell for cell in pending if cell.label == lane.label], machine)
        for episode_id in agenda.outdated:
            discard(sweep.folder, episode_id)
            del agenda.stored[episode_id]
        record = SweepRun(**dict(agenda.terms), planned=len(agenda.cells), environment=machine)
        write_record(sweep.folder, record)
        await _Play(agenda, pool, watcher).run(lanes)
    if faults := [str(lane.fault) for lane in lanes if lane.fault]:
        raise UsageError("\n".join(faults))


def reached_cap(config: SweepConfig, tally: Tally) -> str | None:
    if (tokens := config.max_total_tokens) and tally.tokens >= tokens:
        return f"The sweep has reached its max_total_tokens, {tokens:,}."
    if (cost_usd := config.max_total_cost_usd) and (tally.cost_usd or 0) >= cost_usd:
        return f"The sweep has reached its max_total_cost_usd, {cost_usd:g}."
    return None


def _check_device(agenda: Agenda, kinds: list[str]) -> None:
    used = {episode.device for episode in agenda.stored.values() if episode.holds_work}
    if used and used.isdisjoint(kinds):
        raise UsageError(
            f"The device has changed: the episodes in {agenda.sweep.folder} ran on "
            f"{', '.join(sorted(used))}, and here is {', '.join(kinds)}. "
            "Resume it there, or start another run folder with --out."
        )
    agenda.outdated |= {
        id_
        for id_, each in agenda.stored.items()
        if not each.holds_work and each.device not in kinds
    }


async def _check_provider(lane: Lane, watcher: Watcher) -> None:
    with lane.blaming():
        if warning := await check_model(lane.model):
            watcher.note(f"{lane.label}: {warning}")


class _Play:
    def __init__(self, agenda: Agenda, pool: Pool, watcher: Watcher) -> None:
        self._agenda, self._pool, self._watcher = agenda, pool, watcher
        self._config = agenda.sweep.config
        self._tally = agenda.tally

    async def run(self, lanes: list[Lane]) -> None:
        self._watcher.begin(self._tally)
        await together(self._serve(lanes) for _ in range(self._config.concurrency))

    async def _serve(self, lanes: list[Lane]) -> None:
        while not self._cap() and (ready := [lane for lane in lanes if lane.has_room]):
            # The fewest running first, so that a slow provider cannot take every place.
            lane = min(ready, key=lambda lane: (lane.running, -len(lane.queue)))
            with lane.next_cell() as cell:
                if executor := await self._executor_for(cell):
                    await lane.play(cell, executor, self._observe, self._cap)
            if lane.fault and not lane.running:
                self._watcher.note(f"A model has stopped. {lane.fault}")

    async def _executor_for(self, cell: Cell) -> Executor | None:
        if (begun := self._agenda.stored.get(cell.id)) is None:
            return await self._pool.pinned()
        try:
            return await self._pool.pinned(begun.device)
        except PoolLost:
            raise
        except MachineError as error:  # the episodes of other kinds of device can go on
            self._tally.outcomes["machine_error"] += 1
            self._watcher.note(f"{cell.id} cannot go on. {error}")
            return None

    def _cap(self) -> str | None:
        return reached_cap(self._config, self._tally)

    def _observe(self, episode_id: str, event: Event) -> None:
        self._tally.count(event)
        self._watcher.observe(episode_id, event)
