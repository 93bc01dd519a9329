"""The choices that PyTorch leaves open among equal values, and making them another way.

A choice is given as a priority for each element: of equal values, the lowest priority comes first.
So whatever the priorities, the result is one that PyTorch might have given.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch._ops import OpOverload

from kettle.worker.tracing.operators import OperatorMode, name_of, named_arguments

# These give one value along an axis, and the index of any element that has it.
_PICKING = ("max", "min", "kthvalue", "median", "nanmedian", "mode")


def leaves_a_choice(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    name = name_of(operator)
    if name == "sort":
        return not named_arguments(operator, args, kwargs).get("stable")
    return name == "topk" or (name in _PICKING and len(operator._schema.returns) == 2)


@dataclass
class Choice:
    """One call of such an operator. Its tensors are matrices, with a row for each slice."""

    number: int  # among the run's choices
    values: torch.Tensor
    keys: torch.Tensor  # the first `count` of a row are taken, as `descending` sorts them
    descending: bool
    count: int
    in_order: bool  # false for sorted=False
    shape: torch.Size  # of the indices, with the axis kept
    axis: int

    @cached_property
    def positions(self) -> torch.Tensor:
        width = self.keys.shape[1]
        return torch.arange(width, device=self.keys.device).expand_as(self.keys)

    def ranked(self, priority: torch.Tensor) -> torch.Tensor:
        """Each row's indices by key, and then by priority."""
        first = priority.argsort(dim=1, stable=True)
        keys = self.keys.gather(1, first)
        return first.gather(1, keys.argsort(dim=1, stable=True, descending=self.descending))

    def indices(self, priority: torch.Tensor) -> torch.Tensor:
        taken = self.ranked(priority)[:, : self.count]
        if self.in_order:
            return taken
        return taken.gather(1, priority.gather(1, taken).argsort(dim=1, stable=True))

    def preferring(self, indices: torch.Tensor) -> torch.Tensor:
        """The priority that puts these first, in their order, and the rest after them."""
        later = self.positions + self.keys.shape[1]
        return later.scatter(1, indices, self.positions[:, : indices.shape[1]])


Policy = Callable[[Choice], torch.Tensor]


class ChoosingMode(OperatorMode):
    """Enter it last, so that other modes see the operators that it runs."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self._policy = policy
        self._choices = 0

    def run(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if not leaves_a_choice(func, args, kwargs) or not args[0].dim() or not result[1].numel():
            return result
        values, indices = result
        self._choices += 1
        choice = _choice(self._choices, func, named_arguments(func, args, kwargs), values)
        chosen = choice.indices(self._policy(choice))
        for target, rows in ((indices, chosen), (values, choice.values.gather(1, chosen))):
            moved = target.view(choice.shape).movedim(choice.axis, -1)
            moved.copy_(rows.reshape(moved.shape))
        return result


def as_rows(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    return tensor.movedim(axis, -1).reshape(-1, tensor.shape[axis])


def _choice(
    number: int, operator: OpOverload, given: Mapping[str, Any], picked: torch.Tensor
) -> Choice:
    name, source = name_of(operator), given["self"]
    axis = given.get("dim", -1) % source.dim()
    values = as_rows(source, axis).clone()  # the reference may write to it later
    count = {"topk": given.get("k"), "sort": source.shape[axis]}.get(name) or 1
    shape = torch.Size((*source.shape[:axis], count, *source.shape[axis + 1 :]))
    keys, descending = values, given.get("largest", True) if name == "topk" else False
    if name == "sort":
        descending = given.get("descending", False)
    elif name in _PICKING:
        wanted = as_rows(picked.view(shape), axis)
        keys = ~((values == wanted) | (values.isnan() & wanted.isnan()))
    keys = keys.to(torch.uint8) if keys.dtype == torch.bool else keys
    return Choice(number, values, keys, descending, count, given.get("sorted", True), shape, axis)
