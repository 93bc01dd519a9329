"""What judge and worker share for a batch of calls that the judge times."""

import ctypes
import mmap
import weakref
from collections.abc import Iterable
from itertools import islice

import torch

from kettle.wire.arena import Arena
from kettle.wire.driver import api, checked
from kettle.wire.tree import SequenceNode, TensorNode, Tree, Values, packed_bytes, tensor_nodes

GATE_BYTES = mmap.PAGESIZE
# The gate's flags: the worker is waiting at it, the inputs are there, the outputs are there.
QUEUED, RELEASED, FINISHED = 0, 16, 32


def list_of(trees: Iterable[Tree]) -> SequenceNode:
    return SequenceNode(node="list", items=tuple(trees))


def room_for(inputs: Tree, outputs: Tree) -> Tree:
    """An arena during a batch: the bytes of every call's inputs, then of every call's outputs."""
    sizes = (max(packed_bytes(tree), 1) for tree in (inputs, outputs))
    return list_of(TensorNode(dtype="uint8", shape=(size,), device="cpu") for size in sizes)


def slots_in(memory: torch.Tensor, calls: Tree) -> list[Values]:
    """For each item of that list."""
    assert isinstance(calls, SequenceNode)
    tensors = iter(Arena(memory).view(calls).tensors)
    return [Values(call, list(islice(tensors, len(tensor_nodes(call))))) for call in calls.items]


class Gate:
    """Flags that the streams of two processes wait on.

    They are in host memory, so that the host can end any such wait without the GPU's help.
    """

    def __init__(self, descriptor: int) -> None:
        cuda, memory = api(), mmap.mmap(descriptor, GATE_BYTES)
        self.flags = (ctypes.c_uint32 * (GATE_BYTES // 4)).from_buffer(memory)
        address = ctypes.addressof(self.flags)
        checked(cuda.cuMemHostRegister(address, GATE_BYTES, cuda.CU_MEMHOSTREGISTER_DEVICEMAP))
        weakref.finalize(self, _unregister, self.flags).atexit = False
        self._address = int(checked(cuda.cuMemHostGetDevicePointer(address, 0)))

    def queue_wait(self, flag: int) -> None:
        """The default stream waits without running a kernel, so another process gets the GPU."""
        equal = api().CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_EQ
        checked(api().cuStreamWaitValue32(0, self._address + 4 * flag, 1, equal))

    def queue_write(self, flag: int) -> None:
        checked(api().cuStreamWriteValue32(0, self._address + 4 * flag, 1, 0))


def _unregister(flags: "ctypes.Array[ctypes.c_uint32]") -> None:
    torch.cuda.synchronize()  # the collector may run in a thread that has no context yet
    api().cuMemHostUnregister(ctypes.addressof(flags))
