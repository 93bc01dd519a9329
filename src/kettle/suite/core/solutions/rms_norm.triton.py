"""RMSNorm, forward and backward. With a residual, it also solves `rms_norm_residual`.

A program holds whole rows in registers, so each tensor crosses the memory bus once. Of a row wider
than `WIDEST`, only the first block stays there, and the others are read twice. In the backward
pass a few programs share all the rows, so that each can sum the scale's gradient in registers.
"""

import contextlib

import torch
import triton
import triton.language as tl
from torch import nn

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
WIDEST = 8192
TILE = 2048  # narrower rows are taken several at a time
FORWARD_PER_THREAD = 16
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
def scaled(values, weight, column, WIDTH: tl.constexpr, OFFSET: tl.constexpr):
    if weight is not None:
        values *= tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32) + OFFSET
    return values


@triton.jit(do_not_specialize=["rows"])
def rms_norm_forward(
    x, residual, weight, out, total, rstds, rows,
    WIDTH: tl.constexpr, EPS: tl.constexpr, OFFSET: tl.constexpr, ROUND: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    first = columns(ROWS, BLOCK)
    values = load_input(x, residual, total, row * WIDTH + first, (row < rows) & (first < WIDTH))
    squares = values * values
    for start in range(BLOCK, WIDTH, BLOCK):
        inside = (row < rows) & (start + first < WIDTH)
        more = load_input(x, residual, total, row * WIDTH + start + first, inside)
        squares += more * more
    rstd = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / WIDTH + EPS)
    if rstds is not None:
        tl.store(rstds + row, rstd, row < rows)

    for start in range(0, WIDTH, BLOCK):
        column = start + first
        at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
        if WIDTH > BLOCK:
            values = load_input(x, residual, total, at, inside)
        normal = values * rstd
        if ROUND:
            normal = normal.to((x if residual is None else total).dtype.element_ty).to(tl.float32)
        tl.store(out + at, scaled(normal, weight, column, WIDTH, OFFSET), inside)


@triton.jit
def load_pair(x, grad_out, rstd, at, inside):
    normal = tl.load(x + at, inside, 0.0).to(tl.float32) * rstd
    return normal, tl.load(grad_out + at, inside, 0.0).to(tl.float32)


@triton.jit
def store_gradient(grad_x, grad_total, values, at, inside):
    if grad_total is not None:
        values += tl.load(grad_total + at, inside, 0.0).to(tl.float32)
    tl.store(grad_x + at, values, inside)


