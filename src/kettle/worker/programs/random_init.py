"""An initialisation in which no learnt tensor is a constant or a clone, for packed weights.

The values depend on a tensor's size, its constant, and how many such tensors came before it. So two
norm layers of one width differ, and a module that is written otherwise still gets the same.
"""

import contextlib
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch._ops import OpOverload
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.nn.parameter import is_lazy

from kettle.wire.protocol import VariedInit
from kettle.worker.programs.weights import is_constant
from kettle.worker.tracing.operators import OperatorMode, float_tensors, kind_of, name_of

STATISTICS = ("running_mean", "running_var")

_CHANGE = 0.25
# Memory that happened to hold zeros would be counted among the biases.
_UNINITIALISED = 0.0371


def vary(tensor: torch.Tensor, generator: torch.Generator, *, signed: bool) -> None:
    """Zeros stay positive unless `signed`: a buffer may hold a count or a sum of squares."""
    noise = torch.empty(tensor.numel(), device=generator.device)
    noise = noise.uniform_(-_CHANGE / 2, _CHANGE / 2, generator=generator).view(tensor.shape)
    # Never by next to nothing, or a kernel could ignore a lone value and pass by luck.
    noise = noise.add_(noise.sign(), alpha=_CHANGE / 2).to(tensor.device)
    # A product keeps signs and sparsity; only an all-zero tensor needs a sum.
    values = tensor.float()
    values = noise.add_(1).mul_(values) if values.any() else noise if signed else noise.abs_()
    if tensor.element_size() == 1:  # quantised weights fill their type's range
        values.clamp_(torch.finfo(tensor.dtype).min, torch.finfo(tensor.dtype).max)
    tensor.copy_(values)


@contextlib.contextmanager
def following_copies(note: Callable[[torch.Tensor, torch.Tensor], None]) -> Iterator[None]:
    """Calls `note` with each tensor that `deepcopy` copies, and its copy."""

    def noting(stock: Any) -> Any:
        def deepcopy(original: torch.Tensor, memo: dict[int, Any]) -> Any:
            note(original, copy := stock(original, memo))
            return copy

        return deepcopy

    stocks: dict[Any, Any] = {kind: kind.__deepcopy__ for kind in (torch.Tensor, nn.Parameter)}
    for kind, stock in stocks.items():
        kind.__deepcopy__ = noting(stock)
    try:
        yield
    finally:
        for kind, stock in stocks.items():
            kind.__deepcopy__ = stock


@contextlib.contextmanager
def randomized_init(seed: int, varied: VariedInit) -> Iterator[None]:
    mode, stock_new = _Randomizer(seed, varied), nn.Parameter.__new__

    def new_parameter(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        own = data.clone() if data is not None and is_constant(data) else data
        return mode.follow(stock_new(cls, own, requires_grad), "parameter")

    def new_buffer(_: nn.Module, name: str, buffer: torch.Tensor | None) -> None:
        if buffer is not None and name.endswith(STATISTICS):
            mode.follow(buffer, "statistic")
        elif buffer is not None and name in varied.buffers and 0 not in buffer.stride():
            mode.follow(buffer, name)

    nn.Parameter.__new__ = staticmethod(new_parameter)  # type: ignore[method-assign]
    # A solution may copy a layer just to fold it, so copies differ only if the reference has some.
    copies = following_copies(mode.follow_copy) if varied.copies else contextlib.nullcontext()
    try:
        with register_module_buffer_registration_hook(new_buffer), copies, mode:
            yield
    finally:
        nn.Parameter.__new__ = staticmethod(stock_new)  # type: ignore[method-assign]
    mode.finish()


class _Randomizer(OperatorMode):
    def __init__(self, seed: int, varied: VariedInit) -> None:
        super().__init__()
        self._seed, self._varied = seed, varied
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

    def follow_copy(self, original: torch.Tensor, copy: torch.Tensor) -> None:
        if id(original) in self._positions:
            kind = self._learnt[self._positions[id(original)]][1]
            self._vary(self.follow(copy, kind), kind)

    def run(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if args and id(args[0]) in self._positions:  # `.data = ...` passes through here too
            self._unfiled.add(self._positions[id(args[0])])
        if kind_of(func) == "uninitialised":
            for tensor in float_tensors(result):
                tensor.fill_(_UNINITIALISED)
        elif name_of(func) in ("zero", "fill") and self._learnt:
            if filled := self._stored_in(result):
                self._randomize(*filled)
        elif name_of(func) == "copy" and self._varied.copies:  # as in `load_state_dict`
            target, source = self._stored_in(result), self._stored_in(args[1])
            if target and source and target is not source:
                self._vary(*target)
        return result

    def finish(self) -> None:
        """For constants that came another way, as through `.data = ...`."""
        for tensor, kind in self._learnt:
            if tensor.numel() > 1:
                self._randomize(tensor, kind)

    def _stored_in(self, view: object) -> tuple[torch.Tensor, str] | None:
        if not isinstance(view, torch.Tensor) or view.layout != torch.strided:
            return None
        while self._unfiled:
            position = self._unfiled.pop()
            self._by_memory[_memory(self._learnt[position][0])].add(position)
        memory = _memory(view)
        there = [p for p in self._by_memory[memory] if _memory(self._learnt[p][0]) == memory]
        return self._learnt[min(there)] if there else None

    def _randomize(self, tensor: torch.Tensor, kind: str) -> None:
        if is_constant(tensor):
            self._vary(tensor, kind)

    def _vary(self, tensor: torch.Tensor, kind: str) -> None:
        first = tensor.flatten()[0].item()
        label = f"{self._seed} {kind} {tensor.numel()} {first}"
        places = self._alike[label]
        label += f" {places.setdefault(id(tensor), len(places))}"
        generator = torch.Generator().manual_seed(zlib.crc32(label.encode()))
        vary(tensor.detach(), generator, signed=kind == "parameter")
        is_gain = (kind, first) == ("parameter", 1) and min(tensor.numel(), tensor.itemsize) > 1
        if is_gain and self._varied.gain != 1:
            tensor.detach().mul_(self._varied.gain)


def _memory(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.numel()
