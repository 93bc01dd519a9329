"""A residual connection and the RMSNorm after it, with a learnt scale w.

For x and r of shape (tokens, hidden), it returns out and total:

    total = x + r
    out[i, j] = w[j] total[i, j] / sqrt(mean over k of total[i, k]^2 + 1e-6)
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

    def forward(self, x: torch.Tensor, residual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        total = x + residual
        return nn.functional.rms_norm(total, self.weight.shape, self.weight, eps=1e-6), total


def get_inputs():
    tokens = popcorn_pri.jitter_int(TOKENS)
    return [torch.randn(tokens, HIDDEN), torch.randn(tokens, HIDDEN)]


def get_init_inputs():
    return [HIDDEN]


def least_bytes(inputs):
    """Both inputs and the scale are read once, and both outputs are written once."""
    x, _ = inputs
    return 4 * x.nbytes + x[0].nbytes
