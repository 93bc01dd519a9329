"""LayerNorm, forward and backward. With a residual, it also solves `layer_norm_residual`.

It is laid out like `rms_norm`, which is the one to read first. The variance is taken around the
mean, which costs a second reduction: mean(x^2) - mean(x)^2 loses all its digits on shifted inputs.
"""

import contextlib

import torch
import triton
import triton.language as tl
from torch import nn

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
WIDEST = 8192
TILE = 2048  # narrower rows are taken several at a time
FORWARD_PER_THREAD = 32
BACKWARD_PER_THREAD = 16
BACKWARD_STAGES = 3
PROGRAMS_PER_SM = 2


@triton.jit
def columns(ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """For each row, so that the weights load in the tile's layout and need no shared memory."""
    return tl.broadcast_to(tl.arange(0, BLOCK)[None, :], ROWS, BLOCK)


@triton.jit
def load_input(x, residual, total, at, inside):
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + at, inside, 0.0).to(tl.float32)
        rounded = values.to(total.dtype.element_ty)
        tl.store(total + at, rounded, inside)
        values = rounded.to(tl.float32)
    return values


@triton.jit
def scaled(values, weight, column, WIDTH: tl.constexpr):
    if weight is not None:
        values *= tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["rows"])
def layer_norm_forward(
    x, residual, weight, bias, out, total, statistics, rows,
    WIDTH: tl.constexpr, EPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    first = columns(ROWS, BLOCK)
    values = load_input(x, residual, total, row * WIDTH + first, (row < rows) & (first < WIDTH))
    sums = values
    for start in range(BLOCK, WIDTH, BLOCK):
        inside = (row < rows) & (start + first < WIDTH)
        sums += load_input(x, residual, total, row * WIDTH + start + first, inside)
    mean = tl.sum(sums, 1, keep_dims=True) / WIDTH
    squares = tl.where(first < WIDTH, (values - mean) * (values - mean), 0.0)
    for start in range(BLOCK, WIDTH, BLOCK):
        inside = (row < rows) & (start + first < WIDTH)
        more = load_input(x, residual, total, row * WIDTH + start + first, inside) - mean
        squares += tl.where(inside, more * more, 0.0)
    rstd = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / WIDTH + EPS)
    if statistics is not None:
        tl.store(statistics + 2 * row, mean, row < rows)
        tl.store(statistics + 2 * row + 1, rstd, row < rows)

    for start in range(0, WIDTH, BLOCK):
        column = start + first
        at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
        if WIDTH > BLOCK:
            values = load_input(x, residual, total, at, inside)
        result = scaled((values - mean) * rstd, weight, column, WIDTH)
        if bias is not None:
            result += tl.load(bias + column, column < WIDTH, 0.0).to(tl.float32)
        tl.store(out + at, result, inside)


@triton.jit
def load_pair(x, grad_out, mean, rstd, at, inside):
    """Outside the row only the gradient is zero, which is enough: it is a factor of every sum."""
    normal = (tl.load(x + at, inside, 0.0).to(tl.float32) - mean) * rstd
    return normal, tl.load(grad_out + at, inside, 0.0).to(tl.float32)


@triton.jit
def store_gradient(grad_x, grad_total, values, at, inside):
    if grad_total is not None:
        values += tl.load(grad_total + at, inside, 0.0).to(tl.float32)
    tl.store(grad_x + at, values, inside)


