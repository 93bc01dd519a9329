"""Inputs for one call: the problem's own, or a variation that keeps their structure."""

import math
import random
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from kettle.wire.elements import SMALLEST_MASK_FILL, chunks, is_whole, noise_by_value, spread_sample
from kettle.wire.replies import Surveyed
from kettle.wire.tree import ConstantNode, TensorNode, Values, leaves

# Each maps zero to zero, and equal values to equal values.
Variation = Callable[[torch.Tensor], torch.Tensor]

OWN_INPUTS = "the problem's own inputs"
MANY_TIES = "inputs with many equal values"

_VARIED_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_MOST_DESCRIBED = 64
_MOST_KEPT_BYTES = 2**27
_LARGEST_OUTLIER = 1000
_OVERFLOW_PRONE = ("softmax", "logsumexp", "logcumsumexp", "attention")
_SEEKING_LARGEST = ("max", "topk", *_OVERFLOW_PRONE)
_SELECTING = ("min", "sort", "median", "kthvalue", *_SEEKING_LARGEST)
_FINE_TYPES = {"float32", "float64"}
_MEAN = (
    "These inputs have another sign or mean than the usual ones: look for an assumption about "
    "either, or for padding that enters a mean, a variance or a maximum."
)
# Beyond the usual sentinels: 1e38, 1e30, 1e9 and 65504. Where none fits, beyond 5e4 and 1e4.
_FAR_SIZES = (1.5e38, 1.5e32, 1.5e12, 1.5e5)
_NEAR_SIZES = (5.2e4, 1.1e4)
_LARGEST_FAR = 2.3e38  # leaves room for the factor log2(e) inside an exponential
_SUM_GROWTH = 5e3  # how much larger than an input a score may get
_LEVEL = 0.25
_VALUES_PER_END = 16
_SIGN_EXPONENT_AND_ONE_BIT = -(2**22)


@dataclass(frozen=True)
class Draw:
    """A variation is applied as the inputs are written out, so large ones are held only once."""

    label: str
    inputs: Values
    fixed: tuple[int, ...] = ()  # the tensors that the problem keeps from being varied
    least_bytes: int | None = None
    buffer_bytes: int = 0  # of the inputs that only wait for results
    variation: Variation | None = None
    exceptions: Mapping[int, Variation] = field(default_factory=dict)  # for single tensors
    suspect: str = ""  # the likely cause, if a kernel fails on this draw and none before it
    name: Hashable = None  # of the problem's own draw behind it, if a group shares that
    _written: list[torch.Tensor] = field(default_factory=list, init=False)  # `replace` drops it

    @cached_property
    def variable(self) -> frozenset[int]:
        """The tensors whose values may change. Whole numbers are masks, counts or indices."""
        return frozenset(
            index
            for index, tensor in enumerate(self.inputs.tensors)
            if index not in self.fixed and tensor.dtype in _VARIED_TYPES and not is_whole(tensor)
        )

    @property
    def read_bytes(self) -> int:
        return max(self.inputs.nbytes - self.buffer_bytes, 0)

    @property
    def signature(self) -> tuple[str, ...]:
        """Each tensor's type and shape, and each plain value."""
        return tuple(
            f"{leaf.dtype}{list(leaf.shape)}"
            if isinstance(leaf, TensorNode)
            else repr(leaf.value)[:80]
            for _, leaf in leaves(self.inputs.tree)
            if isinstance(leaf, TensorNode | ConstantNode)
        )[:_MOST_DESCRIBED]

    def varied(self, label: str, variation: Variation, suspect: str = "") -> "Draw":
        return self._with(label=label, variation=variation, suspect=suspect)

    def _with(self, **changes: Any) -> "Draw":
        """Finding the variable tensors waits for the device, so it is done once."""
        changed = replace(self, **changes)
        vars(changed)["variable"] = self.variable
        return changed

    def for_reuse(self) -> "Draw":
        """The same draw, with its variation applied once and kept, unless it is large."""
        if not (self.variation or self.exceptions) or self.inputs.nbytes > _MOST_KEPT_BYTES:
            return self
        kept = self._with()
        kept._written.extend(tensor.new_empty(tensor.shape) for tensor in self.inputs.tensors)
        self.write_to(kept._written)
        return kept

    def write_to(self, slots: Sequence[torch.Tensor]) -> None:
        if self._written:
            for slot, tensor in zip(slots, self._written, strict=True):
                slot.copy_(tensor)
            return
        for index, (slot, tensor) in enumerate(zip(slots, self.inputs.tensors, strict=True)):
            usual = self.variation if self.variation and index in self.variable else None
            if (variation := self.exceptions.get(index, usual)) is None:
                slot.copy_(tensor)
                continue
            for target, values in chunks(slot, tensor):
                target.copy_(variation(values))


