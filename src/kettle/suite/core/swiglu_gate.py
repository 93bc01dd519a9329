"""The gate of SwiGLU, without the two products before it.

For gate and up of shape (tokens, hidden):

    out = silu(gate) * up
    silu(v) = v / (1 + exp(-v))
"""

import torch
from torch import nn

LEVEL = 1

TOKENS = 16
HIDDEN = 256

SIZES = {
    "small": {"TOKENS": 16, "HIDDEN": 256},
    "awkward": {"TOKENS": 37, "HIDDEN": 1001},
    "large": {"TOKENS": 8192, "HIDDEN": 8192},
}


class Model(nn.Module):
    def forward(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return nn.functional.silu(gate) * up


def get_inputs():
    tokens = popcorn_pri.jitter_int(TOKENS)
    return [torch.randn(tokens, HIDDEN), torch.randn(tokens, HIDDEN)]


def get_init_inputs():
    return []


def least_bytes(inputs):
    """Both inputs are read once, and the output is written once."""
    gate, _ = inputs
    return 3 * gate.nbytes
