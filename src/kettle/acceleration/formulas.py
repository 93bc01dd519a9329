"""What each of kettle's kernels computes, in plain PyTorch and with the kernel's own signature.

These only propose a match, cheaply and with nothing to compile. The judge grades the real kernel.
"""

import torch
from torch import Tensor
from torch.nn import functional

_Type = torch.dtype | None
_ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}
ACTIVATIONS = tuple(_ACTIVATIONS)


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float = 0.0,
    round_first: bool = False,
    residual: Tensor | None = None,
    dtype: _Type = None,
) -> Tensor | tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    y = functional.rms_norm(total.float(), total.shape[-1:], eps=eps)
    y = y.to(total.dtype) if round_first else y
    y = (y if weight is None else y * (offset + weight.float())).to(dtype)
    return y if residual is None else (y, total)


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    dtype: _Type = None,
) -> Tensor | tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    scale, shift = (each if each is None else each.float() for each in (weight, bias))
    y = functional.layer_norm(total.float(), total.shape[-1:], scale, shift, eps).to(dtype)
    return y if residual is None else (y, total)


def gated(gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
    active: Tensor = _ACTIVATIONS[activation](gate)  # type: ignore[operator]
    return active if up is None else active * up


def softmax(x: Tensor, dtype: _Type = None) -> Tensor:
    return x.float().softmax(-1).to(dtype)


def rotary(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor | None]:
    def turned(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        c, s = (t.tile(x.shape[-1] // t.shape[-1]).unsqueeze(-3) for t in (cos, sin))
        return x * c + torch.cat([-second, first], dim=-1) * s

    return turned(q), k if k is None else turned(k)


def cross_entropy(
    logits: Tensor, targets: Tensor, ignore_index: int, reduction: str, dtype: _Type = None
) -> Tensor:
    rows, labels = logits.float().flatten(0, -2), targets.flatten()
    loss = functional.cross_entropy(rows, labels, ignore_index=ignore_index, reduction=reduction)
    return (loss.view(targets.shape) if reduction == "none" else loss).to(dtype)
