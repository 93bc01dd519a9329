"""Runs jobs on the workers of a Dask cluster. Dask places them, and reruns those it loses."""

import asyncio
import concurrent.futures
import contextlib
import logging
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, TypeVar

import dask.config
from dask.utils import parse_timedelta
from distributed import Client, KilledWorker
from distributed.utils import silence_logging_cmgr

from kettle.common.errors import MachineError
from kettle.executor import offers
from kettle.executor.base import Progress
from kettle.executor.dask_worker import run_job
from kettle.executor.offers import OFFERS_KEY, VERSION_KEY, Offer, WorkerOffers
from kettle.executor.pool import Pool, PoolLost
from kettle.records.device import Machine
from kettle.records.job import Job
from kettle.records.result import Outcome

T = TypeVar("T")

_LOOK_EVERY_S = 1
_WARN_AFTER_S = 15
_REMEDY = "Start it with `dask scheduler`, or check its address."


class DaskPool(Pool):
    """Its private coroutines all run on the client's own event loop."""

    def __init__(self, address: str, device: str, answer_s: float = 0, wait_s: float = 600):
        """`answer_s` bounds each wait for the scheduler, and `wait_s` each wait for a worker."""
        answer_s = answer_s or parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        self._address, self._device = address, device
        self._answer_s, self._wait_s = answer_s, wait_s
        with contextlib.ExitStack() as stack:
            # Dask logs tracebacks for the faults that are raised here as one line.
            stack.enter_context(silence_logging_cmgr(logging.CRITICAL))
            self._client = _connect(address, answer_s)
            self._silence = stack.pop_all()
        self._closed = False
        self._calls: set[concurrent.futures.Future[Any]] = set()
        self._looking = asyncio.Lock()
        self._looked_at = -float("inf")
        self._offers: list[Offer] = []
        self._faults: set[str] = set()
        self._once_met: set[str] = set()
        self._topic = f"kettle-{uuid.uuid4().hex}"
        self._listeners: dict[str, Progress] = {}
        self._client.subscribe_topic(self._topic, self._relay)

    def close(self) -> None:
        self._closed = True
        for call in list(self._calls):
            call.cancel()
        with self._silence, contextlib.suppress(OSError):  # a lost scheduler says no goodbye
            self._client.close(timeout=self._answer_s)

    async def capacity(self) -> dict[str, int]:
        wanted = {"auto": "a device", "cuda": "a GPU", "cpu": "the CPU as its device"}[self._device]
        found = await self._call(self._find(wanted, lambda _: True))
        gpus = [offer for offer in found if offer.machine.device.kind == "cuda"]
        capacity: Counter[str] = Counter()
        for offer in gpus or found:
            capacity[offer.machine.device.name] += offer.jobs
        return dict(capacity)

    async def describe(self, kind: str) -> Machine:
        return await self._call(self._machine(kind, 1))

    async def run(self, kind: str, job: Job, progress: Progress | None) -> Outcome:
        start = time.monotonic()
        outcome, seconds = await self._call(self._run(kind, job, progress))
        waited_s = max(time.monotonic() - start - seconds, 0)
        return offers.outcomes().validate_json(outcome).after_waiting(waited_s)

    async def _call(self, work: Coroutine[Any, Any, T]) -> T:
        if self._closed or self._client.status == "closed":
            work.close()
            raise self._lost("the connection is closed")
        call = asyncio.run_coroutine_threadsafe(work, self._client.loop.asyncio_loop)
        self._calls.add(call)
        try:
            return await asyncio.wrap_future(call)
        except asyncio.CancelledError:
            if (caller := asyncio.current_task()) and caller.cancelling():
                raise
            raise self._lost("the connection is closed") from None
        finally:
            self._calls.discard(call)

    async def _run(self, kind: str, job: Job, progress: Progress | None) -> tuple[str, float]:
        world_size, name = job.settings.world_size, f"kettle-{uuid.uuid4().hex}"
        resources = offers.resources_needed(await self._machine(kind, world_size), world_size)
        arguments = name, kind, job.model_dump_json(), self._topic
        answer = asyncio.create_task(self._answer(name, arguments, resources))
        stranded = asyncio.create_task(self._raise_once_stranded(kind, world_size))
        if progress is not None:
            self._listeners[name] = progress
        try:
            # A running job has its judge's deadlines, and Dask drops a worker that goes silent.
            await asyncio.wait([answer, stranded], return_when=asyncio.FIRST_COMPLETED)
            return (answer if answer.done() else stranded).result()
        finally:
            self._listeners.pop(name, None)
            answer.cancel()
            stranded.cancel()

    async def _raise_once_stranded(self, kind: str, world_size: int) -> NoReturn:
        while True:
            await asyncio.sleep(_LOOK_EVERY_S)
            await self._machine(kind, world_size)

    async def _answer(
        self, name: str, arguments: tuple[str, ...], resources: dict[str, float]
    ) -> tuple[str, float]:
        future = None
        try:
            future = self._client.submit(run_job, *arguments, key=name, resources=resources)
            outcome, seconds = await future
        except KilledWorker as error:
            raise MachineError(
                f"{error.allowed_failures + 1} workers died while they held this job, the last at "
                f"{error.last_worker.address}. See their logs."
            ) from error
        except Exception as error:
            self._looked_at = -float("inf")
            await self._look()  # raises if it is the scheduler that has gone
            message = f"The cluster at {self._address} failed this job: {_cause(error)}"
            raise MachineError(message) from error
        finally:
            if future is not None:
                future.release()  # ends the job, if it still runs
        return outcome, seconds

    async def _machine(self, kind: str, world_size: int) -> Machine:
        def suits(offer: Offer) -> bool:
            enough = offer.devices >= offers.devices_needed(offer.machine, world_size)
            return offer.machine.device.name == kind and enough

        wanted = kind if world_size == 1 else f"{world_size} x {kind}"
        return (await self._find(wanted, suits))[0].machine

    async def _find(self, wanted: str, suits: Callable[[Offer], bool]) -> list[Offer]:
        """Waits for a first worker, or for a lost one's successor, but not among the wrong ones."""
        start, warned = time.monotonic(), False
        while True:
            await self._look()
            allowed = [o for o in self._offers if self._device in ("auto", o.machine.device.kind)]
            if found := list(filter(suits, allowed)):
                self._once_met.add(wanted)
                return found
            others = self._faults | {
                f"{o.devices} x {o.machine.device.name}." for o in self._offers
            }
            lack = f"No worker at {self._address} has {wanted}"
            if others and wanted not in self._once_met:
                raise MachineError(f"{lack}. Its workers have: {' '.join(sorted(others))}")
            if time.monotonic() > start + self._wait_s:
                raise MachineError(f"{lack}, and none came in {self._wait_s:.0f} s.")
            if time.monotonic() > start + _WARN_AFTER_S and not warned:
                warned = True
                warnings.warn(f"{lack}. Waiting up to {self._wait_s:.0f} s.", stacklevel=1)
            await asyncio.sleep(_LOOK_EVERY_S)

    async def _look(self) -> None:
        """One question to the scheduler serves all the jobs that wait."""
        asked_at = time.monotonic()
        async with self._looking:
            if self._looked_at > asked_at - _LOOK_EVERY_S:
                return
            try:
                if (scheduler := self._client.scheduler) is None:
                    raise ConnectionError("the connection is closed")
                left_s = asked_at + self._answer_s - time.monotonic()
                workers = (await asyncio.wait_for(scheduler.identity(), left_s))["workers"]
            except (OSError, RuntimeError) as error:
                raise self._lost(_cause(error)) from error
            # A paused worker takes no jobs, however long they wait.
            told = [_read(worker) for worker in workers.values() if worker["status"] == "running"]
            self._offers = [offer for worker in told for offer in worker.offers]
            self._faults = {worker.fault for worker in told if worker.fault}
            self._looked_at = time.monotonic()

    def _lost(self, cause: str) -> PoolLost:
        return PoolLost(f"The scheduler at {self._address} does not answer ({cause}). {_REMEDY}")

    def _relay(self, event: tuple[float, tuple[str, str]]) -> None:
        _, (name, line) = event
        if name in self._listeners:
            self._listeners[name](line)


