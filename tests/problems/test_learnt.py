import copy

import torch
from torch import nn

from kettle.worker.programs.learnt import Learnt


def construct(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.PReLU(8), nn.Linear(8, 8))
    buffers = {
        "ones": torch.ones(8),
        "zeros": torch.zeros(8),
        "unit": torch.tensor(1.0),
        "random": torch.randn(8),
        "quantised": (torch.randn(64) * 400).clamp(-448, 448).div(1.1).to(torch.float8_e4m3fn),
        "table": torch.linspace(0, 1, 8),
        "derived": torch.tensor(8**-0.5),
        "causal": torch.ones(8, 8).tril(),
        "dropped": (torch.rand(64) > 0.5).float(),
        "open_mask": torch.ones(8),
        "lowest": torch.full((8,), -1e9),
        "expanded": torch.ones(1).expand(8),
        "counts": torch.ones(8, dtype=torch.int64),
    }
    buffers["quantised"][0] = 0.5
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    model.register_buffer("unsaved", torch.ones(8), persistent=False)
    return model.requires_grad_(False)


def test_only_buffers_that_a_checkpoint_could_change_do():
    learnt = Learnt(construct, 0, has_arguments=True)
    model = learnt.construct()
    init = learnt.change(model, 1).init
    before = dict(construct(0).named_buffers())
    moved = {n for n, b in model.named_buffers() if not torch.equal(b.float(), before[n].float())}
    assert moved == set(init.buffers) == {"ones", "zeros", "unit", "random", "quantised"}
    assert (model.zeros > 0).all() and model.quantised.float().isfinite().all()
    assert ((model.ones - 1).abs() > 0.12).all() and not init.copies


def test_weights_grow_to_trained_sizes_and_return_exactly():
    learnt = Learnt(construct, 0, has_arguments=False)
    model = learnt.construct()
    before = copy.deepcopy(model.state_dict())

    def grown():
        return {n for n, p in model.named_parameters() if not torch.equal(p, before[n])}

    learnt.enlarge(model, 1)
    assert grown() == {"0.weight", "1.weight", "3.weight"}
    assert 11 < model[0].weight.square().sum(1).mean().sqrt() < 23
    learnt.enlarge(model, 0)
    assert grown() == {"1.weight", "3.weight"}
    learnt.enlarge(model, None)
    assert not grown()
