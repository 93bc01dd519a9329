"""Rotary position embedding, forward and backward. It also solves `rotary_query_key`.

One launch turns the queries and the keys. A program takes a few tokens of a few heads, so that it
reads long runs of memory whichever of the two axes is the outer one, and nothing is copied first.
The backward pass is the same kernel with the transposed rotation.
"""

import contextlib

import torch
import triton
import triton.language as tl
from torch import nn

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
TOKEN_TILE = 4
HEAD_TILE = 4
PAIRS_PER_THREAD = 8


@triton.jit
def turn(x, out, cos, sin, inside, HALF: tl.constexpr, TABLE: tl.constexpr, BACKWARD: tl.constexpr):
    # x comes from further away than the tables, so it is asked for first.
    first = tl.load(x, inside, 0.0).to(tl.float32)
    second = tl.load(x + HALF, inside, 0.0).to(tl.float32)
    cos_first = tl.load(cos, inside, 0.0).to(tl.float32)
    sin_first = tl.load(sin, inside, 0.0).to(tl.float32)
    cos_second, sin_second = cos_first, sin_first
    if TABLE > HALF:
        cos_second = tl.load(cos + HALF, inside, 0.0).to(tl.float32)
        sin_second = tl.load(sin + HALF, inside, 0.0).to(tl.float32)
    if BACKWARD:
        sin_first, sin_second = -sin_second, -sin_first
    tl.store(out, first * cos_first - second * sin_first, inside)
    tl.store(out + HALF, first * sin_second + second * cos_second, inside)


@triton.jit
def dense(batch, head, token, tokens, HEADS: tl.constexpr, BY_TOKEN: tl.constexpr):
    """The row of a result that is laid out as (batch, token, head) or as (batch, head, token)."""
    if BY_TOKEN:
        row = (batch * tokens + token) * HEADS + head
    else:
        row = (batch * HEADS + head) * tokens + token
    return row


