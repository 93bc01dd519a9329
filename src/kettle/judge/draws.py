"""Inputs for one call: the problem's own, or a variation that keeps their structure."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch

from kettle.wire.elements import chunks, noise_by_value, spread_sample
from kettle.wire.protocol import Surveyed
from kettle.wire.tree import ConstantNode, TensorNode, Values, leaves

# Each maps zero to zero, and equal values to equal values.
Variation = Callable[[torch.Tensor], torch.Tensor]

OWN_INPUTS = "the problem's own inputs"

_VARIED_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_MOST_DESCRIBED = 64
_LARGEST_OUTLIER = 1000
_OVERFLOW_PRONE = ("softmax", "logsumexp", "logcumsumexp", "attention")
_SEEKING_LARGEST = ("max", "topk", *_OVERFLOW_PRONE)
_SELECTING = ("min", "sort", "median", "kthvalue", *_SEEKING_LARGEST)
_VALUES_PER_END = 16
_SIGN_EXPONENT_AND_ONE_BIT = -(2**22)


@dataclass(frozen=True)
class Draw:
    """A variation is applied as the inputs are written out, so large ones are held only once."""

    label: str
    inputs: Values
    fixed: tuple[int, ...] = ()  # the tensors that the problem keeps from being varied
    least_bytes: int | None = None
    variation: Variation | None = None

    @cached_property
    def variable(self) -> frozenset[int]:
        """The tensors whose values may change. Whole numbers are masks, counts or indices."""
        return frozenset(
            index
            for index, tensor in enumerate(self.inputs.tensors)
            if index not in self.fixed and tensor.dtype in _VARIED_TYPES and not _is_whole(tensor)
        )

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

    def varied(self, label: str, variation: Variation) -> "Draw":
        return replace(self, label=label, variation=variation)

    def write_to(self, slots: Sequence[torch.Tensor]) -> None:
        for index, (slot, tensor) in enumerate(zip(slots, self.inputs.tensors, strict=True)):
            if self.variation is None or index not in self.variable:
                slot.copy_(tensor)
                continue
            for target, values in chunks(slot, tensor):
                target.copy_(self.variation(values))


def variations(draw: Draw, survey: Surveyed, seed: int) -> Iterator[Draw]:
    if not draw.variable:
        return
    shift = random.Random(seed).choice((-1, 1)) * random.Random(seed + 1).uniform(1.5, 3)
    yield draw.varied("negated inputs", torch.neg)
    yield draw.varied("inputs with random signs", lambda x: _with_random_signs(x, seed))
    yield draw.varied(f"inputs shifted by {shift:.2f}", lambda x: (x + shift).mul_(x != 0))
    factors = [0.01, 100.0]
    if _uses(survey, _OVERFLOW_PRONE):
        factors.append(1e4)
    for factor in factors:
        yield draw.varied(f"inputs scaled by {factor:g}", partial(torch.mul, other=factor))
    yield draw.varied("inputs with a few outliers", lambda x: _with_outliers(x, seed))
    if _uses(survey, _SELECTING):
        yield draw.varied("inputs with outliers at each axis's ends", _enlarging_ends(draw, seed))
    if _uses(survey, _SEEKING_LARGEST):
        yield draw.varied("inputs far below zero", _far_from_zero(-100))
    if _uses(survey, ("min",)):
        yield draw.varied("inputs far above zero", _far_from_zero(100))
    if not survey.ordered_by_ties:
        yield draw.varied("inputs with many equal values", _coarsen)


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


def _uses(survey: Surveyed, words: Sequence[str]) -> bool:
    return any(word in name for name in survey.operators for word in words)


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


def _is_whole(tensor: torch.Tensor) -> bool:
    pieces = (spread_sample(tensor, 256), *(piece for (piece,) in chunks(tensor)))
    return all(torch.equal(piece, piece.round()) for piece in pieces)
