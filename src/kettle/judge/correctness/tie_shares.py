"""Equal maxima may share their gradient in any way, but the shares must add up to it.

The comparison forgives those elements, so the two ways to get this wrong are looked for here.
"""

import math
from collections.abc import Sequence

import torch

from kettle.judge.correctness.compare import Expected, computable, real
from kettle.judge.correctness.gradients import replanned
from kettle.judge.draws import Draw, calls_of
from kettle.judge.workers.reference import Reference
from kettle.wire.replies import Surveyed
from kettle.wire.tree import TieRule, Values, tensor_nodes

Tensors = Sequence[torch.Tensor]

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
    if calls_of(survey, ("max", "min")) == calls_of(survey, ("softmax", "clamp_m")):
        return None
    if all(expected[i].accepts(expected[i].measure(actual.tensors[i])) for i in gradients):
        return None

    def under(rule: TieRule) -> Tensors | None:
        rerun = reference.rerun(replanned(draw, ties=rule), random_seed, poisoned=False)
        if rerun is None or [t.shape for t in rerun.tensors] != [t.shape for t in actual.tensors]:
            return None
        return [real(rerun.tensors[index]) for index in gradients]

    wanted = [expected[index] for index in gradients]
    given = [real(actual.tensors[index]) for index in gradients]
    if (first := under("first")) is None or (last := under("last")) is None:
        return None
    valid = ([each.reference for each in wanted], first, last)
    for rule, fault in _FAULTS.items():
        if (faulty := under(rule)) is None:
            continue
        # Only at the ties: a valid choice at a kink differs elsewhere.
        places = list(map(_where_it_differs, wanted, faulty, first, last))
        least = _CLOSER * _distance(given, faulty, places)
        if all(least < _distance(given, other, places) for other in valid):
            index = next(i for i, place in zip(gradients, places, strict=True) if place.any())
            return (
                f"{list(tensor_nodes(actual.tree))[index]} is wrong on {draw.label}. Where several "
                f"values are the maximum or minimum, {fault}. Give it to one of them, or divide it "
                "among them."
            )
    return None


def _where_it_differs(
    expected: Expected, faulty: torch.Tensor, *valid: torch.Tensor
) -> torch.Tensor:
    gaps = [(computable(faulty) - computable(other)).abs_() for other in valid]
    return torch.maximum(*gaps) > expected.bounds.worst * expected.scale


def _distance(first: Tensors, second: Tensors, places: Tensors) -> float:
    triples = zip(first, second, places, strict=True)
    gaps = (a[place].double() - b[place].double() for a, b, place in triples)
    return math.hypot(*(float(gap.nan_to_num_(0, 0, 0).norm()) for gap in gaps))
