"""A site is a module class, or an expression in a `forward`, that a kernel could stand in for."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from kettle.acceleration.runtime.callees import Description
from kettle.acceleration.runtime.dispatch import Form

_LARGEST_KEPT_BYTES, _SAMPLE_ELEMENTS = 64 * 2**20, 2**20


@dataclass(frozen=True, eq=False)
class Recorded:
    """A tensor of a real call. Of a very large one, only the first values are kept."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    values: torch.Tensor = field(repr=False)  # flat

    @classmethod
    def of(cls, tensor: torch.Tensor, *, is_weight: bool = False) -> "Recorded":
        values = tensor.detach().reshape(-1)
        if not is_weight:  # which stays as it is, so that it needs no copy
            is_large = tensor.nbytes > _LARGEST_KEPT_BYTES
            values = values[: _SAMPLE_ELEMENTS if is_large else None].to("cpu", copy=True)
        needs_grad = tensor.requires_grad and torch.is_grad_enabled()
        layout = tuple(tensor.shape), tuple(tensor.stride())
        return cls(*layout, tensor.dtype, tensor.device, needs_grad, values)

    @property
    def elements(self) -> int:
        return torch.Size(self.shape).numel()

    def tensor(self) -> torch.Tensor:
        count = self.elements
        values = self.values.to(self.device).repeat(-(-count // max(len(self.values), 1)))
        return self.like(values[:count].view(self.shape))

    def strides_at(self, shape: Sequence[int]) -> list[int]:
        """For shorter axes, with the same order in memory and the same gaps."""
        strides, old_end, new_end = [0] * len(shape), 1, 1
        for axis in sorted(range(len(shape)), key=lambda a: (self.strides[a], self.shape[a])):
            if self.strides[axis]:
                strides[axis] = max(self.strides[axis] * new_end // old_end, 1)
                old_end = self.strides[axis] * max(self.shape[axis], 1)
                new_end = strides[axis] * max(shape[axis], 1)
        return strides

    def like(self, values: torch.Tensor) -> torch.Tensor:
        """These values, in this one's type and layout."""
        strides = self.strides_at(values.shape)
        made = torch.empty_strided(values.shape, strides, dtype=self.dtype, device=values.device)
        once = tuple(slice(None if stride else 1) for stride in strides)
        made[once] = values[once]
        return made.requires_grad_(self.requires_grad)


@dataclass
class Workload:
    """One real call, and all others with the same shapes."""

    arguments: list[Any]  # positional ones, then keyword ones, then weights; tensors are Recorded
    keywords: tuple[str, ...]
    weights: int
    outputs: list[torch.dtype]
    calls: int = 0

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(self._given()[: len(self.arguments) - self.weights - len(self.keywords)])

    @property
    def kwargs(self) -> dict[str, Any]:
        given = self._given()
        return dict(zip(self.keywords, given[len(given) - len(self.keywords) :], strict=True))

    @property
    def tensors(self) -> list[Recorded]:
        return [leaf for leaf in tree_leaves(self.arguments) if isinstance(leaf, Recorded)]

    def _given(self) -> list[Any]:
        given = self.arguments[: len(self.arguments) - self.weights]
        return list(tree_map_only(Recorded, Recorded.tensor, given))


@dataclass(eq=False)
class Variant:
    """The calls of a site that differ in their shapes alone. One problem stands for them all."""

    callee: Any
    description: Description
    attributes: dict[str, Any]  # their values at the call, by path
    positional: int
    keywords: tuple[str, ...]
    autocast: torch.dtype | None
    workloads: dict[object, Workload] = field(default_factory=dict)  # by shapes and strides

    @property
    def needs_grad(self) -> bool:
        return any(t.requires_grad for each in self.workloads.values() for t in each.tensors)


@dataclass(eq=False)
class Site:
    name: str
    form: Form
    owner: type[nn.Module]  # the module's class, or the class whose `forward` or layer it is
    spot: int | None = None  # its number in that `forward`
    written: str = ""  # the callee as that `forward` spells it, or the name of that layer
    callee: Callable[..., Any] | None = None  # that of its first call
    calls: int = 0
    variants: dict[object, Variant] = field(default_factory=dict)
    left_out: str | None = None  # why some or all of its calls are in no variant
    inside: Counter["Site"] = field(default_factory=Counter, repr=False)  # its calls in each other
    is_one_operator: bool = False
    multiplies_matrices: bool = False
    classes: set[int] = field(default_factory=set)  # of the cross-entropies that it takes

    def overlaps(self, other: "Site") -> bool:
        return other is self or other in self.inside or self in other.inside
