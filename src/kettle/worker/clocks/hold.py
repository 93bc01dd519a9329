"""Holds the default stream until a whole call is queued, so that no launch gap gets timed."""

import ctypes
from functools import cache
from importlib import resources
from typing import Any

from kettle.wire.driver import api, checked

HOLD_KERNEL = "kettle_hold"
MARK_KERNEL = "kettle_mark"


@cache
def ptx() -> bytes:
    return (resources.files(__package__) / "hold.ptx").read_bytes() + b"\0"


class StreamHold:
    def __init__(self) -> None:
        cuda = api()
        module = checked(cuda.cuModuleLoadData(ptx()))
        self._hold = checked(cuda.cuModuleGetFunction(module, HOLD_KERNEL.encode()))
        self._mark = checked(cuda.cuModuleGetFunction(module, MARK_KERNEL.encode()))
        host_address = checked(cuda.cuMemHostAlloc(8, cuda.CU_MEMHOSTALLOC_DEVICEMAP))
        self._address = int(checked(cuda.cuMemHostGetDevicePointer(host_address, 0)))
        self._flags = (ctypes.c_uint32 * 2).from_address(int(host_address))

    def hold(self, limit_s: float) -> None:
        self._flags[0] = self._flags[1] = 0
        types = (ctypes.c_void_p, ctypes.c_ulonglong)
        _launch(self._hold, ((self._address, int(limit_s * 1e9)), types))

    def mark(self) -> None:
        _launch(self._mark, 0)

    def release(self) -> None:
        self._flags[0] = 1

    @property
    def lasted(self) -> bool:
        """False if the call waited for the device, or filled the launch queue."""
        return not self._flags[1]


def _launch(kernel: Any, arguments: object) -> None:
    checked(api().cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, 0, arguments, 0))
