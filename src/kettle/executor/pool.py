"""Devices of one or more kinds. A kind is a `Device.name`."""

import random
from abc import ABC, abstractmethod
from dataclasses import dataclass

from kettle.common.errors import MachineError
from kettle.executor.base import Executor, Progress
from kettle.records.device import Machine
from kettle.records.job import Job
from kettle.records.job_record import Failure
from kettle.records.result import Outcome, failed_outcome
from kettle.sandbox.policy import left_exposed


class PoolLost(MachineError):
    """No device of the pool can be reached."""


class Pool(ABC):
    """Used as an `Executor` itself, it keeps to one kind. It belongs to no event loop."""

    raises_when_lost = False  # a service fails the job and lives on, where a sweep stops
    _own_kind: str | None = None

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    async def capacity(self) -> dict[str, int]:
        """How many jobs can run at a time on each kind; never empty. Raises `KettleError`."""

    @abstractmethod
    async def describe(self, kind: str) -> Machine: ...

    @abstractmethod
    async def run(self, kind: str, job: Job, progress: Progress | None) -> Outcome:
        """As `Executor.submit`, but it may raise `MachineError`."""

    async def pinned(self, kind: str | None = None) -> Executor:
        """An executor whose timings can be compared. Unnamed, kinds are drawn by capacity."""
        if kind is None:
            capacity = await self.capacity()
            (kind,) = random.choices(list(capacity), list(capacity.values()))
        await self.describe(kind)
        return _Pinned(self, kind)

    async def machine(self) -> Machine:
        return await (await self._own()).machine()

    async def submit(self, job: Job, progress: Progress | None = None) -> Outcome:
        try:
            return await (await self._own()).submit(job, progress)
        except MachineError as error:
            return _no_device(self, job, error)

    async def _own(self) -> Executor:
        if self._own_kind is None:
            capacity = await self.capacity()
            self._own_kind = self._own_kind or max(capacity, key=capacity.__getitem__)
        return _Pinned(self, self._own_kind)


@dataclass(frozen=True)
class _Pinned:
    pool: Pool
    kind: str

    async def machine(self) -> Machine:
        return await self.pool.describe(self.kind)

    async def submit(self, job: Job, progress: Progress | None = None) -> Outcome:
        try:
            return await self.pool.run(self.kind, job, progress)
        except MachineError as error:
            return _no_device(self.pool, job, error)


def _no_device(pool: Pool, job: Job, error: MachineError) -> Outcome:
    if isinstance(error, PoolLost) and pool.raises_when_lost:
        raise error
    failure = Failure(verdict="harness_error", reason="no_judge", message=str(error))
    return failed_outcome(job.task, failure)


def require_confinement(machine: Machine) -> None:
    """For services, where a solution that got out could reach other people's work."""
    if exposed := left_exposed(machine.sandbox):
        raise MachineError(
            f"Solutions would not be kept from {' and '.join(exposed)}, as the host lacks "
            f"{', '.join(machine.sandbox_missing)}. `kettle doctor` gives the remedy. "
            "If you trust every solution, pass --allow-unconfined."
        )
