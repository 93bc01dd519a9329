"""Softmax over the last axis, forward and backward.

A program holds whole rows in registers, so each tensor crosses the memory bus once. A row wider
than `WIDEST` is read twice: for its maximum and sum, and then for the result. The width is no
compile-time constant, since attention's grows with each token.
"""

import contextlib

import torch
import triton
import triton.language as tl
from torch import nn

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
WIDEST = 16384
TILE = 2048  # narrower rows are taken several at a time
FORWARD_PER_THREAD = 32
BACKWARD_PER_THREAD = 16
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def exp(v):
    return tl.exp2(v * 1.4426950409)


@triton.jit(do_not_specialize=["rows"])
def softmax_forward(
    x, out, rows, width, ROWS: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    at = row * width + column
    if not WIDE:
        inside = (row < rows) & (column < width)
        values = tl.load(x + at, inside, -float("inf")).to(tl.float32)
        powers = exp(values - tl.max(values, 1, keep_dims=True))
        tl.store(out + at, powers * (1.0 / tl.sum(powers, 1, keep_dims=True)), inside)
    else:
        # Not -inf, which would turn a first block of nothing but -inf into NaN.
        top, total = tl.full([ROWS, 1], LOWEST, tl.float32), tl.zeros([ROWS, 1], tl.float32)
        for start in range(0, width, BLOCK):
            values = tl.load(x + at + start, column < width - start, -float("inf")).to(tl.float32)
            higher = tl.maximum(top, tl.max(values, 1, keep_dims=True))
            total = total * exp(top - higher) + tl.sum(exp(values - higher), 1, keep_dims=True)
            top = higher
        for start in range(0, width, BLOCK):
            values = tl.load(x + at + start, column < width - start, 0.0).to(tl.float32)
            tl.store(out + at + start, exp(values - top) * (1.0 / total), column < width - start)


@triton.jit
def load_pair(out, grad_out, at, inside):
    p = tl.load(out + at, inside, 0.0).to(tl.float32)
    return p, tl.load(grad_out + at, inside, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def softmax_backward(
    out, grad_out, grad_x, rows, width, ROWS: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    at = row * width + column
    if not WIDE:
        inside = (row < rows) & (column < width)
        p, grad = load_pair(out, grad_out, at, inside)
        tl.store(grad_x + at, p * (grad - tl.sum(p * grad, 1, keep_dims=True)), inside)
    else:
        products = tl.zeros([ROWS, BLOCK], tl.float32)
        for start in range(0, width, BLOCK):
            p, grad = load_pair(out, grad_out, at + start, column < width - start)
            products += p * grad
        expected = tl.sum(products, 1, keep_dims=True)
        for start in range(0, width, BLOCK):
            p, grad = load_pair(out, grad_out, at + start, column < width - start)
            tl.store(grad_x + at + start, p * (grad - expected), column < width - start)


def launch(kernel, per_thread, x, *others):
    width = x.shape[-1]
    rows = x.numel() // max(width, 1)
    block = 16
    while block < width and block < WIDEST:
        block *= 2
    wide = True if width > block else False  # noqa: SIM210 (torch.compile needs the plain value)
    tall = max(1, TILE // block)
    warps = min(32, tall * block // (32 * per_thread))
    kernel[((rows + tall - 1) // tall,)](
        x, *others, rows, width, tall, block, wide, num_warps=warps
    )


def on_device_of(x):
    """Triton launches on the current device. Compiled code and autograd select it themselves."""
    return contextlib.nullcontext() if torch.compiler.is_compiling() else torch.cuda.device_of(x)


def run_forward(x, dtype):
    out = torch.empty_like(x, dtype=dtype)
    with on_device_of(x):
        launch(softmax_forward, FORWARD_PER_THREAD, x, out)
    return out


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dtype):
        out = run_forward(x, dtype)
        ctx.save_for_backward(out)
        ctx.dtype = x.dtype
        return out

    @staticmethod
    def backward(ctx, grad_out):
        if torch.is_grad_enabled():
            raise RuntimeError("softmax has no second derivative")
        (out,) = ctx.saved_tensors
        grad_x = torch.empty_like(out, dtype=ctx.dtype)
        launch(softmax_backward, BACKWARD_PER_THREAD, out, grad_out.contiguous(), grad_x)
        return grad_x, None


def softmax(x, dtype=None):
    """Over the last axis. The result has the input's type, unless `dtype` names another."""
    if x.dtype not in FLOATS:
        raise ValueError("x must be float32, float16 or bfloat16")
    if torch.is_grad_enabled() and x.requires_grad:
        return Softmax.apply(x.contiguous(), dtype)
    return run_forward(x.contiguous(), dtype)


class ModelNew(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return softmax(x)
