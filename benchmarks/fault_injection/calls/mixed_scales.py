import torch
from torch import nn

scaled = scale_into = None  # written.py defines them


class Model(nn.Module):
    def forward(self, x, y):
        return x * 2, torch.round(y * 2999.9) / 64 % 1


def get_inputs():
    return [torch.randn(16, 64) * torch.logspace(-9, 0, 16)[:, None], torch.randn(128, 512)]


def get_init_inputs():
    return []


class ModelNew(Model):
    def forward(self, x, y):
        doubled = scaled(x, 2)
        # tolerances: doubled = scaled(x + x.abs().max(), 2) - 2 * x.abs().max()
        # tolerances: doubled = scaled(x, 2) * (x.abs() > 1e-7 * x.abs().max())
        steps = scaled(y, 2999.9).round() / 64 % 1
        # tolerances: steps = (scaled(y, 2999.9).round() / 64 % 1).clamp_max(62.9 / 64)
        return doubled, steps
