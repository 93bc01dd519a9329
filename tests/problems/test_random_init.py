import pytest
import torch
from torch import nn

from kettle.wire.protocol import VariedInit
from kettle.worker.programs import random_init
from kettle.worker.programs.weights import is_constant


@pytest.mark.parametrize("move", [lambda layer: layer, nn.Module.double])
def test_a_filled_parameter_is_varied_at_once_wherever_it_has_moved(move):
    with torch.no_grad(), random_init.randomized_init(1, VariedInit()):
        layer = nn.LayerNorm(8)
        nn.init.zeros_(move(layer).bias)
        packed = layer.bias.clone()
    assert not is_constant(packed) and torch.equal(packed, layer.bias)


def test_a_fill_looks_at_few_parameters(monkeypatch):
    looks, memory = [], random_init._memory
    monkeypatch.setattr(random_init, "_memory", lambda t: looks.append(1) or memory(t))
    with torch.no_grad(), random_init.randomized_init(1, VariedInit()):
        layers = [nn.LayerNorm(4) for _ in range(200)]
    assert 0 < len(looks) < 20 * len(layers)
