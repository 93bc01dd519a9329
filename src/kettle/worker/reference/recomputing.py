"""A kernel's backward may compute anew what PyTorch saves, with rounding errors of its own."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._ops import OpOverload

from kettle.wire.elements import SMALLEST_MASK_FILL
from kettle.worker.memory.filling import has_memory
from kettle.worker.tracing.operators import computes, in_backward, name_of

_SAVED_RESULTS = ("output", "out", "logsumexp")  # as backward operators name them
_SOFTMAXES = ("_softmax", "_safe_softmax", "_log_softmax")


class Recomputing:
    """`perturb` moves a tensor in place, even a saturated 1."""

    def __init__(self, perturb: Callable[[torch.Tensor], None]) -> None:
        self._perturb = perturb
        self._softmaxes: WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = WeakKeyDictionary()

    def note(self, operator: OpOverload, args: Sequence[Any], result: Any) -> None:
        """A softmax comes back from a log-sum-exp, whose rounding grows with the scores."""
        if (name := name_of(operator)) in _SOFTMAXES and args[0].requires_grad and result.numel():
            peaks = args[0].amax(args[1], keepdim=True).float()
            error = (self._moved(peaks) - peaks).nan_to_num_(0)
            again = result + error if "log" in name else result * error.exp()
            self._softmaxes[result.untyped_storage()] = torch.empty_like(result).copy_(again)

    def operands(self, operator: OpOverload, args: Sequence[Any]) -> Sequence[Any]:
        if not (in_backward() and computes(operator)) or operator._schema.is_mutable:
            return args
        names = (argument.name for argument in operator._schema.arguments)
        return [
            self._moved(value) if name in _SAVED_RESULTS and has_memory(value) else value
            for name, value in zip(names, map(self._recomputed, args), strict=False)
        ]

    def _recomputed(self, value: Any) -> Any:
        if (
            has_memory(value)
            and (again := self._softmaxes.get(value.untyped_storage())) is not None
        ):
            return again.as_strided(value.shape, value.stride(), value.storage_offset())
        return value

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        moved = tensor.clone()
        self._perturb(moved)
        if tensor.is_floating_point() and tensor.max().abs() < SMALLEST_MASK_FILL:
            # Large values among ordinary ones are of rows that a mask fills.
            moved.copy_(torch.where(tensor > -SMALLEST_MASK_FILL, moved, tensor))
        return moved
