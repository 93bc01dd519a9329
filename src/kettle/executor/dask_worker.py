"""Makes a Dask worker grade: `dask worker ADDRESS --preload kettle.executor.dask_worker`."""

import asyncio
import logging
import re
import sys
import time
from collections.abc import Sequence

import click
from dask.system import CPU_COUNT
from distributed import Worker, WorkerPlugin, get_worker

from kettle.executor.local_pool import LocalPool
from kettle.executor.offers import OFFERS_KEY, VERSION_KEY, Offer, WorkerOffers, version
from kettle.executor.pool import require_confinement
from kettle.records.job import Job
from kettle.records.result import Outcome

_log = logging.getLogger("distributed.worker")


class _Judges(WorkerPlugin):
    name = "kettle"

    def __init__(self, pool: LocalPool) -> None:
        self.pool = pool
        self.running: dict[object, asyncio.Task[Outcome]] = {}

    def transition(self, key: object, start: str, finish: str, **kwargs: object) -> None:
        # Dask lets a running task go on when its client cancels it or dies.
        if finish == "released" and key in self.running:
            self.running[key].cancel()

    async def teardown(self, worker: Worker) -> None:
        await asyncio.to_thread(self.pool.close)


@click.command()
@click.option("--allow-unconfined", is_flag=True)
async def dask_setup(worker: Worker, allow_unconfined: bool) -> None:
    """Dask calls this before the worker joins its scheduler."""
    try:
        pool = await asyncio.to_thread(LocalPool, "auto")
        await worker.plugin_add(_Judges(pool), catch_errors=False)
        found = WorkerOffers(offers=await _offers(pool, worker.state.nthreads, allow_unconfined))
    except Exception as error:  # noqa: BLE001 (Dask would only log it, where no client sees it)
        _log.error("kettle cannot grade here: %s", error)
        found = WorkerOffers(fault=str(error))
    for offer in found.offers:
        name = offer.machine.device.name
        _log.info("kettle grades on %d x %s, %d at a time", offer.devices, name, offer.jobs)
        worker.state.total_resources.update(offer.resources())
        worker.state.available_resources.update(offer.resources())
    if found.offers:  # Dask takes a worker with spare threads to be idle, and piles jobs on it
        worker.state.nthreads = min(worker.state.nthreads, sum(o.jobs for o in found.offers))
    worker.startup_information[VERSION_KEY] = lambda _: version()
    worker.startup_information[OFFERS_KEY] = lambda _: found.model_dump_json()


async def _offers(pool: LocalPool, threads: int, allow_unconfined: bool) -> tuple[Offer, ...]:
    offers, workers = [], workers_on_host(sys.argv[1:], threads)
    for kind, jobs in (await pool.capacity()).items():
        machine = await pool.describe(kind)
        if not allow_unconfined:
            require_confinement(machine)  # whoever reaches a scheduler can run code on its clients
        share = min(max(jobs // workers, 1), threads)
        offers.append(Offer(machine=machine, devices=pool.devices(kind), jobs=share))
    return tuple(offers)


def workers_on_host(arguments: Sequence[str], threads: int) -> int:
    """How many `dask worker` started. Each process inherits its command line, but no count."""
    found = re.search(r"(?:^| )--nworkers[= ](auto|-?\d+)", " ".join(arguments))
    if found is None:
        return 1
    count = CPU_COUNT // threads if found[1] == "auto" else int(found[1])
    return max(CPU_COUNT + 1 + count if count < 0 else count, 1)


async def run_job(name: str, kind: str, job_json: str, topic: str) -> tuple[str, float]:
    """The Dask task with the key `name`. Returns the outcome, and its seconds at this worker."""
    worker, start = get_worker(), time.monotonic()
    judges = worker.plugins[_Judges.name]
    assert isinstance(judges, _Judges)
    job = Job.model_validate_json(job_json)

    async def run() -> Outcome:
        executor = await judges.pool.pinned(kind)
        return await executor.submit(job, lambda line: worker.log_event(topic, [name, line]))

    judges.running[name] = asyncio.create_task(run())
    try:
        outcome = await judges.running[name]
    finally:
        del judges.running[name]
    return outcome.model_dump_json(), time.monotonic() - start
