"""A residual connection and the LayerNorm after it, with a learnt scale w and shift b.

For x and r of shape (tokens, hidden), it returns out and total. Row i of total has the mean m[i]
and the biased variance v[i]:

    total = x + r
    out[i, j] = w[j] (total[i, j] - m[i]) / sqrt(v[i] + 1e-5) + b[j]
"""

import torch
from torch import nn

LEVEL = 1

TOKENS = 16
HIDDEN = 256

SIZES = {
    "small": {"TOKENS": 16, "HIDDEN": 256},
    "awkward": {"TOKENS": 37, "HIDDEN": 1001},
    "large": {"TOKENS": 16384, "HIDDEN": 4096},
}


class Model(nn.Module):
    def __init__(self, hidden: int):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden))
        self.bias = nn.Parameter(torch.zeros(hidden))

    def forward(self, x: torch.Tensor, residual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        total = x + residual
        return nn.functional.layer_norm(total, self.weight.shape, self.weight, self.bias), total


def get_inputs():
    tokens = popcorn_pri.jitter_int(TOKENS)
    return [torch.randn(tokens, HIDDEN), torch.randn(tokens, HIDDEN)]


def get_init_inputs():
    return [HIDDEN]


def least_bytes(inputs):
    """The inputs, the scale and the shift are read once, and both outputs are written once."""
    x, _ = inputs
    return 4 * x.nbytes + 2 * x[0].nbytes
