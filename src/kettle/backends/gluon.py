"""Gluon, Triton's lower-level language, in which the author chooses each tensor's layout."""

from dataclasses import replace

from kettle.backends.backend import Backend, autograd_module
from kettle.backends.triton import TRITON_JIT

_EXAMPLE = """\
import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def gap_kernel(a, b, out, n, BLOCK: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout(
        size_per_thread=[4], threads_per_warp=[32], warps_per_cta=[4], order=[0]
    )
    i = gl.program_id(0).to(gl.int64) * BLOCK + gl.arange(0, BLOCK, layout=layout)
    difference = gl.load(a + i, mask=i < n) - gl.load(b + i, mask=i < n)
    gl.store(out + i, difference * difference, mask=i < n)


class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        a, b = a.contiguous(), b.contiguous()
        out = torch.empty_like(a)
        grid = (triton.cdiv(a.numel(), 1024),)
        gap_kernel[grid](a, b, out, a.numel(), BLOCK=1024, num_warps=4)
        return out
"""
_WITH_BACKWARD = """\
import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def indices(BLOCK: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout(
        size_per_thread=[4], threads_per_warp=[32], warps_per_cta=[4], order=[0]
    )
    return gl.program_id(0).to(gl.int64) * BLOCK + gl.arange(0, BLOCK, layout=layout)


@gluon.jit
def gap_kernel(a, b, out, n, BLOCK: gl.constexpr):
    i = indices(BLOCK)
    difference = gl.load(a + i, mask=i < n) - gl.load(b + i, mask=i < n)
    gl.store(out + i, difference * difference, mask=i < n)


@gluon.jit
def gap_backward_kernel(a, b, dy, da, db, n, BLOCK: gl.constexpr):
    i = indices(BLOCK)
    difference = gl.load(a + i, mask=i < n) - gl.load(b + i, mask=i < n)
    gradient = 2 * difference * gl.load(dy + i, mask=i < n)
    gl.store(da + i, gradient, mask=i < n)
    gl.store(db + i, -gradient, mask=i < n)


def launch(kernel, a, *others):
    kernel[(triton.cdiv(a.numel(), 1024),)](a, *others, a.numel(), BLOCK=1024, num_warps=4)
"""

GLUON = Backend(
    name="gluon",
    language="Gluon",
    device="cuda",
    is_used=lambda names, _: {"triton", "gluon", "jit"} <= names,
    instruction="Write the kernels with `gluon.jit`, from `triton.experimental`. Each tensor needs "
    "a layout, whose `warps_per_cta` multiply to the launch's `num_warps`. Tensor cores and TMA "
    "are in `gluon.language.nvidia`.",
    example=_EXAMPLE,
    backward_example=_WITH_BACKWARD
    + autograd_module("launch(gap_kernel, ", "launch(gap_backward_kernel, "),
    jit=replace(TRITON_JIT, interpreter=None),
    hooks={
        "triton.experimental.gluon._runtime": lambda runtime, hooks: hooks.count_launches(
            runtime.GluonJITFunction, "run"
        )
    },
)
