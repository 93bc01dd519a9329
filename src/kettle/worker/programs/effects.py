"""What a call changes beside what it returns: which arguments and tensors, and where they are."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from kettle.wire.elements import identical
from kettle.wire.tree import CallNode, Values, flatten_call
from kettle.worker.layouts import write


class _Partner(NamedTuple):
    """Where a module keeps a tensor that the reference has under another name, or unpacked."""

    name: str
    dtype: torch.dtype
    shape: torch.Size
    row: int | None = None  # among the pieces of that shape that it consists of


@dataclass
class Effects:
    """The reference's worker finds these out, and the other side is told."""

    arguments: set[int] = field(default_factory=set)
    state: set[str] = field(default_factory=set)
    # The arguments that a solution may leave as they were, and the state that it need not have.
    optional_arguments: set[int] = field(default_factory=set)
    optional_state: set[str] = field(default_factory=set)
    pairs: dict[str, str] = field(default_factory=dict)  # the reference's weights' names to ours
    _partners: dict[str, _Partner | None] = field(default_factory=dict)
    _earlier_partners: dict[str, _Partner | None] = field(default_factory=dict)

    def follow(self, wanted: CallNode) -> None:
        self.arguments, self.state = set(wanted.arguments), set(wanted.state)

    def collect(self, returned: object, arguments: Sequence[object], module: nn.Module) -> Values:
        written = {p: arguments[p] for p in sorted(self.arguments) if p < len(arguments)}
        return self._flatten(returned, written, self._read(module))

    def state_of(self, module: nn.Module) -> Values:
        return self._flatten(None, {}, self._read(module))

    def saved(self, module: nn.Module) -> dict[str, torch.Tensor]:
        return {name: tensor.clone() for name, tensor in self._find(module, self.state).items()}

    @torch.inference_mode()  # a forward in that mode may have replaced a buffer
    def restore(self, module: nn.Module, saved: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in self._find(module, saved).items():
            if tensor.shape == saved[name].shape:
                write(tensor, saved[name])
            else:
                tensor.data = saved[name].clone()

    @torch.inference_mode()
    def adopt(self, module: nn.Module, theirs: Values) -> None:
        """Take the reference's values, so that rounding does not add up from call to call."""
        assert isinstance(theirs.tree, CallNode)
        values = dict(zip(theirs.tree.state, theirs.tensors, strict=True))
        found = self._find(module, values)
        fitting = {name for name in found if found[name].shape == values[name].shape}
        if not values.keys() <= fitting & self._partners.keys():
            self._match(module, values, fitting, theirs.tree.optional_state)
            found = self._find(module, values)
        for name, tensor in found.items():
            if tensor.shape == values[name].shape:
                write(tensor, values[name])

    def forget_partners(self) -> None:
        """For a module that is constructed anew, whose tensors may be told apart better."""
        self._earlier_partners, self._partners = self._partners, {}

    def _match(
        self,
        module: nn.Module,
        values: Mapping[str, torch.Tensor],
        fitting: Collection[str],
        optional: Collection[str],
    ) -> None:
        """By name. Without one, by equal values, then as the weights were paired.

        A guess is only worth making where the solution would fail without it.
        """
        ours, pairs = registered(module), self.pairs
        others = {pairs[name] for name in pairs.keys() - values.keys()} | set(fitting)
        free = [name for name, _ in module.named_buffers() if name not in others]
        for name, value in values.items():
            if name in fitting:
                self._partners.setdefault(name, _Partner(name, value.dtype, value.shape))
            elif name in optional:
                self._partners[name] = None
            else:
                paired = [pairs[name]] if name in pairs else []
                pieces = (
                    _Partner(other, value.dtype, value.shape, row)
                    for other in (*paired, *free)
                    if other in ours
                    for row in _rows(ours[other], value)
                )
                unused = (piece for piece in pieces if piece not in self._partners.values())
                equal = (p for p in unused if identical(_piece(ours, p).to(p.dtype), value))
                fallback = _Partner(pairs.get(name, name), value.dtype, value.shape)
                if (earlier := self._earlier_partners.get(name)) and earlier.shape == value.shape:
                    fallback = earlier
                self._partners[name] = next(equal, fallback)

    def _find(self, module: nn.Module, names: Collection[str]) -> dict[str, torch.Tensor]:
        ours = registered(module) if names else {}
        partners = {name: self._partners.get(name) for name in names}
        if any(partner and partner.name not in ours for partner in partners.values()):
            ours = module.state_dict() | ours  # its hooks may unpack what it keeps packed
        found = {}
        for name in sorted(names):
            if (partner := partners[name]) and partner.name in ours:
                found[name] = _piece(ours, partner)
            elif name in ours and name not in self._partners:
                found[name] = ours[name]
        return found

    def _read(self, module: nn.Module) -> dict[str, torch.Tensor]:
        """In the reference's types: a solution may keep statistics more precisely."""
        found = self._find(module, self.state)
        return {n: t.to(p.dtype) if (p := self._partners.get(n)) else t for n, t in found.items()}

    def _flatten(
        self, returned: object, arguments: Mapping[int, object], state: Mapping[str, torch.Tensor]
    ) -> Values:
        values = flatten_call(returned, arguments, state)
        optional = {
            "optional_arguments": tuple(sorted(self.optional_arguments)),
            "optional_state": tuple(sorted(self.optional_state)),
        }
        return Values(values.tree.model_copy(update=optional), values.tensors)


def registered(module: nn.Module) -> dict[str, torch.Tensor]:
    """Unlike `state_dict`, it runs no hook, and has the buffers that are not persistent."""
    named = (
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    )
    return {name: tensor for name, tensor in named if not is_lazy(tensor)}


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each of PyTorch's writes, even one that changes no value."""
    return 0 if tensor.is_inference() else tensor._version


def _rows(packed: torch.Tensor, piece: torch.Tensor) -> Sequence[int | None]:
    if packed.is_floating_point() != piece.is_floating_point():
        return []
    if packed.shape == piece.shape:
        return [None]
    whole = piece.numel() and packed.is_contiguous() and packed.numel() % piece.numel() == 0
    return range(min(packed.numel() // piece.numel(), 1024)) if whole else []


def _piece(ours: Mapping[str, torch.Tensor], partner: _Partner) -> torch.Tensor:
    tensor = ours[partner.name]
    return tensor if partner.row is None else tensor.view(-1, *partner.shape)[partner.row]
