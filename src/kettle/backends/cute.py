"""CuTe DSL, CUTLASS's kernels in Python."""

import functools
import hashlib
import io
import os
import re
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from kettle.backends.backend import Backend, Hooks, Jit, autograd_module

_EXAMPLE = """\
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass.cute.runtime import from_dlpack

compiled = []  # a call of `gap` itself would trace it again each time


@cute.kernel
def gap_kernel(a: cute.Tensor, b: cute.Tensor, out: cute.Tensor):
    i = cute.arch.block_idx()[0] * 256 + cute.arch.thread_idx()[0]
    if i < cute.size(out):
        out[i] = (a[i] - b[i]) * (a[i] - b[i])


@cute.jit
def gap(a: cute.Tensor, b: cute.Tensor, out: cute.Tensor, stream: CUstream):
    blocks = cute.ceil_div(cute.size(out), 256)
    gap_kernel(a, b, out).launch(grid=(blocks, 1, 1), block=(256, 1, 1), stream=stream)


class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        a, b = a.contiguous(), b.contiguous()
        out = torch.empty_like(a)
        flat = [from_dlpack(t.detach().view(-1)).mark_layout_dynamic() for t in (a, b, out)]
        stream = CUstream(torch.cuda.current_stream().cuda_stream)
        if not compiled:
            compiled.append(cute.compile(gap, *flat, stream))
        compiled[0](*flat, stream)
        return out
"""
_WITH_BACKWARD = """\
import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass.cute.runtime import from_dlpack

compiled = {}  # a call of `gap` itself would trace it again each time


@cute.kernel
def gap_kernel(a, b, out):
    i = cute.arch.block_idx()[0] * 256 + cute.arch.thread_idx()[0]
    if i < cute.size(a):
        out[i] = (a[i] - b[i]) * (a[i] - b[i])


@cute.kernel
def gap_backward_kernel(a, b, dy, da, db):
    i = cute.arch.block_idx()[0] * 256 + cute.arch.thread_idx()[0]
    if i < cute.size(a):
        gradient = 2 * (a[i] - b[i]) * dy[i]
        da[i] = gradient
        db[i] = -gradient


@cute.jit
def gap(a, b, out, stream: CUstream):
    grid = (cute.ceil_div(cute.size(a), 256), 1, 1)
    gap_kernel(a, b, out).launch(grid=grid, block=(256, 1, 1), stream=stream)


@cute.jit
def gap_backward(a, b, dy, da, db, stream: CUstream):
    grid = (cute.ceil_div(cute.size(a), 256), 1, 1)
    gap_backward_kernel(a, b, dy, da, db).launch(grid=grid, block=(256, 1, 1), stream=stream)


def launch(function, *tensors):
    flat = [from_dlpack(each.detach().view(-1)).mark_layout_dynamic() for each in tensors]
    stream = CUstream(torch.cuda.current_stream().cuda_stream)
    if function not in compiled:
        compiled[function] = cute.compile(function, *flat, stream)
    compiled[function](*flat, stream)
"""
_CACHE_VARIABLE = "CUTE_DSL_CACHE_DIR"
_ELF = b"\x7fELF"
# Advice to set one of its variables, and the cause that it has just put into words.
_NOISE = re.compile(
    r"\n +suggestion: .*\b(?:CUTE_DSL|CUDA_TOOLKIT)_.*(?:\n {8,}.*)*|\n\S*\.MLIRError: (?s:.*)"
)


def _hook_the_language(cutlass: ModuleType, hooks: Hooks) -> None:
    base = cutlass.base_dsl
    hooks.compiles(base.compiler.CompileCallable, "_compile")
    hooks.compiles(base.dsl.BaseDSL, "compile_and_cache")
    # A function that is called without `cute.compile` is traced at every call.
    hooks.traces(base.dsl.BaseDSL, "run_preprocessor")
    hooks.traces(base.dsl.BaseDSL, "generate_original_ir")
    hooks.count_launches(base.jit_executor.JitExecutor, "run_compiled_program")
    if cutlass.__version__.startswith("4.9."):  # it leans on how that release's compiler is made
        base.compiler.Compiler.compile = _cached(base.compiler.Compiler.compile)


def _hook_tvm_ffi(provider: ModuleType, hooks: Hooks) -> None:
    hooks.count_launches(provider.TVMFFIJitCompiledFunction, "__call__")
    hooks.count_launches(provider.TVMFFIJitCompiledFunctionWithKwargs, "__call__")


def _cached(lower: Callable[..., Any]) -> Callable[..., Any]:
    """`cute.compile` passes the language's own cache by, and that one keeps no .cubin."""

    @functools.wraps(lower)
    def cached(compiler: Any, module: Any, pipeline: str, *args: Any, **kwargs: Any) -> Any:
        text = module.operation.get_asm(enable_debug_info=True) + repr((pipeline, args, kwargs))
        key = hashlib.sha256(text.replace(str(Path.home()), "").encode()).hexdigest()
        file = Path(os.environ[_CACHE_VARIABLE], f"{key}.mlirbc")
        # It adds an interface that depends on more than the module.
        finish, compiler._post_compile_hook = compiler._post_compile_hook, None
        try:
            if file.exists():
                module = sys.modules["cutlass._mlir.ir"].Module.parse(file.read_bytes())
            else:
                module = lower(compiler, module, pipeline, *args, **kwargs)
                _save(module, file)
        finally:
            compiler._post_compile_hook = finish
        if finish:
            finish(module)
        return module

    return cached


def _save(module: Any, file: Path) -> None:
    module.operation.write_bytecode(data := io.BytesIO())
    file.parent.mkdir(parents=True, exist_ok=True)
    for index, cubin in enumerate(_cubins(data.getvalue())):
        file.with_suffix(f".{index}.cubin").write_bytes(cubin)
    draft = file.with_suffix(f".{os.getpid()}")  # ranks share the folder
    draft.write_bytes(data.getvalue())
    draft.rename(file)


def _cubins(bytecode: bytes) -> Iterator[bytes]:
    """Each ends with the later of its two tables of headers."""
    start = bytecode.find(_ELF)
    while 0 <= start < len(bytecode) - 64:
        programs, sections, *sizes = struct.unpack_from("<QQ6x4H", bytecode, start + 32)
        end = start + max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3], 64)
        yield bytecode[start:end]
        start = bytecode.find(_ELF, min(end, len(bytecode)))


CUTE = Backend(
    name="cute",
    language="CuTe DSL",
    device="cuda",
    is_used=lambda names, _: {"cutlass", "cute"} <= names and bool(names & {"kernel", "jit"}),
    instruction="Write the kernels with `cutlass.cute`. Compile each once with `cute.compile`, and "
    "launch it on PyTorch's current stream. What is compiled holds only for the dtypes that it was "
    "given, and for their shapes and strides too unless those are marked as dynamic.",
    example=_EXAMPLE,
    backward_example=_WITH_BACKWARD + autograd_module("launch(gap, ", "launch(gap_backward, "),
    jit=Jit(
        package="cutlass",
        distribution="nvidia-cutlass-dsl",
        cache_variable=_CACHE_VARIABLE,
        environment={"CUTE_DSL_LINEINFO": "1"},
        tidy=lambda message: _NOISE.sub("", message),
    ),
    hooks={"cutlass": _hook_the_language, "cutlass.cutlass_dsl.tvm_ffi_provider": _hook_tvm_ffi},
)
