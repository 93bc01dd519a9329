"""Equal maxima may share their gradient in any way, but the shares must add up to it.

The comparison forgives those elements, so the two ways to get this wrong are looked for here.
"""

import math
from collections.abc import Sequence

import torch

from kettle.judge.correctness.compare import Expected, real
from kettle.judge.correctness.gradients import replanned
from kettle.judge.draws import Draw, calls_of
from kettle.judge.workers.reference import Reference
from kettle.wire.elements import chunks
from kettle.wire.protocol import Surveyed
from kettle.wire.tree import TieRule, Values, tensor_nodes

_FAULTS: dict[TieRule, str] = {
    "each": "each of them gets the whole gradient",
    "none": "none of them gets any gradient",
}
_CLOSER = 4  # than to any valid rule


def find_lost_share(
    reference: Reference,
    survey: Surveyed,
    draw: Draw,
    random_seed: int | None,
    expected: Sequence[Expected],
    actual: Values,
) -> str | None:
    gradients = [index for index, each in enumerate(expected) if each.is_gradient]
    if not calls_of(survey, ("max", "min")):
        return None
    missed = [
        i for i in gradients if not expected[i].accepts(expected[i].measure(actual.tensors[i]))
    ]
    if not missed:
        return None

    def distance_under(rule: TieRule) -> float:
        rerun = reference.rerun(replanned(draw, ties=rule), random_seed, poisoned=False)
        if rerun is None or [t.shape for t in rerun.tensors] != [t.shape for t in actual.tensors]:
            return math.nan
        return math.hypot(*(_distance(actual.tensors[i], rerun.tensors[i]) for i in gradients))

    usual = math.hypot(*(_distance(actual.tensors[i], expected[i].reference) for i in gradients))
    for rule, fault in _FAULTS.items():
        least = _CLOSER * distance_under(rule)
        if least < usual and least < distance_under("first") and least < distance_under("last"):
            return (
                f"{list(tensor_nodes(actual.tree))[missed[0]]} is wrong on {draw.label}. Where "
                f"several values are the maximum or minimum, {fault}. Give it to one of them, or "
                "divide it among them."
            )
    return None


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    pieces = (a.double() - b.double() for a, b in chunks(real(first), real(second)))
    return math.hypot(*(float(piece.nan_to_num_(0, 0, 0).norm()) for piece in pieces))
