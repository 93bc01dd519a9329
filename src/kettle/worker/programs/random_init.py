"""An initialisation in which no learnt tensor is a constant, for modules that pack their weights.

The values depend on a tensor's size, its constant, and how many such tensors came before it. So two
norm layers of one width differ, and a module that is written otherwise still gets the same.
"""

import contextlib
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch._ops import OpOverload
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.nn.parameter import is_lazy

from kettle.worker.programs.weights import LEARNT_BUFFERS, is_constant, vary
from kettle.worker.tracing.operators import OperatorMode, float_tensors, kind_of, name_of

# Memory that happened to hold zeros would be counted among the biases.
_UNINITIALISED = 0.0371


@contextlib.contextmanager
def randomized_init(seed: int) -> Iterator[None]:
    mode, stock_new = _Randomizer(seed), nn.Parameter.__new__

    def new_parameter(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        own = data.clone() if data is not None and is_constant(data) else data
        return mode.follow(stock_new(cls, own, requires_grad), "parameter")

    def new_buffer(_: nn.Module, name: str, buffer: torch.Tensor | None) -> None:
        if buffer is not None and name.endswith(LEARNT_BUFFERS):
            mode.follow(buffer, "statistic")

    nn.Parameter.__new__ = staticmethod(new_parameter)  # type: ignore[method-assign]
    try:
        with register_module_buffer_registration_hook(new_buffer), mode:
            yield
    finally:
        nn.Parameter.__new__ = staticmethod(stock_new)  # type: ignore[method-assign]
    mode.finish()


class _Randomizer(OperatorMode):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._learnt: list[tuple[torch.Tensor, str]] = []
        self._positions: dict[int, int] = {}  # in that list, by `id`
        self._by_memory: dict[tuple[int, int], set[int]] = defaultdict(set)
        self._unfiled: set[int] = set()  # new or used since the last fill, and so perhaps moved
        self._alike: dict[str, dict[int, int]] = defaultdict(dict)  # by label, each tensor's place

    def follow(self, tensor: torch.Tensor, kind: str) -> torch.Tensor:
        if not is_lazy(tensor) and tensor.is_floating_point() and tensor.numel():
            self._unfiled.add(self._positions.setdefault(id(tensor), len(self._learnt)))
            self._learnt.append((tensor, kind))
            self._randomize(tensor, kind)
        return tensor

    def run(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if args and id(args[0]) in self._positions:  # `.data = ...` passes through here too
            self._unfiled.add(self._positions[id(args[0])])
        if kind_of(func) == "uninitialised":
            for tensor in float_tensors(result):
                tensor.fill_(_UNINITIALISED)
        elif name_of(func) in ("zero", "fill") and self._learnt:
            self._after_fill(_memory(result))
        return result

    def finish(self) -> None:
        """For constants that came another way, as through `.data = ...`."""
        for tensor, kind in self._learnt:
            if tensor.numel() > 1:
                self._randomize(tensor, kind)

    def _after_fill(self, memory: tuple[int, int]) -> None:
        while self._unfiled:
            position = self._unfiled.pop()
            self._by_memory[_memory(self._learnt[position][0])].add(position)
        if there := [p for p in self._by_memory[memory] if _memory(self._learnt[p][0]) == memory]:
            self._randomize(*self._learnt[min(there)])

    def _randomize(self, tensor: torch.Tensor, kind: str) -> None:
        if is_constant(tensor):
            label = f"{self._seed} {kind} {tensor.numel()} {tensor.flatten()[0].item()}"
            places = self._alike[label]
            label += f" {places.setdefault(id(tensor), len(places))}"
            vary(tensor.detach(), torch.Generator().manual_seed(zlib.crc32(label.encode())))


def _memory(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.numel()
