"""TileLang, which turns programs over tiles into CUDA, and has nvcc compile that."""

import re
import sys
from collections.abc import Mapping
from types import ModuleType

from kettle.backends.backend import Backend, Hooks, Jit, autograd_module

_EXAMPLE = """\
import tilelang
import tilelang.language as T
import torch

n = T.dynamic("n")


@tilelang.jit
def gap(block=1024):
    @T.prim_func
    def gap_tiles(
        a: T.Tensor((n,), "float32"), b: T.Tensor((n,), "float32"), out: T.Tensor((n,), "float32")
    ):
        with T.Kernel(T.ceildiv(n, block), threads=256) as tile:
            for j in T.Parallel(block):
                i = tile * block + j
                if i < n:
                    out[i] = (a[i] - b[i]) * (a[i] - b[i])

    return gap_tiles


class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        a, b = a.contiguous(), b.contiguous()
        out = torch.empty_like(a)
        gap()(a.view(-1), b.view(-1), out.view(-1))
        return out
"""
_WITH_BACKWARD = """\
import tilelang
import tilelang.language as T
import torch

n = T.dynamic("n")


@tilelang.jit
def gap(block=1024):
    @T.prim_func
    def gap_tiles(
        a: T.Tensor((n,), "float32"), b: T.Tensor((n,), "float32"), out: T.Tensor((n,), "float32")
    ):
        with T.Kernel(T.ceildiv(n, block), threads=256) as tile:
            for j in T.Parallel(block):
                i = tile * block + j
                if i < n:
                    out[i] = (a[i] - b[i]) * (a[i] - b[i])

    return gap_tiles


@tilelang.jit
def gap_backward(block=1024):
    @T.prim_func
    def gap_backward_tiles(
        a: T.Tensor((n,), "float32"),
        b: T.Tensor((n,), "float32"),
        dy: T.Tensor((n,), "float32"),
        da: T.Tensor((n,), "float32"),
        db: T.Tensor((n,), "float32"),
    ):
        with T.Kernel(T.ceildiv(n, block), threads=256) as tile:
            for j in T.Parallel(block):
                i = tile * block + j
                if i < n:
                    gradient = 2 * (a[i] - b[i]) * dy[i]
                    da[i] = gradient
                    db[i] = -gradient

    return gap_backward_tiles


def launch(kernel, *tensors):
    kernel(*(each.detach().view(-1) for each in tensors))
"""
_NVCC_SAID = "\nCompilation error:\n"


def _install_hooks(tilelang: ModuleType, hooks: Hooks) -> None:
    jitted = sys.modules["tilelang.jit"].JITImpl
    hooks.traces(jitted, "_infer_jit_mode")
    hooks.compiles(jitted, "compile")
    # `tilelang.compile` reaches only these two. Saving compiles and links the host's code.
    hooks.compiles(tilelang.JITKernel, "_compile_and_create_adapter")
    hooks.compiles(sys.modules["tilelang.cache.kernel_cache"].KernelCache, "_save_kernel_to_disk")
    hooks.count_launches(tilelang.JITKernel, "__call__")


def _tidy(message: str) -> str:
    """nvcc's errors come after all of the generated code, among the warnings of headers."""
    errors = re.findall(r"^.*\b(?:error|fatal) *:.*", message.partition(_NVCC_SAID)[2], re.M)
    return "\n".join(errors) or message


def _uses_tf32(function: str, keywords: Mapping[str | None, object]) -> str | None:
    if function.startswith("tilelang.") and function.endswith(".gemm"):
        return "T.gemm multiplies float32 in TF32"
    return None


TILELANG = Backend(
    name="tilelang",
    language="TileLang",
    device="cuda",
    is_used=lambda names, _: "tilelang" in names,
    instruction="Write the kernels with `tilelang.jit`, which compiles once for each set of "
    "arguments. That takes seconds, so make sizes that vary `T.dynamic`. Write each argument's "
    "`T.Tensor` anew: arguments that share one become one buffer. "
    "Stage tiles with `T.alloc_shared`, `T.alloc_fragment` and `T.copy`. `T.gemm` uses tensor "
    "cores, so it multiplies float32 in TF32.",
    example=_EXAMPLE,
    backward_example=_WITH_BACKWARD + autograd_module("launch(gap(), ", "launch(gap_backward(), "),
    jit=Jit(
        package="tilelang",
        distribution="tilelang",
        cache_variable="TILELANG_CACHE_DIR",
        environment={"TILELANG_EMIT_LINE_DIRECTIVES": "2"},
        tidy=_tidy,
        uses_tf32=_uses_tf32,
    ),
    hooks={"tilelang": _install_hooks},
)
