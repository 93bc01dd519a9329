"""Telling rounding to fp8 from truncating, whose errors are just twice as large, but one-sided."""

import math

import torch

from kettle.judge.correctness.compare import Expected, computable, real
from kettle.wire.elements import chunks

_LARGEST_STEP = 0.3  # an element that is further off has another cause
_CHANCE = 4  # standard errors


def find_bias(expected: Expected, actual: torch.Tensor) -> str | None:
    """Says so, if the mean error is beyond both the tolerance and the reference's RMS error."""
    if not expected.scale:
        return None
    rows = []
    for given, reference, target in chunks(real(actual), expected.reference, expected.target):
        target = computable(target)
        error, own = given.to(target.dtype) - target, reference.to(target.dtype) - target
        # What was not rounded, such as the rest of a cache, would only thin the mean out.
        kept = (own != 0) & (error.abs() < _LARGEST_STEP * target.abs())
        error, own, target = (
            torch.where(kept, t / expected.scale, 0) for t in (error, own, target)
        )
        terms = (error * target, error * target.abs(), own.square(), target.square(), target**4)
        rows.append(torch.stack([term.sum(dtype=torch.float64) for term in terms]))
    outwards, upwards, own_squares, squares, fourths = torch.stack(rows).sum(0).tolist()
    if not fourths:
        return None
    chance = _CHANCE * math.sqrt(fourths) / squares
    allowed = max(expected.tolerances.rms, math.sqrt(own_squares / squares) * (1 + chance))
    if abs(outwards) >= abs(upwards):
        bias, direction = outwards / squares, "towards zero" if outwards < 0 else "away from zero"
    else:
        bias, direction = upwards / squares, "downwards" if upwards < 0 else "upwards"
    if not abs(bias) > allowed:
        return None
    return (
        f"Its errors go {direction}, by {abs(bias):.1%} on average (allowed {allowed:.1%}). "
        "The reference rounds to the nearest fp8 value: look for a cast that drops bits, or a "
        "wrong scale."
    )
