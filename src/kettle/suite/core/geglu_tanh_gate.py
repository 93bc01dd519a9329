"""The gate of GeGLU, with the GELU that tanh approximates, as in Gemma.

For gate and up of shape (tokens, hidden):

    out = gelu(gate) * up
    gelu(v) = v (1 + tanh(sqrt(2 / pi) (v + 0.044715 v^3))) / 2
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
    def __init__(self, approximate: str):
        super().__init__()
        self.approximate = approximate

    def forward(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return nn.functional.gelu(gate, approximate=self.approximate) * up


def get_inputs():
    tokens = popcorn_pri.jitter_int(TOKENS)
    return [torch.randn(tokens, HIDDEN), torch.randn(tokens, HIDDEN)]


def get_init_inputs():
    return ["tanh"]


def least_bytes(inputs):
    """Both inputs are read once, and the output is written once."""
    gate, _ = inputs
    return 3 * gate.nbytes
