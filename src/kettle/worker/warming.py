"""Starting the GPU's libraries at import, which needs no turn on the device. A first call does."""

import contextlib
import re

import torch
from torch.nn import functional

from kettle.records.job import Precision
from kettle.worker.memory.guards import Guards
from kettle.worker.programs.loading import working_type

_MULTIPLIES = re.compile(r"(?:[lL]inear|matmul|mm|einsum|Attention|LSTM|GRU)\(| @ ")
_CONVOLVES = re.compile(r"[cC]onv_?(?:[tT]ranspose)?\dd\(")


def warm_guards(device: torch.device) -> None:
    guards = Guards(device, 1)
    memory = guards.allocate(256)
    guards.overruns(lambda: {"memory": memory})
    for dtype in (torch.uint8, torch.int32):
        torch.equal(memory.view(dtype), memory.view(dtype).clone())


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
