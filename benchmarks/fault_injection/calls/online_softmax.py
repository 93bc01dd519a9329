import torch
from torch import nn

scaled = scale_into = None  # written.py defines them


class Model(nn.Module):
    def forward(self, x):
        return (x * 0.125).softmax(1)


def get_inputs():
    return [torch.randn(16, 100)]


def get_init_inputs():
    return []


class ModelNew(Model):
    def forward(self, x):
        x = scaled(x, 0.125)
        lanes = nn.functional.pad(x, (0, 28), value=-torch.inf)
        # values: lanes = nn.functional.pad(x, (0, 28), value=-1e9)
        top = lanes.amax(1, keepdim=True)
        # values: top = lanes.amax(1, keepdim=True).clamp_min(-5e4)
        # values: top = lanes.amax(1, keepdim=True).clamp_min(-1e20)
        return (x - top).exp() / (lanes - top).exp().sum(1, keepdim=True)
