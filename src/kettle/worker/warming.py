"""A kernel's first launch loads its module. A worker does that before it needs the device."""

import contextlib
import re
from functools import lru_cache

import torch
from torch.nn import functional

from kettle.records.job import Precision
from kettle.wire.arena import head_start_bytes
from kettle.wire.elements import identical, spread_sample
from kettle.worker.clocks.placement import SMALL_INPUT_BYTES
from kettle.worker.clocks.timers import Clock
from kettle.worker.memory.guards import Guards
from kettle.worker.programs.loading import working_type
from kettle.worker.reference.truth import Float64Mode
from kettle.worker.tracing.watch import CallWatcher

_SMALL_BLOCKS = 32
_MULTIPLIES = re.compile(r"(?:[lL]inear|matmul|mm|einsum|Attention|LSTM|GRU)\(| @ ")
_CONVOLVES = re.compile(r"[cC]onv_?(?:[tT]ranspose)?\dd\(")


def warm_checks(device: torch.device, watcher: CallWatcher) -> None:
    values = torch.randn(64, 64, device=device) * torch.rand(64, device=device)
    with watcher.watching():
        copy = torch.empty_like(values).copy_(values)
    identical(spread_sample(values, 16).clone(), spread_sample(copy, 16))
    with Float64Mode(torch.float32):
        torch.relu(values + values).sum(dim=0)
    torch.relu(values + values).sum()


def warm_clock(device: torch.device, clock: Clock) -> None:
    values = torch.zeros(64, device=device)
    clock.time(lambda: values.mul_(0.5), lambda: None, hold_s=0)


def warm_allocator(device: torch.device) -> None:
    """It keeps these blocks, for small tensors and for large ones."""
    sizes = [SMALL_INPUT_BYTES] * _SMALL_BLOCKS + [head_start_bytes(device)]
    blocks = [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
    del blocks


def warm_guards(device: torch.device) -> None:
    guards = Guards(device, 1)
    memory = guards.allocate(256)
    guards.overruns(lambda: {"memory": memory})
    for dtype in (torch.uint8, torch.int32):
        torch.equal(memory.view(dtype), memory.view(dtype).clone())


@lru_cache(maxsize=1)  # a kept worker imports its problem again, while others are being timed
def warm_libraries(source: str, precision: Precision, *, in_fp64_too: bool) -> None:
    """Only those that the text points to. Each takes a tenth of a second or more."""
    for dtype in (working_type(precision), *[torch.float64] * in_fp64_too):
        with contextlib.suppress(RuntimeError):  # the call that needs it will say why
            if _MULTIPLIES.search(source):
                matrix = torch.zeros(64, 64, dtype=dtype, device="cuda")
                functional.linear(matrix @ matrix, matrix, matrix[0])
            if _CONVOLVES.search(source):
                images = torch.zeros(8, 8, 8, 8, dtype=dtype, device="cuda")
                functional.conv2d(images, images[:, :, :3, :3].contiguous(), images[0, 0, 0])
