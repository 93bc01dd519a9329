"""Builds what a run's solutions will share, while its model is still thinking."""

from weakref import WeakKeyDictionary

from kettle.backends.example_job import warming_job
from kettle.backends.table import BACKENDS, default_backend
from kettle.common.event_loop import start
from kettle.executor.base import Executor
from kettle.executor.pool import Pool

_warmed: WeakKeyDictionary[Pool, set[str | None]] = WeakKeyDictionary()


def warm(executor: Executor, backend: str | None = None) -> None:
    """Returns at once. Whatever fails here fails again in a job whose result somebody reads."""

    async def build_example() -> None:
        device = (await executor.machine()).device.kind
        chosen = BACKENDS[backend] if backend else default_backend(device)
        await executor.submit(warming_job(chosen))

    pool = getattr(executor, "pool", executor)  # it may be pinned to one kind of device
    if isinstance(pool, Pool) and backend not in _warmed.setdefault(pool, set()):
        _warmed[pool].add(backend)
        start(build_example())
