"""Cross-entropy from logits, forward and backward.

The forward pass reads each row once, and keeps two numbers of it. From those the backward pass
computes the softmax again, so the probabilities are never stored. Ignored rows are never read.
"""

import contextlib

import torch
import triton
import triton.language as tl
from torch import nn

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FORWARD_DEEP = 4  # loads of 8 logits that a thread has in flight
FORWARD_WARPS = 8
BACKWARD_BLOCK = 4096
BACKWARD_WARPS = 4
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def exp(v):
    return tl.exp2(v * 1.4426950409)


@triton.jit
def load_logits(at, inside, SOFTCAP: tl.constexpr):
    values = tl.load(at, inside, -float("inf")).to(tl.float32)
    if SOFTCAP is not None:  # SOFTCAP * tanh(values / SOFTCAP)
        capped = 2.0 * SOFTCAP / (1.0 + exp(values * (-2.0 / SOFTCAP))) - SOFTCAP
        values = tl.where(inside, capped, -float("inf"))
    return values


@triton.jit
def summarise(row, classes, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr, DEEP: tl.constexpr):
    """A row's maximum, and the log of the sum of exp(logit - maximum).

    Their sum would round away the second when the logits are large. Each column of the tile has a
    running maximum of its own, so threads do not meet in the loop.
    """
    SPAN: tl.constexpr = BLOCK // DEEP
    column = tl.arange(0, DEEP)[:, None] * SPAN + tl.arange(0, SPAN)[None, :]
    # Not -inf, which would turn a column of nothing but -inf into NaN.
    tops, totals = tl.full([SPAN], LOWEST, tl.float32), tl.zeros([SPAN], tl.float32)
    for start in range(0, classes, BLOCK):
        values = load_logits(row + start + column, column < classes - start, SOFTCAP)
        higher = tl.maximum(tops, tl.max(values, 0))
        totals = totals * exp(tops - higher) + tl.sum(exp(values - higher[None, :]), 0)
        tops = higher
    top = tl.max(tops, 0)
    return top, tl.log(tl.sum(totals * exp(tops - top), 0))


@triton.jit
def loss_of(row, target, classes, top, log_total, SOFTCAP: tl.constexpr):
    """NaN for a target that is no class: raising an error would mean waiting for the device."""
    known = (target >= 0) & (target < classes)
    return tl.where(
        known, top - load_logits(row + target, known, SOFTCAP) + log_total, float("nan")
    )


@triton.jit
def slopes_of(values, is_target, top, log_total, SOFTCAP: tl.constexpr):
    slopes = exp(values - top - log_total) - is_target.to(tl.float32)
    if SOFTCAP is not None:
        slopes *= 1.0 - values * values / (SOFTCAP * SOFTCAP)
    return slopes


@triton.jit
def cross_entropy_forward(
    logits, targets, losses, summaries, classes,
    IGNORED: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr, DEEP: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    target, row = tl.load(targets + token), logits + token * classes
    if target == IGNORED:
        tl.store(losses + token, 0.0)
    else:
        top, log_total = summarise(row, classes, SOFTCAP, BLOCK, DEEP)
        tl.store(losses + token, loss_of(row, target, classes, top, log_total, SOFTCAP))
        if summaries is not None:
            tl.store(summaries + 2 * token, top)
            tl.store(summaries + 2 * token + 1, log_total)


@triton.jit
def cross_entropy_backward(
    logits, targets, summaries, grad_losses, grad_logits, classes,
    IGNORED: tl.constexpr, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # From the end, where the forward pass has just left its last rows in the cache.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    blocks = tl.cast((classes - 1) // BLOCK + 1, tl.int32)
    token = (program // blocks).to(tl.int64)
    column = (program % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    at, target = token * classes + column, tl.load(targets + token)
    top, log_total = tl.load(summaries + 2 * token), tl.load(summaries + 2 * token + 1)
    grad = tl.load(grad_losses + token).to(tl.float32)
    values = load_logits(logits + at, column < tl.where(target == IGNORED, 0, classes), SOFTCAP)
    grads = grad * slopes_of(values, column == target, top, log_total, SOFTCAP)
    tl.store(grad_logits + at, tl.where(target == IGNORED, 0.0, grads), column < classes)


def on_device_of(x):
    """Triton launches on the current device. Compiled code and autograd select it themselves."""
    return contextlib.nullcontext() if torch.compiler.is_compiling() else torch.cuda.device_of(x)


def run_forward(logits, targets, ignore_index, softcap, dtype, for_backward):
    tokens, classes = targets.numel(), logits.shape[-1]
    losses = torch.empty_like(targets, dtype=dtype)
    summaries = logits.new_empty((tokens, 2), dtype=torch.float32) if for_backward else None
    deep, warps = (FORWARD_DEEP, FORWARD_WARPS) if classes > 1024 else (1, 1)
    with on_device_of(logits):
        cross_entropy_forward[(tokens,)](
            logits, targets, losses, summaries, classes,
            ignore_index, softcap, 256 * warps * deep, deep, num_warps=warps,
        )  # fmt: skip
    return losses, summaries


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, targets, ignore_index, softcap, dtype):
        losses, summaries = run_forward(logits, targets, ignore_index, softcap, dtype, True)
        ctx.save_for_backward(logits, targets, summaries)
        ctx.ignore_index, ctx.softcap = ignore_index, softcap
        return losses

    @staticmethod
    def backward(ctx, grad_losses):
        if torch.is_grad_enabled():
            raise RuntimeError("cross_entropy has no second derivative")
        logits, targets, summaries = ctx.saved_tensors
        grad_logits, classes = torch.empty_like(logits), logits.shape[-1]
        block, warps = (BACKWARD_BLOCK, BACKWARD_WARPS) if classes > 1024 else (256, 1)
        cross_entropy_backward[(targets.numel() * ((classes + block - 1) // block),)](
            logits, targets, summaries, grad_losses.contiguous(), grad_logits, classes,
            ctx.ignore_index, ctx.softcap, block, num_warps=warps,
        )  # fmt: skip
        return grad_logits, None, None, None, None


def cross_entropy(logits, targets, ignore_index=-100, reduction="mean", dtype=None, softcap=None):
    """The loss of int64 `targets` under `logits`, which have one more axis, the last.

    It is computed in float32, and has the logits' type unless `dtype` names another. With
    `softcap`, the logits are first replaced by softcap * tanh(logits / softcap), as in Gemma 2.
    """
    if logits.dtype not in FLOATS:
        raise ValueError("logits must be float32, float16 or bfloat16")
    if targets.dtype != torch.int64 or targets.shape != logits.shape[:-1]:
        raise ValueError("targets must be int64, with one for each row of logits")
    if reduction not in ("none", "mean", "sum"):
        raise ValueError('reduction must be "none", "mean" or "sum"')
    dtype = logits.dtype if dtype is None else dtype
    each = dtype if reduction == "none" else torch.float32
    arguments = logits.contiguous(), targets.contiguous(), ignore_index, softcap, each
    if torch.is_grad_enabled() and logits.requires_grad:
        losses = CrossEntropy.apply(*arguments)
    else:
        losses, _ = run_forward(*arguments, False)
    if reduction == "none":
        return losses
    total = losses.sum()
    return (total if reduction == "sum" else total / (targets != ignore_index).sum()).to(dtype)


class ModelNew(nn.Module):
    def forward(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return cross_entropy(logits, targets, reduction="none")
