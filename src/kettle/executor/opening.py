"""The one way to get devices: this machine's, or a cluster's."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from kettle.common.errors import UsageError
from kettle.common.extras import require_extra
from kettle.executor.host import select_device
from kettle.executor.local_pool import LocalPool
from kettle.executor.pool import Pool

_MOST_JOBS = 1024
_ADDRESS = re.compile(r"(?:(?:tcp|tls)://)?(?:[\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", re.ASCII)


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
    if scheduler is None:
        pool: Pool = LocalPool(device, jobs, readable)
    else:
        _refuse_for_cluster(scheduler, device, jobs, readable)
        require_extra("cluster", "A Dask scheduler")
        from kettle.executor.dask_pool import DaskPool

        pool = DaskPool(scheduler, device)
    with contextlib.closing(pool):
        yield pool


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
