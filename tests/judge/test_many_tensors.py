import random

import torch
from torch import nn

from kettle.worker.caller import _extent, _overlap_test
from kettle.worker.programs import weights


def test_overlaps_are_those_that_comparing_every_pair_finds():
    memory, rng = torch.zeros(60), random.Random(0)

    def views(count):
        starts = rng.choices(range(60), k=count)
        return [memory[s : s + rng.choice([0, 1, 3, 30]) : rng.choice([1, 2])] for s in starts]

    for _ in range(200):
        others = views(rng.randrange(6))
        overlaps = _overlap_test(others)
        for start, end in map(_extent, views(10)):
            assert overlaps(start, end) == any(
                start < e and s < end for s, e in map(_extent, others)
            )


def test_renamed_weights_are_paired_with_one_comparison_each(monkeypatch):
    compared, identical = [], weights.identical
    monkeypatch.setattr(weights, "identical", lambda *two: compared.append(1) or identical(*two))
    theirs = {f"w{n}": torch.tensor([n, -1.0]) for n in range(500)}
    model = nn.ParameterList(reversed(theirs.values()))
    assert weights.pair_up(theirs, model) == {f"w{n}": str(499 - n) for n in range(500)}
    assert len(compared) == 500
