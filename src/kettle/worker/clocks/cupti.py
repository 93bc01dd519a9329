"""Device timestamps from CUPTI's activity records.

It binds the few calls that it needs in the library that torch has loaded, so the versions always
agree. The fields read here have kept their offsets since CUDA 9.
"""

import ctypes
import struct
from pathlib import Path
from typing import NamedTuple

from kettle.wire.replies import LaunchShape

_COPY, _SET, _DRIVER_CALL, _RUNTIME_CALL, _KERNEL, _PEER_COPY = 1, 2, 4, 5, 10, 22
_DEVICE_KINDS = (_KERNEL, _COPY, _SET, _PEER_COPY)
_HOST_KINDS = (_DRIVER_CALL, _RUNTIME_CALL)
_BUFFER_BYTES = 2**20
_FORCED_FLUSH = 1

_KIND = struct.Struct("=I")
_KERNEL_FIELDS = struct.Struct("=16xQQ16xI40xI8xQ")  # start, end, stream, correlation, name
_SHAPE_FIELDS = struct.Struct("=6xH44x9I")  # registers, grid, block, two kinds of shared, local
_MEMORY_FIELDS = struct.Struct("=16xQQ8xII")  # start, end, stream, correlation
_PEER_FIELDS = struct.Struct("=16xQQ8xI16xI")  # the same, of a copy between GPUs
_CALL_FIELDS = struct.Struct("=8xQ16xI")  # start, correlation

_size_pointer = ctypes.POINTER(ctypes.c_size_t)
_BufferRequested = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(ctypes.c_void_p), _size_pointer, _size_pointer
)
_BufferCompleted = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t
)


class CuptiUnavailable(Exception):
    pass


class Activity(NamedTuple):
    """A kernel, copy or fill on the device."""

    name: str
    start_ns: int
    end_ns: int
    stream: int
    correlation: int  # of the call that launched it; these rise with time
    resources: tuple[int, ...] = ()  # of a kernel, as in _SHAPE_FIELDS

    @property
    def shape(self) -> LaunchShape | None:
        if not self.resources:
            return None
        registers, x, y, z, across, down, deep, static, dynamic, local = self.resources
        return LaunchShape(
            grid=(x, y, z),
            block=(across, down, deep),
            registers=registers,
            shared_bytes=static + dynamic,
            local_bytes=local,
        )

    @property
    def is_pytorch_kernel(self) -> bool:
        return "2at6native" in self.name  # at::native, mangled


class Cupti:
    def __init__(self) -> None:
        self._library = _loaded_library()
        self._recording = False
        self._spare: list[int] = []
        self._buffers: list[ctypes.Array[ctypes.c_uint64]] = []
        self._full: list[tuple[int, int]] = []
        self._callbacks = (_BufferRequested(self._lend), _BufferCompleted(self._take_back))
        self._call("cuptiActivityRegisterCallbacks", *self._callbacks)
        self.record_device(True)

    def record_device(self, on: bool) -> None:
        if on != self._recording:
            self._switch(_DEVICE_KINDS, on)
            self._recording = on

    def record_host_calls(self, on: bool) -> None:
        self._switch(_HOST_KINDS, on)

    def now_ns(self) -> int:
        stamp = ctypes.c_uint64()
        self._call("cuptiGetTimestamp", ctypes.byref(stamp))
        return stamp.value

    def drain(self) -> tuple[list[Activity], dict[int, int]]:
        """What ran since the last drain, and when each recorded host call began."""
        self._call("cuptiActivityFlushAll", _FORCED_FLUSH)
        activities, call_starts = [], {}
        while self._full:
            address, valid_bytes = self._full.pop()
            record = ctypes.c_void_p()
            arguments = ctypes.c_void_p(address), ctypes.c_size_t(valid_bytes), ctypes.byref(record)
            records = ctypes.string_at(address, valid_bytes)
            while self._library.cuptiActivityGetNextRecord(*arguments) == 0 and record.value:
                at = record.value - address
                (kind,) = _KIND.unpack_from(records, at)
                if kind == _KERNEL:
                    start, end, stream, correlation, name = _KERNEL_FIELDS.unpack_from(records, at)
                    resources = _SHAPE_FIELDS.unpack_from(records, at)
                    text = ctypes.string_at(name).decode(errors="replace") if name else "kernel"
                    activities.append(Activity(text, start, end, stream, correlation, resources))
                elif kind in (_COPY, _SET, _PEER_COPY):
                    text = "memset" if kind == _SET else "memcpy"
                    fields = _PEER_FIELDS if kind == _PEER_COPY else _MEMORY_FIELDS
                    activities.append(Activity(text, *fields.unpack_from(records, at)))
                elif kind in _HOST_KINDS:
                    start, correlation = _CALL_FIELDS.unpack_from(records, at)
                    call_starts[correlation] = start
            self._spare.append(address)
        return activities, call_starts

    def _lend(
        self,
        buffer: "ctypes._Pointer[ctypes.c_void_p]",
        size: "ctypes._Pointer[ctypes.c_size_t]",
        max_records: "ctypes._Pointer[ctypes.c_size_t]",
    ) -> None:
        if not self._spare:
            self._buffers.append((ctypes.c_uint64 * (_BUFFER_BYTES // 8))())
            self._spare.append(ctypes.addressof(self._buffers[-1]))
        buffer[0], size[0], max_records[0] = self._spare.pop(), _BUFFER_BYTES, 0

    def _take_back(self, context: int, stream: int, address: int, size: int, valid: int) -> None:
        self._full.append((address, valid))

    def _switch(self, kinds: tuple[int, ...], on: bool) -> None:
        for kind in kinds:
            self._call("cuptiActivityEnable" if on else "cuptiActivityDisable", kind)

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise CuptiUnavailable(f"{function} gave status {status}")


def _loaded_library() -> ctypes.CDLL:
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "/libcupti.so" in line:
            return ctypes.CDLL(line.split(maxsplit=5)[5])
    raise CuptiUnavailable("torch has not loaded libcupti")
