"""The one way to get devices: this machine's, or a cluster's."""

import atexit
import contextlib
import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path

from kettle.common.errors import UsageError
from kettle.common.extras import require_extra
from kettle.executor.host import select_device
from kettle.executor.local_pool import LocalPool
from kettle.executor.pool import Pool
from kettle.problems.arguments import Paths, paths_from

_MOST_JOBS = 1024
_ADDRESS = re.compile(r"(?:(?:tcp|tls)://)?(?:[\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", re.ASCII)

_lent: ContextVar[Pool | None] = ContextVar("lent", default=None)


@contextlib.contextmanager
def lending(pool: Pool) -> Iterator[Pool]:
    """Meanwhile, what would open devices gets this pool, and leaves it open."""
    token = _lent.set(pool)
    try:
        yield pool
    finally:
        _lent.reset(token)


@contextlib.contextmanager
def open_executor(
    device: str = "auto",
    *,
    scheduler: str | None = None,
    jobs: int | None = None,
    readable: Sequence[str | Path] = (),
) -> Iterator[Pool]:
    """`jobs` is how many run at a time on this machine, by default what suits it."""
    select_device(device)  # refuses a bad name
    if jobs is not None and not 1 <= jobs <= _MOST_JOBS:
        raise UsageError(f"The number of jobs must be from 1 to {_MOST_JOBS}, not {jobs}.")
    if lent := _lent.get():
        yield lent
        return
    if scheduler is None:
        pool: Pool = LocalPool(device, jobs, readable)
    else:
        _refuse_for_cluster(scheduler, device, jobs, readable)
        require_extra("cluster", "A Dask scheduler")
        from kettle.executor.dask_pool import DaskPool

        pool = DaskPool(scheduler, device)
    with contextlib.closing(pool):
        yield pool


def shared_executor(device: str, readable: Paths = (), scheduler: str | None = None) -> Pool:
    """Its judges stay warm for the next call, until Python exits."""
    if lent := _lent.get():
        return lent
    device = str(device)  # it may be a torch.device
    key = (device, folders := paths_from(readable), scheduler)
    shared = _shared[os.getpid()]
    with shared.lock:
        if key not in shared.pools:
            opening = open_executor(device, scheduler=scheduler, readable=folders)
            shared.pools[key] = shared.closing.enter_context(opening)
        return shared.pools[key]


class _Shared:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.pools: dict[object, Pool] = {}
        self.closing = contextlib.ExitStack()


# By process, since a forked child must neither use nor close its parent's judges.
_shared: defaultdict[int, _Shared] = defaultdict(_Shared)
# Plain atexit comes after Python has waited for the threads that listen to the judges.
getattr(threading, "_register_atexit", atexit.register)(
    lambda: _shared[os.getpid()].closing.close()
)


def _refuse_for_cluster(
    scheduler: str, device: str, jobs: int | None, readable: Sequence[str | Path]
) -> None:
    if not (address := _ADDRESS.fullmatch(scheduler)) or not 0 < int(address[1]) < 2**16:
        raise UsageError(f"A scheduler is tcp://HOST:PORT or tls://HOST:PORT, not {scheduler!r}.")
    if ":" in device:
        raise UsageError(f"On a cluster the device is cpu or cuda, not {device}.")
    if jobs is not None:
        raise UsageError("On a cluster each worker sets its own number of jobs.")
    if readable:
        raise UsageError("A cluster cannot read your folders. Install the packages on its workers.")
