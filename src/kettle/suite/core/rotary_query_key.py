"""Rotary position embedding of the queries and the keys, as a Hugging Face model calls it.

Both have the shape (batch, heads, tokens, 2 half), and there are fewer heads of keys. They are
transposed views: in memory, the heads of one token lie together. The tables cos and sin have the
shape (1, tokens, 2 half). For each x of the two:

    swapped = the second half of x's features, negated, and then the first half
    out = x * cos + swapped * sin
"""

import torch
from torch import nn

LEVEL = 1

BATCH = 2
HEADS = 4
KEY_HEADS = 2
TOKENS = 16
HALF = 16

SIZES = {
    "small": {"BATCH": 2, "HEADS": 4, "KEY_HEADS": 2, "TOKENS": 16, "HALF": 16},
    "awkward": {"BATCH": 3, "HEADS": 9, "KEY_HEADS": 3, "TOKENS": 37, "HALF": 21},
    "large": {"BATCH": 4, "HEADS": 32, "KEY_HEADS": 8, "TOKENS": 4096, "HALF": 64},
}
FIXED_INPUTS = (2, 3)


def turned(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]


class Model(nn.Module):
    def forward(
        self, q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return turned(q, cos, sin), turned(k, cos, sin)


def get_inputs():
    tokens = popcorn_pri.jitter_int(TOKENS)
    positions = torch.randint(4096, ()) + torch.arange(tokens)  # as if after a cached prefix
    angles = (positions[:, None] * 10000 ** (-torch.arange(HALF) / HALF)).repeat(1, 1, 2)
    q = torch.randn(BATCH, tokens, HEADS, 2 * HALF).transpose(1, 2)
    k = torch.randn(BATCH, tokens, KEY_HEADS, 2 * HALF).transpose(1, 2)
    return [q, k, angles.cos(), angles.sin()]


def get_init_inputs():
    return []


def least_bytes(inputs):
    """The inputs are read once, and the outputs are written once. A table's halves are equal."""
    q, k, cos, _ = inputs
    return 2 * (q.nbytes + k.nbytes) + cos.nbytes