def _connect(address: str, timeout_s: float) -> Any:
    # In two steps, so as to close one that fails. Left to the collector, it can deadlock the next.
    client: Any = Client.__new__(Client)
    try:
        client.__init__(address, timeout=timeout_s, set_as_default=False)
    except (OSError, TypeError, RuntimeError, ImportError) as error:  # Dask's, for TLS too
        with contextlib.suppress(AttributeError, OSError):  # it may have nothing to close
            client.close(timeout=timeout_s)
        message = f"Cannot connect to a Dask scheduler at {address} ({_cause(error)}). {_REMEDY}"
        raise MachineError(message) from error
    return client


def _read(worker: dict[str, Any]) -> WorkerOffers:
    if VERSION_KEY not in worker:
        return WorkerOffers(fault=f"no judges; start them with --preload {run_job.__module__}.")
    if worker[VERSION_KEY] != offers.version():
        ours = f"this is {offers.version()}; install the same on both"
        return WorkerOffers(fault=f"kettle {worker[VERSION_KEY]}, and {ours}.")
    told = WorkerOffers.model_validate_json(worker[OFFERS_KEY])
    return WorkerOffers(fault=f"a fault. {told.fault}") if told.fault else told


def _cause(error: BaseException) -> str:
    """Dask wraps a refused certificate or connection in a plain time-out."""
    causes = [str(part) for part in (error, error.__cause__) if part and str(part)]
    return "; ".join(causes) or type(error).__name__
