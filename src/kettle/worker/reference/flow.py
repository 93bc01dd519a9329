"""Following values through the reference's operators: what wrote a tensor, and from what."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from kettle.worker.tracing.operators import (
    OperatorMode,
    kind_of,
    name_of,
    named_arguments,
    tensors_in,
)

_ACTIVATIONS = {
    *("celu", "dropout", "elu", "gelu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu"),
    *("mish", "relu", "relu6", "rrelu_with_noise", "selu", "sigmoid", "silu", "tanh", "threshold"),
}
_OVERWRITING = ("copy", "fill", "zero")
UNINITIALISED = ""  # a source of values, beside the buffers' names


class Flow(OperatorMode):
    """Follows values from storage to storage."""

    def __init__(self, buffers: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._buffers = buffers  # so that no other storage gets their addresses
        self._sources: dict[int, frozenset[str]] = defaultdict(frozenset)
        self._writers: dict[int, set[str]] = defaultdict(set)
        self._read_since_written: set[int] = set()
        self.left_torch: set[str] = set()  # read as Python numbers, so used in unknown ways
        for name, buffer in buffers.items():
            self._sources[_key(buffer)] |= {name}

    def sources_of(self, tensors: Iterable[torch.Tensor]) -> frozenset[str]:
        return frozenset().union(*(self._sources[_key(tensor)] for tensor in tensors))

    def writers(self, tensor: torch.Tensor) -> set[str]:
        return self._writers[_key(tensor)]

    def only_activated(self, tensor: torch.Tensor, outputs: Iterable[torch.Tensor]) -> bool:
        """As by `inplace=True`. Where nothing uses the result, the write is the call's purpose."""
        used = _key(tensor) in {*self._read_since_written, *map(_key, outputs)}
        return used and set() < self.writers(tensor) <= _ACTIVATIONS

    def counts(self, old: torch.Tensor, new: torch.Tensor) -> bool:
        if (old.numel(), new.numel()) != (1, 1) or new.is_complex():
            return False
        return self.writers(new) == {"add"} and (float(new) - float(old)).is_integer()

    def run(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if func.is_view:
            return result
        name, given = name_of(func), named_arguments(func, args, kwargs)
        if "batch_norm" in name and (given.get("training") or "backward" in name):  # not read
            given = {key: value for key, value in given.items() if not key.startswith("running_")}
        targets = [
            tensor
            for argument in func._schema.arguments
            if argument.alias_info and argument.alias_info.is_write
            for tensor in tensors_in(given.get(argument.name))
        ]
        operands = list(tensors_in(list(given.values())))
        keys, sources = set(map(_key, operands)), self.sources_of(operands)
        self._read_since_written |= keys
        if kind_of(func) == "uninitialised":
            sources = frozenset([UNINITIALISED])
        elif isinstance(result, int | float):
            self.left_torch |= sources
        if targets and any("bernoulli" in self.writers(tensor) for tensor in operands[1:]):
            name = "dropout"  # in place, it is a product with a mask
        for target in targets:
            whole = target.layout == torch.strided and target.nbytes == _storage_bytes(target)
            overwritten = whole and (name in _OVERWRITING or kind_of(func) == "random")
            kept = sources - {UNINITIALISED} | self.sources_of(operands[1:])
            self._sources[_key(target)] = kept if overwritten else sources
            self._writers[_key(target)].add(name)
            self._read_since_written.discard(_key(target))
        for key in set(map(_key, tensors_in(result))) - keys:
            self._sources[key], self._writers[key] = sources, {name}
        return result


def _key(tensor: torch.Tensor) -> int:
    key: int = tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)
    return key


def _storage_bytes(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes()
