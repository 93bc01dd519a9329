"""Spotting problems on which a wrong kernel could pass, so that no speedup from them counts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kettle.judge.correctness.compare import NOISE, Bounds, Expected
from kettle.wire.elements import bits

_SAMPLE_ELEMENTS = 2**16
_LARGE_PRIME = 2654435761
_UNSTABLE = 0.025
_TOO_SMALL_SHARE = 0.9


@dataclass(frozen=True)
class Sketch:
    """Enough of one output to judge the problem by."""

    sample: torch.Tensor
    scale: float
    bounds: Bounds
    own_error: float
    is_gradient: bool

    @classmethod
    def of(cls, expected: Expected) -> "Sketch":
        flat = expected.target.reshape(-1)
        # Not evenly spaced: in a strided output, that could meet nothing but zeros.
        steps = torch.arange(min(len(flat), _SAMPLE_ELEMENTS), device=flat.device)
        sample = bits(flat)[steps * _LARGE_PRIME % max(len(flat), 1)].view(flat.dtype)
        return cls(
            sample, expected.scale, expected.bounds, expected.own_errors.rms, expected.is_gradient
        )


def flags_for(first: Sequence[Sketch], second: Sequence[Sketch]) -> set[str]:
    """From the outputs of two draws. One output that can be judged is enough."""
    if all(map(_tells_nothing, first, second)):
        return {"degenerate_problem"}
    # A gradient that is nothing but noise is truly zero.
    errors = (s.own_error for s in second if not (s.is_gradient and s.own_error > 1))
    return {"unstable_problem"} if max(errors, default=0) > _UNSTABLE else set()


def _tells_nothing(first: Sketch, second: Sketch) -> bool:
    if second.own_error > NOISE:
        return True
    if first.sample.shape == second.sample.shape:
        other = Expected(second.sample, None, second.bounds)
        if other.accepts(other.measure(first.sample)):
            return True
    sizes = second.sample.double().abs()
    sizes = sizes[sizes > 0]
    too_small = sizes < second.bounds.worst * second.scale
    return len(sizes) > 0 and float(too_small.double().mean()) > _TOO_SMALL_SHARE
