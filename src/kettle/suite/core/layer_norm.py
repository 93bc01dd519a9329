"""LayerNorm over the last axis, with a learnt scale w and shift b.

For x of shape (tokens, hidden), where row i has the mean m[i] and the biased variance v[i]:

    out[i, j] = w[j] (x[i, j] - m[i]) / sqrt(v[i] + 1e-5) + b[j]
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

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.layer_norm(x, self.weight.shape, self.weight, self.bias)


def get_inputs():
    return [torch.randn(popcorn_pri.jitter_int(TOKENS), HIDDEN)]


def get_init_inputs():
    return [HIDDEN]


def least_bytes(inputs):
    """The input, the scale and the shift are read once, and the output is written once."""
    (x,) = inputs
    return 2 * x.nbytes + 2 * x[0].nbytes
