"""Memory that the judge shares with one worker. It travels as a descriptor and has no name."""

import contextlib
import mmap
import weakref
from typing import Any

import torch

from kettle.sandbox.libc import sealed_memory
from kettle.wire.driver import DriverError, api, checked
from kettle.wire.tree import Tree, Values, dense_strides, packed_bytes, padded, tensor_nodes

SMALL_INPUT_BYTES = 2**20  # the allocator packs smaller blocks into segments of 2 MiB

_GRANULARITY = 2 * 2**20
_SMALL_BLOCKS = 32


class Arena:
    """Holds the tensors of one tree at a time, each contiguous."""

    def __init__(self, memory: torch.Tensor) -> None:
        self._memory = memory
        self._typed: dict[torch.dtype, torch.Tensor] = {}

    @classmethod
    def empty(cls) -> "Arena":
        return cls(torch.empty(0, dtype=torch.uint8, device="cpu"))

    @classmethod
    def create(cls, nbytes: int, device: torch.device) -> tuple["Arena", int]:
        """A new arena, and the descriptor that opens it elsewhere."""
        nbytes = -(-nbytes // _GRANULARITY) * _GRANULARITY
        if device.type == "cuda":
            try:
                return cls._create_on_gpu(nbytes, device)
            except DriverError:
                pass  # this driver cannot share device memory, so go through the host
        descriptor = sealed_memory(nbytes)
        return cls.open(descriptor, nbytes, torch.device("cpu")), descriptor

    @classmethod
    def open(cls, descriptor: int, nbytes: int, device: torch.device) -> "Arena":
        if device.type == "cpu":
            return cls(torch.frombuffer(mmap.mmap(descriptor, nbytes), dtype=torch.uint8))
        handle = checked(api().cuMemImportFromShareableHandle(descriptor, _descriptor_type()))
        return cls(torch.as_tensor(_DeviceMapping(handle, nbytes, device), device=device))

    @classmethod
    def _create_on_gpu(cls, nbytes: int, device: torch.device) -> tuple["Arena", int]:
        cuda = api()
        properties = cuda.CUmemAllocationProp()
        properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = _descriptor_type()
        _locate(properties.location, device)
        handle = checked(cuda.cuMemCreate(nbytes, properties, 0))
        descriptor = int(checked(cuda.cuMemExportToShareableHandle(handle, _descriptor_type(), 0)))
        memory = torch.as_tensor(_DeviceMapping(handle, nbytes, device), device=device)
        return cls(memory.zero_()), descriptor  # the judge may have had answers in these pages

    @property
    def nbytes(self) -> int:
        return self._memory.numel()

    @property
    def device(self) -> torch.device:
        return self._memory.device

    def fits(self, tree: Tree) -> bool:
        return packed_bytes(tree) <= self.nbytes

    def view(self, tree: Tree) -> Values:
        tensors, end = [], 0
        for node in tensor_nodes(tree).values():
            start, dtype = end, node.torch_dtype
            if (end := start + padded(node.nbytes)) > self.nbytes:
                raise ValueError("the tensors do not fit the shared memory")
            if (typed := self._typed.get(dtype)) is None:
                whole = self.nbytes // dtype.itemsize * dtype.itemsize
                typed = self._typed[dtype] = self._memory[:whole].view(dtype)
            offset = typed.storage_offset() + start // dtype.itemsize
            tensors.append(typed.as_strided(node.shape, dense_strides(node.shape), offset))
        return Values(tree, tensors)

    def write(self, values: Values) -> None:
        for target, tensor in zip(self.view(values.tree).tensors, values.tensors, strict=True):
            target.copy_(tensor)


def total_bytes(device: torch.device) -> int:
    """Of a GPU. It does not wait for the driver."""
    return int(torch.cuda.get_device_properties(device).total_memory)


def head_start_bytes(device: torch.device) -> int:
    """How much to take ahead: within a turn, the driver may be busy with another's context."""
    return min(total_bytes(device) // 512, 2**27)


def warm_allocator(device: torch.device) -> None:
    """It keeps these blocks, for small tensors and for large ones."""
    sizes = [SMALL_INPUT_BYTES] * _SMALL_BLOCKS + [head_start_bytes(device)]
    blocks = [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
    del blocks


class _DeviceMapping:
    """Device memory in this process's address space, for as long as a tensor refers to it."""

    def __init__(self, handle: Any, nbytes: int, device: torch.device) -> None:
        cuda = api()
        address = checked(cuda.cuMemAddressReserve(nbytes, 0, 0, 0))
        checked(cuda.cuMemMap(address, nbytes, 0, handle, 0))
        checked(cuda.cuMemRelease(handle))  # the mapping keeps it alive
        weakref.finalize(self, _unmap, address, nbytes, device).atexit = False
        access = cuda.CUmemAccessDesc()
        access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        _locate(access.location, device)
        checked(cuda.cuMemSetAccess(address, nbytes, [access], 1))
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (int(address), False),
            "version": 2,
        }


def _unmap(address: Any, nbytes: int, device: torch.device) -> None:
    cuda = api()
    with contextlib.suppress(RuntimeError):  # a kernel's fault is reported where it matters
        torch.cuda.synchronize(device)  # also gives a context to the thread that collects this
    cuda.cuMemUnmap(address, nbytes)
    cuda.cuMemAddressFree(address, nbytes)


def _locate(location: Any, device: torch.device) -> None:
    location.type = api().CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    location.id = device.index


def _descriptor_type() -> Any:
    return api().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
