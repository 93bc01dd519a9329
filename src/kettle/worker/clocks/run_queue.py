"""How long this process's threads were ready to run and had no core."""

import contextlib
import os
from collections.abc import Callable, Iterator

Waits = dict[str, int]  # by thread


def waits_ns() -> Waits:
    """So far. It is empty where the kernel does not count them."""
    waits = {}
    with contextlib.suppress(OSError):
        for thread in os.listdir("/proc/self/task"):  # noqa: PTH208 (Path is slower)
            with open(f"/proc/self/task/{thread}/schedstat", "rb", buffering=0) as file:  # noqa: PTH123
                waits[thread] = int(file.read(100).split()[1])
    return waits


def longest_wait_us(before: Waits) -> float:
    now = waits_ns()
    return max([0, *(now[thread] - before[thread] for thread in now.keys() & before)]) / 1000


@contextlib.contextmanager
def own_waits_us() -> Iterator[Callable[[], float]]:
    """Of this thread alone, so far. Reading it takes only a microsecond or two."""
    try:
        descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
    except OSError:
        descriptor = None

    def so_far_us() -> float:
        return 0 if descriptor is None else int(os.pread(descriptor, 100, 0).split()[1]) / 1000

    try:
        yield so_far_us
    finally:
        if descriptor is not None:
            os.close(descriptor)
