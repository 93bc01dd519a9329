"""The kernel's own module, which is hidden, and works on the original's weights."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .attributes import TABLES, find, hooks_of, table_of
from .loading import as_in_the_judge
from .seals import KnownValues, Snapshot
from .trees import MISSING, Function, Json, tensors_in, with_tensors

Place = tuple[dict[str, Any], str, int]  # a layer's table, a name in it, and the weight's index


class Instance:
    """For one case on one device. `make` constructs the module, given the weights."""

    forward: Function
    _is_frozen: bool

    def __init__(
        self, make: Callable[[list[Tensor]], nn.Module], guard: Json, case: Json, known: KnownValues
    ) -> None:
        self._make, self._case, self._known = make, case, known
        self.is_copied = guard["weights"] == "copied"
        self._tables = [(i, each) for i, each in enumerate(case["weights"]) if each["digest"]]
        self._places: list[Place] | None = None
        self._snapshots: list[tuple[int, Snapshot]] = []
        # It needs no `take` for as long as the weights are the same objects.
        self.is_live = not (self.is_copied or self._tables)

    def __call__(self, *args: Any) -> Any:
        return self.forward(*args)

    def take(self, weights: Sequence[Tensor]) -> str | None:
        """Get ready for a call with these, or say why the kernel cannot have them."""
        for index, wanted in self._tables:
            if reason := self._known.table_differs(wanted, weights[index]):
                return reason
        if self._places is None or (self.is_copied and self._is_stale(weights)):
            self._build(weights)
        elif self._places:
            bind(self._places, weights)
        return None

    def _is_stale(self, weights: Sequence[Tensor]) -> bool:
        holds = all(snapshot.holds(weights[index]) for index, snapshot in self._snapshots)
        return not holds or self._is_frozen != self._known.weights_are_frozen

    def _build(self, weights: Sequence[Tensor]) -> None:
        """It gets copies of the tables, since a launch would break the seals of the user's."""
        case, given = self._case, list(weights)
        for index, wanted in self._tables:
            given[index] = self._known.copy_of(wanted, weights[index])
        module = self._make(given)
        learnt = {i for i, w in enumerate(case["weights"]) if w["kernel_name"] and not w["digest"]}
        if self.is_copied:
            copy_weights(module, case, given)
            self._is_frozen = self._known.weights_are_frozen
            self._snapshots = [(i, Snapshot(weights[i], is_frozen=self._is_frozen)) for i in learnt]
        bind(found := [] if self.is_copied else places(module, case), given)
        self._places = [place for place in found if place[2] in learnt]
        self.forward = module if any(hooks_of(module)) else module.forward


def construct(
    entry: Function, arguments: Sequence[Any], guard: Json, case: Json, device: torch.device
) -> nn.Module:
    """The kernel's module, placed as the judge placed it."""
    dtype = getattr(torch, guard["dtype"])

    def place(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if tensor.dtype == torch.float32 else None)

    with as_in_the_judge(), torch.no_grad():
        placed = with_tensors(arguments, (place(each).clone() for each in tensors_in(arguments)))
        module: nn.Module = entry(*placed).to(device)._apply(place)
    for parameter in module.parameters():
        if not nn.parameter.is_lazy(parameter):
            parameter.requires_grad_(False)
    return module.eval() if case["evaluating"] else module


def places(module: nn.Module, case: Json) -> list[Place]:
    """Where the kernel's module keeps each of the original's weights, under any of its names."""
    index_of = {
        id(find(module, weight["kernel_name"])): index
        for index, weight in enumerate(case["weights"])
        if weight["kernel_name"]
    }
    if id(MISSING) in index_of:
        raise LookupError("The kernel keeps its weights in a form of its own.")
    return [
        (held, name, index_of[id(tensor)])
        for layer in module.modules()
        for held in (layer._parameters, layer._buffers)
        for name, tensor in held.items()
        if id(tensor) in index_of
    ]


def bind(found: Iterable[Place], weights: Sequence[Tensor]) -> None:
    for held, name, index in found:
        held[name] = weights[index]


def copy_weights(module: nn.Module, case: Json, weights: Sequence[Tensor]) -> None:
    """Through `load_state_dict`, so that the module's own hooks can pack them."""
    names = (weight["kernel_name"] for weight in case["weights"])
    given = {name: tensor.detach() for name, tensor in zip(names, weights, strict=True) if name}
    with as_in_the_judge(), torch.no_grad():
        module.load_state_dict(module.state_dict() | given, strict=False)


def with_weights(module: nn.Module, case: Json, weights: Sequence[Tensor | None]) -> nn.Module:
    """A shallow copy, down to its last layer."""

    def shell(layer: Any) -> Any:
        made = object.__new__(type(layer))
        vars(made).update({k: copy.copy(v) if k in TABLES else v for k, v in vars(layer).items()})
        vars(made).pop("forward", None)
        made._modules.update({name: shell(each) for name, each in layer.named_children()})
        return made

    copied: nn.Module = shell(module)
    for weight, tensor in zip(case["weights"], weights, strict=True):
        path, _, name = weight["name"].rpartition(".")
        table_of(find(copied, path), name)[name] = tensor
    return copied
