"""activation(gate) * up, forward and backward. It also solves `geglu_gate` and `geglu_tanh_gate`.

Each activation is v P(v) for some distribution function P, and one exponential gives both P and
its slope. So the backward pass can afford to compute the activation again from the inputs.
"""

import contextlib

import torch
import triton
import triton.language as tl
from torch import nn

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
FORWARD_BLOCK = 2048
BACKWARD_BLOCK = 1024
WARPS = 4
# PyTorch's 1 + erf and 1 + tanh cancel below this, so there GELU is 0, and here too.
LEAST = tl.constexpr(2.0**-26)


@triton.jit
def logistic(v):
    """The value and the slope. With -|v| in the exponent, nothing overflows."""
    small = tl.exp2(tl.abs(v) * -1.4426950409)
    upper = 1.0 / (1.0 + small)
    return tl.where(v > 0, upper, small * upper), small * upper * upper


@triton.jit
def distribution(v, ACTIVATION: tl.constexpr):
    """P(v) and its slope."""
    if ACTIVATION == "silu":
        p, slope = logistic(v)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is the logistic function of 2 u
        p, slope = logistic(v * (1.5957691216 + 0.0713548163 * v * v))
        slope = tl.where(p < LEAST, 0.0, slope * (1.5957691216 + 0.2140644488 * v * v))
    else:  # Abramowitz and Stegun's 26.2.17, which is within 7.5e-8
        slope = 0.3989422804 * tl.exp2(v * v * -0.7213475204)
        t = 1.0 / (1.0 + 0.2316419 * tl.abs(v))
        series = (((1.330274429 * t - 1.821255978) * t + 1.781477937) * t - 0.356563782) * t
        tail = slope * t * (series + 0.319381530)
        p = tl.where(v > 0, 1.0 - tail, tail)
    if ACTIVATION != "silu":
        p = tl.where(p < LEAST, 0.0, p)
    return p, slope


@triton.jit
def place(width, BLOCK: tl.constexpr):
    """This program's row and columns."""
    blocks = tl.cast((width - 1) // BLOCK + 1, tl.int32)  # division is slow in 64 bits
    row, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    return row.to(tl.int64), block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def gated_forward(gate, up, out, width, stride, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr):
    row, column = place(width, BLOCK)
    v = tl.load(gate + row * stride + column, column < width, 0.0).to(tl.float32)
    result = v
    if up is not None:
        result *= tl.load(up + row * stride + column, column < width, 0.0).to(tl.float32)
    p, _ = distribution(v, ACTIVATION)
    tl.store(out + row * width + column, result * p, column < width)


@triton.jit
def gated_backward(
    gate, up, grad_out, grad_gate, grad_up, width, stride,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column = place(width, BLOCK)
    at, inside = row * width + column, column < width
    v = tl.load(gate + row * stride + column, inside, 0.0).to(tl.float32)
    grad = tl.load(grad_out + at, inside, 0.0).to(tl.float32)
    p, slope = distribution(v, ACTIVATION)
    if up is not None:
        factor = tl.load(up + row * stride + column, inside, 0.0).to(tl.float32)
        tl.store(grad_up + at, grad * (v * p), inside)
        grad *= factor
    tl.store(grad_gate + at, grad * (p + v * slope), inside)


def in_rows(gate, up):
    """Both as rows with one stride: (gate, up, rows, width, stride). Dense tensors are one row."""
    if not gate.is_contiguous() and gate.shape[-1] >= 256:  # such as the halves of one tensor
        left = gate.reshape(-1, gate.shape[-1])
        right = None if up is None else up.reshape(left.shape)
        if left.stride(1) == 1 and (right is None or right.stride() == left.stride()):
            return left, right, left.shape[0], left.shape[1], left.stride(0)
    return gate.contiguous(), None if up is None else up.contiguous(), 1, gate.numel(), 0


def on_device_of(x):
    """Triton launches on the current device. Compiled code and autograd select it themselves."""
    return contextlib.nullcontext() if torch.compiler.is_compiling() else torch.cuda.device_of(x)


def run_forward(gate, up, activation):
    dtype = gate.dtype if up is None else torch.promote_types(gate.dtype, up.dtype)
    out = torch.empty_like(gate, dtype=dtype, memory_format=torch.contiguous_format)
    gate, up, rows, width, stride = in_rows(gate, up)
    grid = (rows * ((width + FORWARD_BLOCK - 1) // FORWARD_BLOCK),)
    with on_device_of(gate):
        gated_forward[grid](
            gate, up, out, width, stride, activation, FORWARD_BLOCK, num_warps=WARPS
        )
    return out


class Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up, activation):
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return run_forward(gate, up, activation)

    @staticmethod
    def backward(ctx, grad_out):
        if torch.is_grad_enabled():
            raise RuntimeError("gated has no second derivative")
        gate, up = ctx.saved_tensors
        grad_gate = gate.new_empty(gate.shape)
        grad_up = None if up is None else up.new_empty(up.shape)
        gate, up, rows, width, stride = in_rows(gate, up)
        gated_backward[(rows * ((width + BACKWARD_BLOCK - 1) // BACKWARD_BLOCK),)](
            gate, up, grad_out.contiguous(), grad_gate, grad_up, width, stride,
            ctx.activation, BACKWARD_BLOCK, num_warps=WARPS,
        )  # fmt: skip
        return grad_gate, grad_up, None


def gated(gate, up, activation="silu"):
    """activation(gate) * up, or the activation alone if `up` is None."""
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}")
    other = gate if up is None else up
    if gate.dtype not in FLOATS or other.dtype not in FLOATS or other.shape != gate.shape:
        raise ValueError("gate and up must be float32, float16 or bfloat16, of one shape")
    if torch.is_grad_enabled() and (gate.requires_grad or other.requires_grad):
        return Gated.apply(gate, up, activation)
    return run_forward(gate, up, activation)


class ModelNew(nn.Module):
    def __init__(self, approximate: str | None = None):
        """The GeGLU problems give GELU's `approximate`, and SwiGLU gives nothing."""
        super().__init__()
        self.activation = {None: "silu", "none": "gelu", "tanh": "gelu_tanh"}[approximate]

    def forward(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return gated(gate, up, self.activation)
