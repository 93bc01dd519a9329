"""`multiprocessing`'s locks where /dev/shm is closed, as it is without namespaces.

That folder holds other programs' memory, so it stays closed. An unnamed semaphore needs no file.
"""

import ctypes
import importlib
import mmap
from typing import Any

from kettle.sandbox import libc

_MAPPINGS: list[mmap.mmap] = []  # each must outlive its lock


def allow_unnamed() -> None:
    """Such a lock is shared with forked processes, but cannot be sent to a spawned one."""
    module: Any = importlib.import_module("_multiprocessing")
    stock = module.SemLock

    def make(_: type, kind: int, value: int, most: int, name: str, unlink: bool) -> object:
        try:
            return stock(kind, value, most, name, unlink)
        except PermissionError:
            _MAPPINGS.append(memory := mmap.mmap(-1, mmap.PAGESIZE))
            address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            libc.call("sem_init", address, 1, value)
            return stock._rebuild(address, kind, most, None)

    module.SemLock = type("SemLock", (stock,), {"__new__": make})
