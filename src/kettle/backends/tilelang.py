"""TileLang, which turns programs over tiles into CUDA, and has nvcc compile that."""

import re
import sys
from collections.abc import Mapping
from types import ModuleType

from kettle.backends.backend import Backend, Hooks, Jit

_EXAMPLE = """\
import tilelang
import tilelang.language as T
import torch


@tilelang.jit
def gap(n, block=1024):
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
        gap(a.numel())(a.view(-1), b.view(-1), out.view(-1))
        return out
"""
_NVCC_SAID = "\nCompilation error:\n"


def _install_hooks(tilelang: ModuleType, hooks: Hooks) -> None:
    hooks.compiles(tilelang.JITKernel, "_compile_and_create_adapter")
    # Saving compiles and links the host's code.
    hooks.compiles(sys.modules["tilelang.cache.kernel_cache"].KernelCache, "_save_kernel_to_disk")
    jitted = sys.modules["tilelang.jit"].JITImpl
    hooks.traces(jitted, "_infer_jit_mode")
    hooks.traces(jitted, "compile")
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
    "arguments. Write each argument's `T.Tensor` anew: arguments that share one become one buffer. "
    "Stage tiles with `T.alloc_shared`, `T.alloc_fragment` and `T.copy`. `T.gemm` uses tensor "
    "cores, so it multiplies float32 in TF32.",
    example=_EXAMPLE,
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
