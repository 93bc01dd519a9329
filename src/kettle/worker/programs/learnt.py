"""Which of a reference's tensors a checkpoint could change, and changing them."""

import math
from collections.abc import Callable, Iterator, Set
from functools import cached_property

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from kettle.wire.elements import SMALLEST_MASK_FILL, identical, is_whole, spread_sample
from kettle.wire.protocol import VariedInit
from kettle.wire.replies import Changed
from kettle.worker.programs.random_init import STATISTICS, following_copies, vary
from kettle.worker.programs.weights import is_constant, repeated_values

_SAMPLE_ELEMENTS = 4096
# In a trained model, a norm's gain times the length of a row of the next matrix reaches tens.
_TRAINED_GAIN = 4
_TRAINED_ROW_NORM = 16


class Learnt:
    """`construct` takes a seed."""

    def __init__(
        self, construct: Callable[[int], object], seed: int, *, has_arguments: bool
    ) -> None:
        self._construct, self._seed, self._has_arguments = construct, seed, has_arguments
        self._copies = False
        self._constants: set[str] = set()
        self._tables: dict[str, torch.Tensor] = {}  # a sample of each
        self._factors: dict[str, float] = {}

    def construct(self) -> object:
        """Notes what the buffers hold before a call can write to them."""
        with following_copies(self._note_copy):
            constructed = self._construct(self._seed)
        for name, buffer in _float_buffers(constructed):
            if name.endswith(STATISTICS):
                self._constants.add(name)
            elif not is_constant(buffer):
                if not is_whole(buffer):
                    self._tables[name] = spread_sample(buffer, _SAMPLE_ELEMENTS).clone()
            elif _is_placeholder(name, buffer, has_arguments=self._has_arguments):
                self._constants.add(name)
        return constructed

    def change(self, model: nn.Module, seed: int, kept: Set[str] = frozenset()) -> Changed:
        """Move every learnt value, so that none stays 0 or 1. The buffers in `kept` stay."""
        parameters = [(name, p) for name, p in model.named_parameters() if p.is_floating_point()]
        changing, copies = self._buffers - kept, self._copies or self._has_clones(model)
        buffers = [(name, b) for name, b in _float_buffers(model) if name in changing]
        for index, (_, tensor) in enumerate(parameters + buffers):
            generator = torch.Generator(tensor.device).manual_seed(seed + index)
            vary(tensor, generator, signed=index < len(parameters))
        names = tuple(sorted({name.rpartition(".")[2] for name, _ in buffers}))
        init = VariedInit(buffers=names, copies=copies)
        return Changed(parameters=len(parameters + buffers), init=init)

    def enlarge(self, model: nn.Module, share: float | None) -> None:
        """The last matrix and gain get trained sizes, and the others `share` of the way there.

        None undoes it, and exactly, since each factor is a power of two.
        """
        parameters = dict(model.named_parameters())
        for name, factor in self._factors.items():
            parameters[name].div_(factor)
        self._factors, seen = {}, set[str]()
        for name, parameter in reversed(parameters.items()) if share is not None else ():
            if found := _way_to_trained_size(parameter):
                kind, factor = found
                doublings = round(math.log2(factor) * (share or 0 if kind in seen else 1))
                seen.add(kind)
                self._factors[name] = 2.0 ** max(doublings, 0)
                parameter.mul_(self._factors[name])

    @cached_property
    def _buffers(self) -> set[str]:
        """A table is random if it comes out differently under another seed."""
        twin = dict(_float_buffers(self._construct(self._seed + 1))) if self._tables else {}
        return self._constants | {
            name
            for name, sample in self._tables.items()
            if name in twin and not identical(sample, spread_sample(twin[name], _SAMPLE_ELEMENTS))
        }

    def _has_clones(self, model: nn.Module) -> bool:
        """Parameters that are equal and random, unlike a table that each layer computes."""
        if not repeated_values(model):
            return False
        first, second = (repeated_values(self._construct(self._seed + n)) for n in (0, 1))
        return first != second

    def _note_copy(self, original: torch.Tensor, copy: torch.Tensor) -> None:
        self._copies = True


def _float_buffers(model: object) -> Iterator[tuple[str, torch.Tensor]]:
    """Those in the `state_dict` that a load can write to."""
    if not isinstance(model, nn.Module):
        return
    for name, buffer in model.named_buffers():
        owner, _, own_name = name.rpartition(".")
        if own_name in model.get_submodule(owner)._non_persistent_buffers_set or is_lazy(buffer):
            continue
        plain = buffer.layout == torch.strided and "float4" not in str(buffer.dtype)
        if plain and buffer.is_floating_point() and buffer.numel() and 0 not in buffer.stride():
            yield name, buffer


def _is_placeholder(name: str, constant: torch.Tensor, *, has_arguments: bool) -> bool:
    """Not a mask, nor a lone number that may come from the constructor's arguments."""
    value = constant.flatten()[0].item()
    if "mask" in name.rpartition(".")[2].lower() or not abs(value) < SMALLEST_MASK_FILL:
        return False
    return constant.numel() > 1 or value in (0, 1) or not has_arguments


def _way_to_trained_size(parameter: torch.Tensor) -> tuple[str, float] | None:
    """Biases, slopes and the like stay: their range may be part of what they mean."""
    if not parameter.is_floating_point() or parameter.element_size() == 1 or parameter.numel() < 2:
        return None
    low, high = map(float, parameter.aminmax())
    if low > 0.5 and high < 2:
        return "gain", _TRAINED_GAIN
    if parameter.squeeze().dim() < 2:
        return None
    row_norm = float(torch.linalg.vector_norm(parameter.float())) / math.sqrt(len(parameter))
    return ("matrix", _TRAINED_ROW_NORM / row_norm) if 0 < row_norm < math.inf else None
