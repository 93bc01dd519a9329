"""Holding one output against the truth, in chunks, with no absolute tolerance."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from kettle.records.job import Precision
from kettle.wire.elements import SMALLEST_MASK_FILL, bits, chunks, identical, spread_sample

NOISE = 0.25  # the bound is four times the reference's own error, so from here anything passes

_OWN_ERROR_FACTOR = 4
_VANISHED = 1e-6  # of its usual size, a tensor has cancelled or saturated
_SENSITIVITY_FACTOR = 2
_MOST_FILL_LEVELS = 4  # masks that are added give multiples of their fill
# Below this, fp32 kernels that flush denormals to zero would differ.
_SMALLEST_SCALE = 1e-33
_SAMPLE_ELEMENTS = 2**14
_USUAL_QUANTILE = 0.9
_FLIP_FACTOR = 8  # times the usual error: 13 standard deviations, if that is rounding noise


@dataclass(frozen=True, order=True)
class Bounds:
    rms: float  # on rms(y - t) / s, where s = rms(t)
    worst: float  # on max(|y - t| / (|t| + s))


# docs/performance.md gives the measurements behind these.
_MIN_TOLERANCES = {
    "float64": Bounds(1e-10, 3e-10),
    "float32": Bounds(1e-4, 3e-4),
    "tf32": Bounds(4e-3, 1e-2),
    "float16": Bounds(2e-3, 8e-3),
    "bfloat16": Bounds(1.6e-2, 6e-2),
}


def min_tolerances(float_types: Iterable[str], precision: Precision) -> Bounds:
    """The coarsest type decides; 8-bit types count as bfloat16."""
    names = [*float_types] or ["float32"]
    if precision == "tf32":
        names.append("tf32")
    return max(_MIN_TOLERANCES.get(name, _MIN_TOLERANCES["bfloat16"]) for name in names)


@dataclass(frozen=True)
class Errors:
    rms: float = 0
    worst: float = 0
    max_abs: float = 0
    mean_abs: float = 0
    non_finite: int = 0  # NaN or infinity on one side only; left out of the other four


@dataclass(frozen=True)
class Chunk:
    """One chunk of an output beside its target."""

    actual: torch.Tensor
    target: torch.Tensor
    distance: torch.Tensor  # what is not forgiven; NaN or infinite where only one side is finite
    size: torch.Tensor  # |t| + s


class Expected:
    """What one output should be. Without a truth, the reference stands in for it."""

    def __init__(
        self,
        reference: torch.Tensor,
        truth: torch.Tensor | None,
        tolerances: Bounds,
        least_scale: float = 0,
        *,
        jumps: bool = False,
        is_gradient: bool = False,
        usual_scale: float = 0,
    ) -> None:
        """With `jumps`, the reference and the truth may fall on different sides of a threshold."""
        self.tolerances, self.jumps, self.is_gradient = tolerances, jumps, is_gradient
        self.exact = not (reference.is_floating_point() or reference.is_complex())
        self.reference = real(reference)
        self.target = self.reference
        self.non_finite = 0
        self.own_errors = Errors()
        self._rounding_decides: torch.Tensor | None = None
        self._fills_from = self._flips_from = math.inf
        if self.exact:
            self.own_scale = self.scale = 1.0
            self.bounds = Bounds(0, 0)
            if truth is not None and truth.dtype == reference.dtype:
                self._rounding_decides = bits(truth) != bits(reference)
                unjudged = int(self._rounding_decides.count_nonzero())
                self.own_errors = Errors(rms=unjudged / max(reference.numel(), 1))
            return
        if truth is not None:
            self.target = real(truth)
            _copy_where_not_finite(self.target, self.reference)
        self.scale = self._scale_of(self.target)
        if self.scale == 0 and truth is not None:  # the reference may hold rounding noise
            self.scale = self._scale_of(self.reference)
        self.own_scale, self.scale = self.scale, max(self.scale, least_scale)
        if truth is not None:
            self.own_errors = self.measure(self.reference)
        if self.scale < _VANISHED * usual_scale and (is_gradient or self.own_errors.rms > NOISE):
            self.scale = usual_scale
            self.own_errors = self.measure(self.reference)
        if jumps and self.own_errors.worst > (harmless := tolerances.worst / _OWN_ERROR_FACTOR):
            self._flips_from = max(harmless, _FLIP_FACTOR * self._usual_own_error())
            self.own_errors = self.measure(self.reference)
        self.bounds = Bounds(
            max(tolerances.rms, _OWN_ERROR_FACTOR * self.own_errors.rms),
            max(tolerances.worst, _OWN_ERROR_FACTOR * self.own_errors.worst),
        )

    @property
    def has_truth(self) -> bool:
        return self.target is not self.reference

    @property
    def smallest_normal(self) -> float:
        """Below this, the output's type has fewer digits."""
        return max(torch.finfo(self.reference.dtype).tiny, _SMALLEST_SCALE)

    def accepts(self, errors: Errors) -> bool:
        within = errors.rms <= self.bounds.rms and errors.worst <= self.bounds.worst
        return within and not errors.non_finite

    def is_near(self, actual: torch.Tensor, share: float = 0.5) -> bool:
        """Of one without a truth: whether `actual` is within a share of the tolerances.

        Against a truth it then errs by at most that plus the reference's own error. With a half,
        this is under the tolerance or under four times that error, so it would pass.
        """
        if identical(real(actual), self.reference):
            return True
        if self.scale != self.own_scale:  # it has vanished, and the truth may not have
            return False
        errors = self.measure(actual)
        return self.accepts(replace(errors, rms=errors.rms / share, worst=errors.worst / share))

    def measure(self, actual: torch.Tensor, sensitivity: torch.Tensor | None = None) -> Errors:
        rows = []
        for piece in self.pieces(actual, sensitivity):
            finite = piece.distance < math.inf  # one pass, where `isfinite` takes four
            distance = piece.distance.nan_to_num(0, 0)
            # A zero size means that the target is all zeros, and only zeros will do.
            worst = (distance / piece.size).nan_to_num_(0, math.inf).max()
            if self._fills_from < math.inf:
                distance.masked_fill_(piece.size >= self._fills_from, 0)
            sums = (_norm(distance, 2), _norm(distance, 1), finite.numel() - finite.count_nonzero())
            rows.append(torch.stack([value.double() for value in (worst, distance.max(), *sums)]))
        if not rows:
            return Errors()
        worsts, largest, norms, totals, non_finite = torch.stack(rows).T.tolist()
        count = self.target.numel()
        rms = math.hypot(*norms) / math.sqrt(count)
        return Errors(
            rms=rms / self.scale if self.scale else math.inf if rms else 0,
            worst=max(worsts),
            max_abs=max(largest),
            mean_abs=sum(totals) / count,
            non_finite=int(sum(non_finite)),
        )

    def count_unjudged(self, actual: torch.Tensor) -> int:
        """The elements that pass only because the reference differs from its fp64 run there."""
        if self._flips_from < math.inf:
            counts = []
            for piece in self.pieces(actual):
                error = (piece.actual.to(piece.size.dtype) - piece.target).abs_()
                excused = (piece.distance == 0) & (error > self.bounds.worst * piece.size)
                counts.append(excused.count_nonzero())
            return int(torch.stack(counts).sum())
        if self._rounding_decides is None or not self.own_errors.rms:
            return 0
        return int(((bits(actual) != bits(self.target)) & self._rounding_decides).count_nonzero())

    def count_forgiven(self, actual: torch.Tensor, sensitivity: torch.Tensor) -> int:
        limit = self.bounds.rms * self.scale
        pairs = zip(self.pieces(actual), self.pieces(actual, sensitivity), strict=True)
        return sum(int((~(a.distance <= limit) & (b.distance <= limit)).sum()) for a, b in pairs)

    def pieces(
        self, actual: torch.Tensor, sensitivity: torch.Tensor | None = None
    ) -> Iterator[Chunk]:
        if sensitivity is not None and actual.is_complex():
            sensitivity = torch.stack([sensitivity, sensitivity], dim=-1)
        unjudged = self._rounding_decides
        flipping = self.reference if self._flips_from < math.inf else None
        extras = [extra for extra in (unjudged, flipping, sensitivity) if extra is not None]
        for given, target, *rest in chunks(real(actual), self.target, *extras):
            if self.exact:
                differs = bits(given) != bits(target)
                for excused in rest:
                    differs &= excused == 0
                distance = (given.double() - target.double()).abs_().clamp_min_(1).mul_(differs)
                yield Chunk(given, target, distance, torch.ones_like(distance))
                continue
            target = computable(target)
            distance = (given.to(target.dtype) - target).abs_()
            size = target.abs().add_(self.scale)
            if self.non_finite:
                value = given.to(target.dtype)
                distance.masked_fill_((value == target) | (value.isnan() & target.isnan()), 0)
                if self.is_gradient:  # autograd's 0 * inf is no answer that a kernel must copy
                    distance.masked_fill_(~target.isfinite(), 0)
                size.nan_to_num_(1, 1)
            if flipping is not None:
                own = (rest[0].to(target.dtype) - target).abs_()
                rest[0] = torch.where(own > self._flips_from * size, own, 0)
            for moved in rest:
                distance.sub_(moved, alpha=_SENSITIVITY_FACTOR).clamp_min_(0)
                distance.masked_fill_(moved.isinf(), 0)
            yield Chunk(given, target, distance, size)

    def _usual_own_error(self) -> float:
        target, given = (
            spread_sample(t, _SAMPLE_ELEMENTS).double() for t in (self.target, self.reference)
        )
        errors = ((given - target).abs() / (target.abs() + self.scale)).nan_to_num_(0, 0)
        return float(errors.quantile(_USUAL_QUANTILE, interpolation="lower"))

    def _scale_of(self, tensor: torch.Tensor) -> float:
        """The RMS over finite elements, leaving out mask fills such as -1e9."""
        norm, peak, count = _summary(tensor, math.inf)
        self.non_finite = tensor.numel() - count
        level, count_to_level = peak, count
        for _ in range(_MOST_FILL_LEVELS):
            if level < SMALLEST_MASK_FILL:
                break
            rest_norm, rest_peak, rest_count = _summary(tensor, 0.99 * level)
            if count_to_level - rest_count < 2 or rest_peak > 0.9 * level:
                break  # a fill repeats, and stands apart
            if 0 < rest_peak < level / 100:
                norm, count, self._fills_from = rest_norm, rest_count, 0.99 * level
            level, count_to_level = rest_peak, rest_count
        return max(norm / math.sqrt(count), _SMALLEST_SCALE) if norm else 0


def _copy_where_not_finite(truth: torch.Tensor, reference: torch.Tensor) -> None:
    """Where either is not finite, the reference has the last word."""
    for target, given in chunks(truth, reference):
        if not math.isfinite(target.sum() + computable(given).sum()):
            given = given.to(target.dtype)
            finite = torch.maximum(given.abs(), target.abs()) < math.inf
            target.copy_(torch.where(finite, target, given))


def _summary(tensor: torch.Tensor, below: float) -> tuple[float, float, int]:
    """The norm, peak and count of the elements smaller than `below`."""
    norms, peak, count = [], 0.0, 0
    for (piece,) in chunks(tensor):
        sizes = computable(piece).abs()
        if (largest := float(sizes.max())) < below:
            count += len(sizes)
        else:
            kept = sizes < below
            sizes = torch.where(kept, sizes, 0)
            largest, count = float(sizes.max()), count + int(kept.count_nonzero())
        norms.append(float(_norm(sizes, 2)))
        peak = max(peak, largest)
    return math.hypot(*norms), peak, count


def _norm(tensor: torch.Tensor, order: int) -> torch.Tensor:
    norm: torch.Tensor = torch.linalg.vector_norm(tensor, order, dtype=torch.float64)
    return norm


def computable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
