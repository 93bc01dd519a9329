"""A linear layer and its cross-entropy, with the logits of only one chunk of tokens at a time.

The loss is one number, so its gradients are known in the forward pass, but for one factor. A kernel
turns each chunk's logits into their gradient where they lie, and cuBLAS multiplies that out at
once. So there are three matrix products, as in PyTorch, and the backward pass only scales. Read
`cross_entropy` first.
"""

import contextlib
import itertools

import torch
import triton
import triton.language as tl
from torch import nn

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# Each chunk adds to the whole of the weight's gradient, so small chunks are slow.
CHUNK_TOKENS = 4096
CHUNK_LOGITS = 2**29
ROW_DEEP = 4  # loads of 8 logits that a thread has in flight
ROW_WARPS = 16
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
def losses_and_slopes(
    logits, targets, losses, classes, stride,
    IGNORED: tl.constexpr, SOFTCAP: tl.constexpr, SLOPES: tl.constexpr,
    BLOCK: tl.constexpr, DEEP: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    target, row = tl.load(targets + token), logits + token * stride
    counts = target != IGNORED
    read = tl.where(counts, classes, 0)
    top, log_total = summarise(row, read, SOFTCAP, BLOCK, DEEP)
    loss = loss_of(row, target, classes, top, log_total, SOFTCAP)
    tl.store(losses + token, tl.where(counts, loss, 0.0))
    if SLOPES:
        tl.debug_barrier()  # the target's logit has been read
        blocks = tl.cdiv(classes, BLOCK)
        for block in range(blocks):  # from the end, which is still in the cache
            column = (blocks - 1 - block) * BLOCK + tl.arange(0, BLOCK)
            values = load_logits(row + column, column < read, SOFTCAP)
            slopes = slopes_of(values, column == target, top, log_total, SOFTCAP)
            tl.store(row + column, tl.where(counts, slopes, 0.0), column < classes)


@triton.jit
def scale_kernel(x, factor, out, size):
    at = tl.program_id(0).to(tl.int64) * 2048 + tl.arange(0, 2048)
    tl.store(out + at, tl.load(x + at, at < size).to(tl.float32) * tl.load(factor), at < size)


def scaled(x, factor, dtype):
    out = torch.empty_like(x, dtype=dtype)
    scale_kernel[((x.numel() + 2047) // 2048,)](x, factor, out, x.numel())
    return out


def add_product(total, left, right, first):
    """total += left @ right, where the total may be float32 and the factors not."""
    options = {}
    if total.dtype != left.dtype:
        if total.is_cuda:
            options = {"out_dtype": total.dtype}
        else:
            left, right = left.float(), right.float()
    if first:
        torch.mm(left, right, **options, out=total)
    else:
        torch.addmm(total, left, right, **options, out=total)


def allocate(x, weight, bias, targets, ignore_index, softcap, wanted):
    """Room for each token's loss, and for the wanted gradients of their sum."""
    # Over many tokens float16 would overflow, and bfloat16 would round once for each chunk.
    at_once = x.dtype == torch.bfloat16 and x.shape[0] <= most_tokens(weight)
    return (
        torch.empty_like(targets, dtype=torch.float32),
        x.new_empty(x.shape if wanted[0] else 0),
        x.new_empty(weight.shape if wanted[1] else 0, dtype=x.dtype if at_once else torch.float32),
        x.new_empty(weight.shape[0] if wanted[2] else 0, dtype=torch.float32),
    )


def most_tokens(weight):
    return max(1, min(CHUNK_TOKENS, CHUNK_LOGITS // max(1, weight.shape[0])))


def run_chunks(x, weight, bias, targets, ignore_index, softcap, wanted):
    results = allocate(x, weight, bias, targets, ignore_index, softcap, wanted)
    losses, grad_x, grad_weight, grad_bias = results
    tokens, classes = len(x), len(weight)
    if tokens == 0:
        return tuple(result.zero_() for result in results)
    chunks = triton.cdiv(tokens, most_tokens(weight))
    # Of equal size, and in whole tiles of the matrix product where that fits.
    step = min(triton.cdiv(tokens, 128 * chunks) * 128, most_tokens(weight), tokens)
    room = x.new_empty(step, triton.cdiv(classes, 64) * 64)  # aligned rows, for any vocabulary
    deep, warps = (ROW_DEEP, ROW_WARPS) if classes > 4096 else (1, 2)
    for start in range(0, tokens, step):
        chunk = slice(start, start + step)
        part = x[chunk]
        logits = room[: len(part), :classes]
        if bias is None:
            torch.mm(part, weight.T, out=logits)
        else:
            torch.addmm(bias, part, weight.T, out=logits)
        losses_and_slopes[(len(part),)](
            logits, targets[chunk], losses[chunk], classes, room.stride(0),
            ignore_index, softcap, any(wanted), 256 * warps * deep, deep, num_warps=warps,
        )  # fmt: skip
        if wanted[0]:
            torch.mm(logits, weight, out=grad_x[chunk])
        if wanted[1]:
            add_product(grad_weight, logits.T, part, start == 0)
        if wanted[2]:
            sums = logits.sum(0, dtype=torch.float32)
            grad_bias.add_(sums) if start else grad_bias.copy_(sums)
    return results


def as_operator():
    """torch.compile would unroll the loop, and so compile again for each number of chunks."""
    # One process may load this file more than once.
    names = (f"linear_cross_entropy_{count}" for count in itertools.count())
    free = next(each for each in names if not hasattr(torch.ops.tuned_kernels, each))
    schema = (
        "(Tensor x, Tensor weight, Tensor? bias, Tensor targets, int ignore_index, float? softcap,"
        " bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor)"
    )
    torch.library.define(f"tuned_kernels::{free}", schema)
    torch.library.impl(f"tuned_kernels::{free}", "default", run_chunks)
    torch.library.register_fake(f"tuned_kernels::{free}", allocate)
    return getattr(torch.ops.tuned_kernels, free)


OPERATOR = as_operator()


def on_device_of(x):
    """Triton launches on the current device. Compiled code and autograd select it themselves."""
    return contextlib.nullcontext() if torch.compiler.is_compiling() else torch.cuda.device_of(x)


def run_forward(x, weight, bias, targets, ignore_index, mean, softcap, working, wanted):
    """The loss, what the sum was divided by, and the gradients of the sum."""
    layer = x.to(working), weight.to(working), None if bias is None else bias.to(working)
    run = OPERATOR if torch.compiler.is_compiling() else run_chunks
    with on_device_of(x):
        losses, *grads = run(*layer, targets, ignore_index, softcap, wanted)
    count = (targets != ignore_index).sum() if mean else targets.new_ones(())
    return losses.sum() / count, count, *grads


class LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, targets, ignore_index, mean, softcap, working, dtypes):
        ctx.dtypes = dtypes  # of the gradients, or None for each that is not wanted
        options = ignore_index, mean, softcap, working, [dtype is not None for dtype in dtypes]
        loss, *saved = run_forward(x, weight, bias, targets, *options)
        ctx.save_for_backward(*saved)
        return loss

    @staticmethod
    def backward(ctx, grad_loss):
        if torch.is_grad_enabled():
            raise RuntimeError("linear_cross_entropy has no second derivative")
        count, *grads = ctx.saved_tensors
        factor = grad_loss / count.clamp(min=1)
        pairs = zip(grads, ctx.dtypes, strict=True)
        grads = [None if dtype is None else scaled(grad, factor, dtype) for grad, dtype in pairs]
        return *grads, None, None, None, None, None, None


def linear_cross_entropy(
    x, weight, targets, bias=None, ignore_index=-100, reduction="mean", dtype=None, softcap=None
):
    """The mean or sum of the losses of int64 `targets` under the logits x @ weight.T + bias.

    As in PyTorch, the logits and the result have x's type, or under autocast its type and float32.
    `dtype` names another for the result. `softcap` replaces the logits by
    softcap * tanh(logits / softcap), as in Gemma 2.
    """
    layer = (x, weight) if bias is None else (x, weight, bias)
    autocast = torch.is_autocast_enabled(x.device.type)
    working = torch.get_autocast_dtype(x.device.type) if autocast else x.dtype
    if any(t.dtype not in FLOATS or not (autocast or t.dtype == working) for t in layer):
        raise ValueError("x, weight and bias must be float32, float16 or bfloat16, and all alike")
    if targets.dtype != torch.int64 or targets.shape != x.shape[:-1]:
        raise ValueError("targets must be int64, with one for each row of x")
    if reduction not in ("mean", "sum"):
        raise ValueError('reduction must be "mean" or "sum"')
    x, targets = x.reshape(targets.numel(), x.shape[-1]), targets.contiguous().view(-1)
    arguments = x, weight, bias, targets, ignore_index, reduction == "mean", softcap, working
    if torch.is_grad_enabled() and any(t.requires_grad for t in layer):
        dtypes = [t.dtype if t is not None and t.requires_grad else None for t in arguments[:3]]
        loss = LinearCrossEntropy.apply(*arguments, tuple(dtypes))
    else:
        loss = run_forward(*arguments, [False] * 3)[0]
    if dtype is None:
        dtype = torch.float32 if autocast else x.dtype
    return loss.to(dtype)


class ModelNew(nn.Module):
    def __init__(self, width: int, classes: int):
        super().__init__()
        self.head = nn.Linear(width, classes, bias=False)

    def forward(self, x: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return linear_cross_entropy(x, self.head.weight, targets, dtype=torch.float32)