def variations(draw: Draw, survey: Surveyed, seed: int) -> Iterator[Draw]:
    if not draw.variable:
        return
    # Half precision's tolerances hide what a mean of 2 does. In fp32, a mean of 12 would fail a
    # variance that is computed in one pass.
    coarse = survey.origins and all({*o.float_types} - _FINE_TYPES for o in survey.origins)
    up, down = (3, 12) if coarse else (2, 2)
    yield draw.varied(f"negated inputs, shifted by -{down}", lambda x: _shifted(-x, -down), _MEAN)
    yield draw.varied("inputs with random signs", lambda x: _with_random_signs(x, seed))
    yield draw.varied(f"inputs shifted by {up}", partial(_shifted, by=up), _MEAN)
    factors = [0.01, 100.0]
    if calls_of(survey, _OVERFLOW_PRONE):
        factors.append(1e4)
    for factor in factors:
        yield draw.varied(f"inputs scaled by {factor:g}", partial(torch.mul, other=factor))
    yield draw.varied("inputs with a few outliers", lambda x: _with_outliers(x, seed))
    if calls_of(survey, _SELECTING):
        yield draw.varied("inputs with outliers at each axis's ends", _enlarging_ends(draw, seed))
    if calls_of(survey, _SEEKING_LARGEST):
        yield draw.varied("inputs far below zero", _far_from_zero(-100))
    if calls_of(survey, ("min",)):
        yield draw.varied("inputs far above zero", _far_from_zero(100))
    yield draw.varied(MANY_TIES, _coarsen)


def beyond_sentinels(draw: Draw, survey: Surveyed, side: str) -> list[tuple[Draw, Draw]]:
    """For a search that starts from a finite number: ever milder draws, each with its mirror image.

    One input goes far out and the others turn positive, so that sums and products go with it.
    """
    reaches = enumerate(survey.reaches)
    found = [(i, reach) for i, reach in reaches if i in draw.variable and getattr(reach, side)]
    if not found:
        return []
    index, reach = found[0]
    largest = min(torch.finfo(draw.inputs.tensors[index].dtype).max, _LARGEST_FAR)
    limit = min(largest, (reach.fill or math.inf) / _SUM_GROWTH)
    only_searches = all(_is_one_of(name, _SELECTING) for name in survey.operators)
    sizes = [size for size in _FAR_SIZES[0 if only_searches else 1 :] if size < limit]
    sizes = sizes or [size for size in _NEAR_SIZES if size < limit]
    suspect = f"Look for a running {side} or a mask that starts from a finite number: use infinity."

    def far(size: float) -> Draw:
        def push(values: torch.Tensor) -> torch.Tensor:
            pushed = _far_from_zero(size / 1.5)(values.float()).clamp_(-largest, largest)
            return torch.where(_is_fill(values), values, pushed)

        label = f"inputs {'below' if size < 0 else 'above'} {size:g}"
        varied = draw.varied(label, lambda x: torch.where(_is_fill(x), x, x.abs()), suspect)
        return replace(varied, exceptions={index: push})

    sign = -1 if side == "maximum" else 1
    return [(far(sign * size), far(-sign * size)) for size in sizes]