@triton.jit(do_not_specialize=["tokens"])
def rotate(
    q, k, cos, sin, q_out, k_out, tokens, table_batch,
    q_batch, q_head, q_token, k_batch, k_head, k_token,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HALF: tl.constexpr, TABLE: tl.constexpr,
    Q_BY_TOKEN: tl.constexpr, K_BY_TOKEN: tl.constexpr, BACKWARD: tl.constexpr,
    TOKENS: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    Q_GROUPS: tl.constexpr = (Q_HEADS + HEADS - 1) // HEADS
    GROUPS: tl.constexpr = Q_GROUPS + (K_HEADS + HEADS - 1) // HEADS
    group, span = tl.program_id(0) % GROUPS, tl.program_id(0) // GROUPS
    spans = tl.cdiv(tokens, TOKENS).to(tl.int32)
    batch = (span // spans).to(tl.int64)
    token = (span % spans).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, None, :]
    heads = tl.arange(0, HEADS)[None, :, None].to(tl.int64)
    inside = (token < tokens) & (column < HALF)

    # Each head loads the tables for itself: the cache has them, and a broadcast would go through
    # shared memory.
    in_table = batch * table_batch + token * TABLE + column + 0 * heads
    cos, sin = cos + in_table, sin + in_table

    if group < Q_GROUPS:
        head = group * HEADS + heads
        source = q + batch * q_batch + head * q_head + token * q_token + column
        target = q_out + dense(batch, head, token, tokens, Q_HEADS, Q_BY_TOKEN) * 2 * HALF + column
        turn(source, target, cos, sin, inside & (head < Q_HEADS), HALF, TABLE, BACKWARD)
    elif k is not None:
        head = (group - Q_GROUPS) * HEADS + heads
        at = dense(batch, head, token, tokens, K_HEADS, K_BY_TOKEN) * 2 * HALF + column
        k_source = k + batch * k_batch + head * k_head + token * k_token + column
        turn(k_source, k_out + at, cos, sin, inside & (head < K_HEADS), HALF, TABLE, BACKWARD)


def layout_of(x):
    """Whether the heads of one token lie together, as they do after a projection."""
    return True if x is not None and x.stride(1) < x.stride(2) else False  # noqa: SIM210


def prepare(x, dtype, by_token, backward):
    """The tensor to read, its three outer strides, and room for its result."""
    if x is None:
        return None, (0, 0, 0), None
    _, heads, tokens, width = x.shape
    inner = (width, heads * width) if by_token else (tokens * width, width)
    strides = heads * tokens * width, *inner
    out = x.new_empty_strided(x.shape, (*strides, 1), dtype=dtype)
    if backward and torch.compiler.is_compiling():  # a gradient's strides are not yet known
        return (x.transpose(1, 2) if by_token else x).contiguous(), strides, out
    x = x if x.stride(3) == 1 else x.contiguous()
    return x, x.stride()[:3], out


def launch(q, k, cos, sin, dtypes, layouts, backward):
    batch, q_heads, tokens, width = q.shape
    k_heads = 0 if k is None else k.shape[1]
    q, q_strides, q_out = prepare(q, dtypes[0], layouts[0], backward)
    k, k_strides, k_out = prepare(k, dtypes[1], layouts[1], backward)
    table, half, block = cos.shape[-1], width // 2, 8
    while block < half and block < 128:
        block *= 2
    table_batch = tokens * table if cos.dim() == 3 and cos.shape[0] > 1 else 0
    groups = (q_heads + HEAD_TILE - 1) // HEAD_TILE + (k_heads + HEAD_TILE - 1) // HEAD_TILE
    spans = batch * ((tokens + TOKEN_TILE - 1) // TOKEN_TILE)
    warps = max(1, TOKEN_TILE * HEAD_TILE * block // (32 * PAIRS_PER_THREAD))
    rotate[(spans * groups, (half + block - 1) // block)](
        q, k, cos, sin, q_out, k_out, tokens, table_batch, *q_strides, *k_strides,
        q_heads, k_heads, half, table, *layouts, backward,
        TOKEN_TILE, HEAD_TILE, block, num_warps=warps,
    )  # fmt: skip
    return q_out, k_out


def on_device_of(x):
    """Triton launches on the current device. Compiled code and autograd select it themselves."""
    return contextlib.nullcontext() if torch.compiler.is_compiling() else torch.cuda.device_of(x)


def run_forward(q, k, cos, sin):
    dtypes = [None if x is None else torch.promote_types(x.dtype, cos.dtype) for x in (q, k)]
    with on_device_of(q):
        return launch(q, k, cos, sin, dtypes, (layout_of(q), layout_of(k)), False)


def table_gradients(pairs, shape):
    """Tables are rarely learnt, so PyTorch's operators will do."""
    grad_cos = grad_sin = 0
    for x, grad in pairs:
        first, second = x.float().chunk(2, dim=-1)
        grad_cos = grad_cos + (grad * x.float()).sum(1)
        grad_sin = grad_sin + (grad * torch.cat([-second, first], dim=-1)).sum(1)
    grads = grad_cos, grad_sin
    return [g.unflatten(-1, (-1, shape[-1])).sum(-2).sum_to_size(shape) for g in grads]


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, cos, sin, learnt):
        ctx.save_for_backward(cos, sin, q if learnt else None, k if learnt else None)
        ctx.dtypes = q.dtype, None if k is None else k.dtype
        ctx.layouts = layout_of(q), layout_of(k)
        q_out, k_out = run_forward(q, k, cos, sin)
        return q_out if k is None else (q_out, k_out)

    @staticmethod
    def backward(ctx, grad_q, grad_k=None):
        if torch.is_grad_enabled():
            raise RuntimeError("rotary has no second derivative")
        cos, sin, q, k = ctx.saved_tensors
        tables = None, None
        if q is not None:
            pairs = [(q, grad_q)] if k is None else [(q, grad_q), (k, grad_k)]
            tables = table_gradients(pairs, cos.shape)
        return *launch(grad_q, grad_k, cos, sin, ctx.dtypes, ctx.layouts, True), *tables, None


def rotary(q, k, cos, sin):
    """Turns feature j and feature j + width / 2 of q and of k, and returns both. k may be None.

    They have the shape (batch, heads, tokens, width), with any strides, and may differ in their
    heads. The tables are (tokens, w) or (1 or batch, tokens, w), with w the width or its half.
    """
    other = q if k is None else k
    if q.dtype not in FLOATS or other.dtype not in FLOATS or cos.dtype not in FLOATS:
        raise ValueError("q, k and the tables must be float32, float16 or bfloat16")
    batch, _, tokens, width = q.shape
    if width % 2 or other.shape != (batch, other.shape[1], tokens, width):
        raise ValueError("q and k must have an even width, and differ only in their heads")
    *outer, length, table = cos.shape
    fits = length == tokens and (table == width or 2 * table == width) and len(outer) <= 1
    if not fits or (outer and outer[0] != 1 and outer[0] != batch):
        raise ValueError("cos must be (tokens, w) or (1 or batch, tokens, w), for all or half of q")
    if sin.shape != cos.shape or sin.dtype != cos.dtype:
        raise ValueError("sin must have the shape and type of cos")
    cos, sin = cos.contiguous(), sin.contiguous()
    learnt = cos.requires_grad or sin.requires_grad
    if torch.is_grad_enabled() and (q.requires_grad or other.requires_grad or learnt):
        turned = Rotary.apply(q, k, cos, sin, learnt)
        return (turned, None) if k is None else turned
    return run_forward(q, k, cos, sin)


class ModelNew(nn.Module):
    def forward(self, q: torch.Tensor, *rest: torch.Tensor):
        """The rest is cos and sin, after k if there is one."""
        return rotary(q, *rest) if len(rest) == 3 else rotary(q, None, *rest)[0]