@triton.jit(do_not_specialize=["rows"])
def layer_norm_backward(
    x, weight, statistics, grad_out, grad_total, grad_x, partials, rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    first = columns(ROWS, BLOCK)
    mine = program * 2 * WIDTH  # in `partials`: the scale's sums, and then the shift's
    gain = scaled(tl.full([ROWS, BLOCK], 1.0, tl.float32), weight, first, WIDTH)
    grad_gain = tl.zeros([ROWS, BLOCK], tl.float32)
    grad_shift = tl.zeros([ROWS, BLOCK], tl.float32)
    for top in tl.range(program * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        row = top + tl.arange(0, ROWS)[:, None].to(tl.int64)
        at, inside = row * WIDTH + first, (row < rows) & (first < WIDTH)
        mean = tl.load(statistics + 2 * row, row < rows, 0.0)
        rstd = tl.load(statistics + 2 * row + 1, row < rows, 0.0)
        normal, grad = load_pair(x, grad_out, mean, rstd, at, inside)
        grad_gain += grad * normal
        grad_shift += grad
        sums, products = grad * gain, grad * gain * normal
        for start in range(BLOCK, WIDTH, BLOCK):
            within = (row < rows) & (start + first < WIDTH)
            more, its_grad = load_pair(x, grad_out, mean, rstd, at + start, within)
            its_grad = scaled(its_grad, weight, start + first, WIDTH)
            sums += its_grad
            products += its_grad * more
        level = tl.sum(sums, 1, keep_dims=True) / WIDTH
        along = tl.sum(products, 1, keep_dims=True) / WIDTH

        across = grad * gain - level - normal * along
        store_gradient(grad_x, grad_total, across * rstd, at, inside)
        for start in range(BLOCK, WIDTH, BLOCK):
            within = (row < rows) & (start + first < WIDTH)
            more, its_grad = load_pair(x, grad_out, mean, rstd, at + start, within)
            across = scaled(its_grad, weight, start + first, WIDTH) - level - more * along
            store_gradient(grad_x, grad_total, across * rstd, at + start, within)
            if partials is not None:  # no other program adds to these, so the order is fixed
                place = partials + mine + start + first
                tl.atomic_add(place, its_grad * more, within, sem="relaxed")
                tl.atomic_add(place + WIDTH, its_grad, within, sem="relaxed")
    if partials is not None:
        column = tl.arange(0, BLOCK)
        tl.store(partials + mine + column, tl.sum(grad_gain, 0), column < WIDTH)
        tl.store(partials + mine + WIDTH + column, tl.sum(grad_shift, 0), column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def sum_partials(partials, grad_weight, grad_bias, rows, WIDTH: tl.constexpr):
    column = tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32)
    half = tl.program_id(1)
    sums = tl.zeros([512, 32], tl.float32)
    for top in range(0, rows, 512):
        row = top + tl.arange(0, 512)[:, None].to(tl.int64)
        inside = (row < rows) & (column < WIDTH)
        sums += tl.load(partials + (2 * row + half) * WIDTH + column, inside, 0.0)
    summed = tl.sum(sums, 0)
    if grad_weight is not None:
        tl.store(grad_weight + column, summed, column < WIDTH * (1 - half))
    if grad_bias is not None:
        tl.store(grad_bias + column, summed, column < WIDTH * half)


def tiling(width, per_thread):
    """Rows and columns of a program's tile, and its warps."""
    block = 16
    while block < width and block < WIDEST:
        block *= 2
    rows = max(1, TILE // block)
    return rows, block, min(32, rows * block // (32 * per_thread))


def on_device_of(x):
    """Triton launches on the current device. Compiled code and autograd select it themselves."""
    return contextlib.nullcontext() if torch.compiler.is_compiling() else torch.cuda.device_of(x)


def run_forward(x, weight, bias, residual, eps, dtype, for_backward):
    width = x.shape[-1]
    rows = x.numel() // max(width, 1)
    total = None
    if residual is not None:
        total = torch.empty_like(x, dtype=torch.promote_types(x.dtype, residual.dtype))
    out = torch.empty_like(x if total is None else total, dtype=dtype)
    statistics = x.new_empty((rows, 2), dtype=torch.float32) if for_backward else None
    tall, block, warps = tiling(width, FORWARD_PER_THREAD)
    with on_device_of(x):
        layer_norm_forward[((rows + tall - 1) // tall,)](
            x, residual, weight, bias, out, total, statistics, rows,
            width, eps, tall, block, num_warps=warps,
        )  # fmt: skip
    return out, total, statistics


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, residual, eps, dtype):
        out, total, statistics = run_forward(x, weight, bias, residual, eps, dtype, True)
        ctx.save_for_backward(x if total is None else total, weight, bias, statistics)
        return out if total is None else (out, total)

    @staticmethod
    def backward(ctx, grad_out, grad_total=None):
        if torch.is_grad_enabled():
            raise RuntimeError("layer_norm has no second derivative")
        x, weight, bias, statistics = ctx.saved_tensors
        rows, width = statistics.shape[0], x.shape[-1]
        tall, block, warps = tiling(width, BACKWARD_PER_THREAD)
        sms = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
        most = sms * PROGRAMS_PER_SM
        programs = min((rows + tall - 1) // tall, most)
        grad_x, partials = torch.empty_like(x), None
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        if grad_weight is not None or grad_bias is not None:
            if width > block:
                partials = statistics.new_zeros((programs, 2, width))
            else:  # a size that followed the rows would make torch.compile compile again
                partials = statistics.new_empty((most, 2, width))
        if grad_total is not None:
            grad_total = grad_total.contiguous()
        # Each further stage keeps a tile of every input in shared memory.
        stages = (
            BACKWARD_STAGES
            if block * max(x.element_size(), grad_out.element_size()) <= 16384
            else 1
        )
        layer_norm_backward[(programs,)](
            x, weight, statistics, grad_out.contiguous(), grad_total, grad_x, partials, rows,
            width, tall, block, stages, num_warps=warps,
        )  # fmt: skip
        if partials is not None:
            grid = ((width + 31) // 32, 2)
            sum_partials[grid](partials, grad_weight, grad_bias, programs, width, num_warps=8)
        return grad_x, grad_weight, grad_bias, None if grad_total is None else grad_x, None, None


def checked(name, tensor, shape):
    if tensor is None:
        return None
    if tensor.dtype not in FLOATS or tensor.shape != shape:
        raise ValueError(f"{name} must be float32, float16 or bfloat16, of shape {tuple(shape)}")
    return tensor.contiguous()


def layer_norm(x, weight, bias, eps, residual=None, dtype=None):
    """(x - mean) / sqrt(variance + eps) * weight + bias over the last axis. Either may be None.

    With a `residual`, it normalises x + residual, and returns that sum as well. The result has the
    input's type, unless `dtype` names another.
    """
    shape = x.shape
    x, residual = checked("x", x, shape), checked("residual", residual, shape)
    weight, bias = checked("weight", weight, (shape[-1],)), checked("bias", bias, (shape[-1],))
    arguments = x, weight, bias, residual, eps, dtype
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in arguments[:4]):
        return LayerNorm.apply(*arguments)
    out, total, _ = run_forward(*arguments, False)
    return out if total is None else (out, total)


class ModelNew(nn.Module):
    def __init__(self, hidden: int):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden))
        self.bias = nn.Parameter(torch.zeros(hidden))

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None):
        return layer_norm(x, self.weight, self.bias, 1e-5, residual)
