"""A kernel's first launch loads its module. A new judge does that before it needs a turn."""

import torch

from kettle.judge.correctness import degeneracy
from kettle.judge.correctness.classic import all_close
from kettle.judge.correctness.compare import Expected, min_tolerances
from kettle.judge.correctness.small_rows import SmallRows
from kettle.judge.draws import Draw, reshuffled, variations
from kettle.judge.timing.rounds import is_finite
from kettle.wire.replies import OperatorUse, Surveyed
from kettle.wire.tree import flatten

_WITH_EVERY_VARIATION = Surveyed(
    operators={"softmax": OperatorUse(calls=1, elements=1)},
    float_types=("float32",),
    dropout=False,
    random=False,
    repeatable=True,
    ordered_by_ties=False,
)


def warm_up(device: torch.device) -> None:
    tensor = torch.arange(256.0, device=device).view(16, 16) / 7
    draw = Draw("", values := flatten([tensor]))
    for varied in (*variations(draw, _WITH_EVERY_VARIATION, 0), reshuffled(draw, "", 0)):
        varied.for_reuse()
    expected = Expected(tensor, tensor.double(), min_tolerances((), "fp32"))
    SmallRows(expected).find_wrong(tensor)
    all_close(values, values, "fp32")
    other = Expected(-tensor, None, expected.tolerances)
    other.is_near(tensor)
    is_finite([torch.stack([tensor, tensor])])
    degeneracy.flags_for([degeneracy.Sketch.of(expected)], [degeneracy.Sketch.of(other)])
