"""What judge and worker share for a batch of calls that the judge times."""

import ctypes
import mmap
import weakref

import torch

from kettle.wire.arena import Arena
from kettle.wire.driver import api, checked
from kettle.wire.tree import TensorNode, Tree, Values, packed_bytes

GATE_BYTES = mmap.PAGESIZE
# The gate's flags: the worker has queued its calls, the inputs are there, the outputs are there.
QUEUED, RELEASED, FINISHED = 0, 16, 32


def room_for(inputs: Tree, outputs: Tree, calls: int) -> TensorNode:
    """An arena's bytes during a batch: every call's inputs, then every call's outputs."""
    nbytes = calls * (packed_bytes(inputs) + packed_bytes(outputs))
    return TensorNode(dtype="uint8", shape=(max(nbytes, 1),), device="cpu")


def halves(room: torch.Tensor, inputs: Tree, calls: int) -> tuple[torch.Tensor, torch.Tensor]:
    middle = calls * packed_bytes(inputs)
    return room[:middle], room[middle:]


def slots_in(half: torch.Tensor, tree: Tree, calls: int) -> list[Values]:
    size = packed_bytes(tree)
    return [Arena(half[call * size : (call + 1) * size]).view(tree) for call in range(calls)]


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
    api().cuMemHostUnregister(ctypes.addressof(flags))