def levelled(draw: Draw) -> Draw:
    """With each tensor's small values raised to a part of its usual size."""
    exceptions: dict[int, Variation] = {}
    for index, tensor in enumerate(draw.inputs.tensors):
        if tensor.dtype in _VARIED_TYPES and not is_whole(tensor):
            pieces = (piece.double().nan_to_num(0, 0, 0) for (piece,) in chunks(tensor))
            squares = float(torch.stack([piece.square().sum() for piece in pieces]).sum())
            exceptions[index] = partial(_raised, to=_LEVEL * math.sqrt(squares / tensor.numel()))
    return replace(draw, exceptions=exceptions)


def reshuffled(draw: Draw, label: str, seed: int) -> Draw:
    """New values of the same sign and at most the same size, for the price of a few passes."""
    generator = random.Random(seed)
    # A quick wave changes the order of close values too, so no earlier argmax or sort still holds.
    rate, phase = generator.uniform(300, 900), generator.uniform(0, math.tau)
    middle = generator.uniform(0.7, 0.9)

    def shrink(values: torch.Tensor) -> torch.Tensor:
        wave = (values.float() * rate).add_(phase).sin_().nan_to_num_(0)  # infinities stay
        return values * wave.mul_(0.1).add_(middle)

    return draw.varied(label, shrink)


def calls_of(survey: Surveyed, words: Sequence[str]) -> int:
    """Of the operators that have one of these words in their names."""
    return sum(use.calls for name, use in survey.operators.items() if _is_one_of(name, words))


def _is_one_of(operator: str, words: Sequence[str]) -> bool:
    return any(word in operator for word in words)


def _is_fill(values: torch.Tensor) -> torch.Tensor:
    return values.abs() >= SMALLEST_MASK_FILL


def _shifted(values: torch.Tensor, by: float) -> torch.Tensor:
    return (values + by).mul_(values != 0)


def _raised(values: torch.Tensor, to: float) -> torch.Tensor:
    return values.abs().clamp_min_(to).mul_(values.sign())


def _with_random_signs(values: torch.Tensor, seed: int) -> torch.Tensor:
    return torch.where(noise_by_value(values, seed) < 0.5, -values, values)


def _with_outliers(values: torch.Tensor, seed: int) -> torch.Tensor:
    """Rows then differ in scale, and a few terms rule each sum, so errors do not average out."""
    divisors = noise_by_value(values, seed + 1).clamp_min_(1 / _LARGEST_OUTLIER)
    return _with_random_signs(values, seed) / divisors


def _enlarging_ends(draw: Draw, seed: int) -> Variation:
    """A search that stops one short is right, unless the extreme lies there."""
    tensors = [torch.atleast_1d(draw.inputs.tensors[index]) for index in draw.variable]
    ends = [t.select(axis, end) for t in tensors for axis in range(t.dim()) for end in (0, -1)]
    samples = [spread_sample(end, _VALUES_PER_END).flatten().float() for end in ends]
    chosen = torch.cat(samples).sort().values

    def enlarge(values: torch.Tensor) -> torch.Tensor:
        signed, keys = _with_random_signs(values, seed), values.float().contiguous()
        places = torch.searchsorted(chosen, keys, out_int32=True).clamp_max_(len(chosen) - 1)
        return torch.where(chosen[places] == keys, signed * _LARGEST_OUTLIER, signed)

    return enlarge


def _far_from_zero(factor: float) -> Variation:
    """For a search that starts from 0. The spread grows too, so that variances stay well posed."""
    return lambda x: x.abs().add_(1.5).mul_(x != 0).mul_(factor)


def _coarsen(values: torch.Tensor) -> torch.Tensor:
    return (values.float().view(torch.int32) & _SIGN_EXPONENT_AND_ONE_BIT).view(torch.float32)
