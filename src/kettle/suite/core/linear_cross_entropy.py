"""A language model's last layer and its mean cross-entropy loss, which is computed in float32.

For x of shape (tokens, width), int64 targets y, and a weight W of shape (classes, width):

    z = x W^T
    out = mean over i of (log(sum over k of exp(z[i, k])) - z[i, y[i]])

A target of -100 marks padding, which the mean leaves out.
"""

import torch
from torch import nn

LEVEL = 2

TOKENS = 32
WIDTH = 64
CLASSES = 256

SIZES = {
    "small": {"TOKENS": 32, "WIDTH": 64, "CLASSES": 256},
    "awkward": {"TOKENS": 37, "WIDTH": 67, "CLASSES": 1001},
    "large": {"TOKENS": 8192, "WIDTH": 2048, "CLASSES": 32000},
}
PADDING = -100


class Model(nn.Module):
    def __init__(self, width: int, classes: int):
        super().__init__()
        self.head = nn.Linear(width, classes, bias=False)

    def forward(self, x: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self.head(x).float(), targets, ignore_index=PADDING)


def get_inputs():
    tokens = popcorn_pri.jitter_int(TOKENS)
    padded = torch.randperm(tokens) < tokens // 8
    targets = torch.randint(CLASSES, (tokens,)).masked_fill(padded, PADDING)
    return [5 * torch.randn(tokens, WIDTH), targets]


def get_init_inputs():
    return [WIDTH, CLASSES]
