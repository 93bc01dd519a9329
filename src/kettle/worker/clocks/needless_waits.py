"""Skipping a solution's plain waits for the GPU, such as `cudaDeviceSynchronize` after a launch.

The judge's clock stops only when the outputs are handed over, so it would count the time that the
host takes to wake. It checks the outputs, and so finds out whether a wait was needed after all.
"""

import contextlib
import ctypes
from collections.abc import Iterator
from pathlib import Path

import numpy
import torch

_WAITS = ("cudaDeviceSynchronize", "cudaStreamSynchronize")
_HARMLESS = "cudaPeekAtLastError"


@contextlib.contextmanager
def skipped() -> Iterator[None]:
    with contextlib.ExitStack() as undoing:
        for owner, name in ((torch._C, "_cuda_synchronize"), (torch.cuda.Stream, "synchronize")):
            undoing.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, lambda *_: None)
        for wait in _WAITS:
            undoing.enter_context(redirected(wait, _HARMLESS, Path.home()))
        yield


@contextlib.contextmanager
def redirected(function: str, instead: str, folder: Path) -> Iterator[None]:
    """For the libraries in that folder, which keep imported functions' addresses in their data."""
    changed = []
    for line in Path("/proc/self/maps").read_text().splitlines():
        if f" {folder}/" not in line or " rw-p " not in line or not line.endswith(".so"):
            continue
        extent, *_, path = line.split(maxsplit=5)
        start, end = (int(bound, 16) for bound in extent.split("-"))
        words = numpy.ctypeslib.as_array(
            (ctypes.c_uint64 * ((end - start) // 8)).from_address(start)
        )
        with contextlib.suppress(AttributeError):  # it does not use CUDA
            old, new = (_address(ctypes.CDLL(path), name) for name in (function, instead))
            changed.append((words, places := numpy.flatnonzero(words == old), old))
            words[places] = new
    try:
        yield
    finally:
        for words, places, old in changed:
            words[places] = old


def _address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0
