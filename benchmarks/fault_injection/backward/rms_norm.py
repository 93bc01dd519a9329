import torch
from torch import nn

ROWS, COLS = 48, 320


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(COLS))

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.gain


def get_inputs():
    return [torch.randn(ROWS, COLS)]


def get_init_inputs():
    return []
