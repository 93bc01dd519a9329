import pytest
import torch

from kettle.judge.draws import Draw, reshuffled, variations
from kettle.wire.replies import OperatorUse, Surveyed
from kettle.wire.tree import flatten


def survey(*operators, ties=False):
    counts = dict.fromkeys(operators, OperatorUse(calls=1, elements=1))
    return Surveyed(
        operators=counts,
        float_types=(),
        dropout=False,
        random=False,
        repeatable=True,
        ordered_by_ties=ties,
    )


def written(draw):
    slots = [torch.empty_like(tensor) for tensor in draw.inputs.tensors]
    draw.write_to(slots)
    return slots


BANDED = torch.rand(30, 30, generator=torch.Generator().manual_seed(0)).triu(20)
INPUTS = [BANDED + BANDED.T, torch.arange(5.0), torch.arange(5), 7, torch.tensor([0.25, 0.75])]
BASE = Draw("own", flatten(INPUTS), fixed=(3,))
VARIED = [*variations(BASE, survey("_softmax", "amin"), 1), reshuffled(BASE, "timed", 1)]


@pytest.mark.parametrize("draw", VARIED, ids=lambda draw: draw.label)
def test_values_change_and_structure_stays(draw):
    matrix, *others = written(draw)
    assert not torch.equal(matrix, INPUTS[0])
    assert torch.equal(matrix, matrix.T)
    assert torch.equal(matrix == 0, INPUTS[0] == 0)
    assert all(map(torch.equal, others, BASE.inputs.tensors[1:]))


@pytest.mark.parametrize("draw", VARIED, ids=lambda draw: draw.label)
def test_a_draw_kept_for_reuse_has_the_same_values_until_it_is_varied_again(draw):
    kept = draw.for_reuse()
    assert all(map(torch.equal, written(kept), written(draw)))
    assert torch.equal(written(kept.varied("negated", torch.neg))[0], -INPUTS[0])


def test_derived_values_keep_infinities_and_change_their_order():
    values = torch.randn(100, 1000, generator=torch.Generator().manual_seed(0)).sigmoid()
    values[:, 0] = -torch.inf
    first, second = (written(reshuffled(Draw("", flatten([values])), "", s))[0] for s in (1, 2))
    assert torch.equal(first.isfinite(), values.isfinite()) and (first[:, 0] < 0).all()
    assert (first.argmax(1) != second.argmax(1)).sum() > 50


def test_outliers_lie_at_both_ends_of_each_axis_and_nowhere_else():
    cube = torch.rand(20, 30, 40, generator=torch.Generator().manual_seed(0))
    others = [torch.tensor(0.5).half(), torch.empty(0, 3)]
    draws = variations(Draw("own", flatten([cube, *others])), survey("amax"), 1)
    large = written(next(draw for draw in draws if "ends" in draw.label))[0].abs() > 1
    assert all(large.select(axis, end).sum() > 4 for axis in range(3) for end in (0, -1))
    assert not large[1:-1, 1:-1, 1:-1].any()


def test_the_reference_decides_which_variations_apply():
    def labels(surveyed):
        return {draw.label for draw in variations(BASE, surveyed, 1)}

    assert labels(survey("logsumexp")) - labels(survey("amax")) == {"inputs scaled by 10000"}
    for operator, side in (("amax", "below"), ("argmin", "above")):
        added = {"inputs with outliers at each axis's ends", f"inputs far {side} zero"}
        assert labels(survey(operator)) - labels(survey("add")) == added
    assert "inputs with many equal values" in labels(survey(ties=True))