@triton.jit(do_not_specialize=["rows"])
def rms_norm_backward(
    x, weight, rstds, grad_out, grad_total, grad_x, partials, rows,
    WIDTH: tl.constexpr, OFFSET: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    first = columns(ROWS, BLOCK)
    gain = scaled(tl.full([ROWS, BLOCK], 1.0, tl.float32), weight, first, WIDTH, OFFSET)
    grad_gain = tl.zeros([ROWS, BLOCK], tl.float32)
    for top in tl.range(program * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        row = top + tl.arange(0, ROWS)[:, None].to(tl.int64)
        at, inside = row * WIDTH + first, (row < rows) & (first < WIDTH)
        rstd = tl.load(rstds + row, row < rows, 0.0)
        normal, grad = load_pair(x, grad_out, rstd, at, inside)
        grad_gain += grad * normal
        products = grad * gain * normal
        for start in range(BLOCK, WIDTH, BLOCK):
            within = (row < rows) & (start + first < WIDTH)
            more, its_grad = load_pair(x, grad_out, rstd, at + start, within)
            products += scaled(its_grad, weight, start + first, WIDTH, OFFSET) * more
        along = tl.sum(products, 1, keep_dims=True) / WIDTH

        store_gradient(grad_x, grad_total, (grad * gain - normal * along) * rstd, at, inside)
        for start in range(BLOCK, WIDTH, BLOCK):
            within = (row < rows) & (start + first < WIDTH)
            more, its_grad = load_pair(x, grad_out, rstd, at + start, within)
            across = scaled(its_grad, weight, start + first, WIDTH, OFFSET) - more * along
            store_gradient(grad_x, grad_total, across * rstd, at + start, within)
            if partials is not None:  # no other program adds to this row, so the order is fixed
                mine = partials + program * WIDTH + start + first
                tl.atomic_add(mine, its_grad * more, within, sem="relaxed")
    if partials is not None:
        column = tl.arange(0, BLOCK)
        tl.store(partials + program * WIDTH + column, tl.sum(grad_gain, 0), column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def sum_partials(partials, out, rows, WIDTH: tl.constexpr):
    column = tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32)
    sums = tl.zeros([512, 32], tl.float32)
    for top in range(0, rows, 512):
        row = top + tl.arange(0, 512)[:, None].to(tl.int64)
        sums += tl.load(partials + row * WIDTH + column, (row < rows) & (column < WIDTH), 0.0)
    tl.store(out + column, tl.sum(sums, 0), column < WIDTH)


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


def run_forward(x, weight, residual, eps, offset, round_first, dtype, for_backward):
    width = x.shape[-1]
    rows = x.numel() // max(width, 1)
    total, normalised = None, x.dtype
    if residual is not None:
        normalised = torch.promote_types(x.dtype, residual.dtype)
        total = torch.empty_like(x, dtype=normalised)
    if dtype is None:
        promotes = round_first and weight is not None
        dtype = torch.promote_types(normalised, weight.dtype) if promotes else normalised
    out = torch.empty_like(x, dtype=dtype)
    rstds = x.new_empty(rows, dtype=torch.float32) if for_backward else None
    tall, block, warps = tiling(width, FORWARD_PER_THREAD)
    with on_device_of(x):
        rms_norm_forward[((rows + tall - 1) // tall,)](
            x, residual, weight, out, total, rstds, rows,
            width, eps, offset, round_first, tall, block, num_warps=warps,
        )  # fmt: skip
    return out, total, rstds


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, residual, eps, offset, round_first, dtype):
        out, total, rstds = run_forward(x, weight, residual, eps, offset, round_first, dtype, True)
        ctx.save_for_backward(x if total is None else total, weight, rstds)
        ctx.offset = offset
        return out if total is None else (out, total)

    @staticmethod
    def backward(ctx, grad_out, grad_total=None):
        if torch.is_grad_enabled():
            raise RuntimeError("rms_norm has no second derivative")
        x, weight, rstds = ctx.saved_tensors
        rows, width = rstds.numel(), x.shape[-1]
        tall, block, warps = tiling(width, BACKWARD_PER_THREAD)
        sms = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
        most = sms * PROGRAMS_PER_SM
        programs = min((rows + tall - 1) // tall, most)
        grad_x, grad_weight, partials = torch.empty_like(x), None, None
        if ctx.needs_input_grad[1]:
            grad_weight = torch.empty_like(weight)
            if width > block:
                partials = rstds.new_zeros((programs, width))
            else:  # a size that followed the rows would make torch.compile compile again
                partials = rstds.new_empty((most, width))
        if grad_total is not None:
            grad_total = grad_total.contiguous()
        # Each further stage keeps a tile of every input in shared memory.
        stages = (
            BACKWARD_STAGES
            if block * max(x.element_size(), grad_out.element_size()) <= 16384
            else 1
        )
        rms_norm_backward[(programs,)](
            x, weight, rstds, grad_out.contiguous(), grad_total, grad_x, partials, rows,
            width, ctx.offset, tall, block, stages, num_warps=warps,
        )  # fmt: skip
        if partials is not None:
            sum_partials[((width + 31) // 32,)](partials, grad_weight, programs, width, num_warps=8)
        return grad_x, grad_weight, None if grad_total is None else grad_x, None, None, None, None


def checked(name, tensor, shape):
    if tensor is None:
        return None
    if tensor.dtype not in FLOATS or tensor.shape != shape:
        raise ValueError(f"{name} must be float32, float16 or bfloat16, of shape {tuple(shape)}")
    return tensor.contiguous()


def rms_norm(x, weight, eps, offset=0.0, round_first=False, residual=None, dtype=None):
    """x / sqrt(mean(x^2) + eps) * (offset + weight) over the last axis. `weight` may be None.

    With a `residual`, it normalises x + residual, and returns that sum as well. `round_first`
    rounds to the input's type before the scale, as Llama does, and the result then has the type of
    that product. Otherwise it has the input's type, unless `dtype` names another.
    """
    shape = x.shape
    x, residual = checked("x", x, shape), checked("residual", residual, shape)
    weight = checked("weight", weight, (shape[-1],))
    arguments = x, weight, residual, eps, offset, round_first, dtype
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in arguments[:3]):
        return RMSNorm.apply(*arguments)
    out, total, _ = run_forward(*arguments, False)
    return out if total is None else (out, total)


class ModelNew(nn.Module):
    def __init__(self, hidden: int):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden))

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None):
        return rms_norm(x, self.weight, 1e-6, residual=residual)
