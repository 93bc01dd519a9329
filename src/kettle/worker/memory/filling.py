"""Giving uninitialised memory known contents."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch._ops import OpOverload

from kettle.worker.tracing.operators import OperatorMode, kind_of


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """All of its storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def has_memory(value: object) -> TypeGuard[torch.Tensor]:
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    if value.layout != torch.strided:
        return False
    return not (value.is_meta or value.is_nested or value.is_quantized) and value.numel() > 0


class Filling(OperatorMode):
    """`torch.empty` and its kin return memory that is filled with one byte."""

    def __init__(self, byte: int, filled: list[torch.Tensor] | None = None) -> None:
        super().__init__()
        self._byte, self._filled = byte, filled

    def run(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if kind_of(func) == "uninitialised" and has_memory(result):
            bytes_of(result).fill_(self._byte)
            if self._filled is not None:
                self._filled.append(result)
        return result
