"""The tensors that a solution keeps between calls, by the names that its author knows."""

import sys

import torch
from torch import nn

from kettle.wire.elements import bits, spread_sample
from kettle.wire.protocol import POISON_BYTE
from kettle.worker.memory.filling import has_memory

_SAMPLE_ELEMENTS = 16
_MOST_NAMED = 8


def holdings(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its buffers, its other attributes and its file's globals; not its parameters."""
    found: dict[str, object] = {}
    for prefix, part in module.named_modules(prefix="self"):
        found |= {f"{prefix}.{key}": item for key, item in (vars(part) | part._buffers).items()}
    found |= vars(sys.modules["solution"]) if "solution" in sys.modules else {}
    return {name: item for name, item in found.items() if has_memory(item)}


def poisoned_holdings(module: nn.Module) -> tuple[str, ...]:
    names = [name[:200] for name, tensor in holdings(module).items() if _is_poisoned(tensor)]
    return tuple(names[:_MOST_NAMED])


def _is_poisoned(tensor: torch.Tensor) -> bool:
    sample = spread_sample(tensor, _SAMPLE_ELEMENTS)
    if sample.is_floating_point() and sample.element_size() > 1:  # a cast changes a NaN's bits
        return bool(sample.isnan().all())
    dense = bits(sample).flatten().clone(memory_format=torch.contiguous_format)
    return bool((dense.view(torch.uint8) == POISON_BYTE).all())
