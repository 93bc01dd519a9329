"""Keeping page faults out of times on the CPU. One takes longer than a call spends on a page."""

import ctypes

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
LARGEST_BLOCK = 2**25  # as glibc has it after a process has run for a while
_SPARE_BLOCKS = 4


def keep_freed_memory() -> None:
    """Otherwise it depends on a process's past whether malloc gives it back after every call."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
    libc.mallopt(_M_MMAP_THRESHOLD, LARGEST_BLOCK)


def touch(shared: torch.Tensor, call_bytes: int) -> None:
    """That memory, and as much of the heap as a call is likely to take."""
    sizes = [min(call_bytes, LARGEST_BLOCK // 2)] * _SPARE_BLOCKS
    for memory in [shared, *(torch.empty(size, dtype=torch.uint8) for size in sizes)]:
        ctypes.memset(memory.data_ptr(), 0, memory.nbytes)
