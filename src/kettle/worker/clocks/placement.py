"""Some pages of GPU memory take 0.2 μs longer to read, so a small tensor must not stay in one."""

import contextlib
import random
from collections.abc import Iterator
from itertools import chain

import torch
from torch import nn

from kettle.wire.arena import SMALL_INPUT_BYTES

_SMALL_BYTES, _MOST_TENSORS = 2**16, 8


def spacer(seed: int, device: torch.device) -> torch.Tensor:
    """Takes up to half of a segment, so that later tensors spread over several."""
    nbytes = random.Random(seed).randrange(SMALL_INPUT_BYTES // 4, SMALL_INPUT_BYTES)
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


@contextlib.contextmanager
def small_weights_moved(module: nn.Module) -> Iterator[bool]:
    """Not those of a larger model, where it evens out, nor those that cuDNN wants in one piece."""
    small = [
        (tensor, tensor.data)
        for tensor in chain(module.parameters(), module.buffers())
        if tensor.is_cuda
        and tensor.layout == torch.strided
        and tensor.untyped_storage().nbytes() <= _SMALL_BYTES
        and tensor.is_contiguous()
    ]
    if len(small) > _MOST_TENSORS or any(isinstance(m, nn.RNNBase) for m in module.modules()):
        small = []
    try:
        for tensor, data in small:
            tensor.data = data.clone()
        yield bool(small)
    finally:
        for tensor, data in small:
            tensor.data = data
