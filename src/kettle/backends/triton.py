"""Triton, compiled on a GPU and interpreted on the CPU."""

import ast
import importlib
import linecache
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from kettle.backends.backend import Backend, Hooks, Jit, autograd_module
from kettle.backends.cpp import CPP

_EXAMPLE = """\
import torch
import triton
import triton.language as tl


@triton.jit
def gap_kernel(a, b, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    difference = tl.load(a + i, mask=i < n) - tl.load(b + i, mask=i < n)
    tl.store(out + i, difference * difference, mask=i < n)


class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        a, b = a.contiguous(), b.contiguous()
        out = torch.empty_like(a)
        gap_kernel[(triton.cdiv(a.numel(), 1024),)](a, b, out, a.numel(), BLOCK=1024)
        return out
"""
_WITH_BACKWARD = """\
import torch
import triton
import triton.language as tl


@triton.jit
def gap_kernel(a, b, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    difference = tl.load(a + i, mask=i < n) - tl.load(b + i, mask=i < n)
    tl.store(out + i, difference * difference, mask=i < n)


@triton.jit
def gap_backward_kernel(a, b, dy, da, db, n, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    difference = tl.load(a + i, mask=i < n) - tl.load(b + i, mask=i < n)
    gradient = 2 * difference * tl.load(dy + i, mask=i < n)
    tl.store(da + i, gradient, mask=i < n)
    tl.store(db + i, -gradient, mask=i < n)


def launch(kernel, a, *others):
    kernel[(triton.cdiv(a.numel(), 1024),)](a, *others, a.numel(), BLOCK=1024)
"""


def _install_hooks(triton: ModuleType, hooks: Hooks) -> None:
    triton.knobs.runtime.jit_cache_hook = hooks.compile_started
    triton.knobs.runtime.jit_post_compile_hook = hooks.compile_finished
    hooks.count_launches(triton.JITFunction, "run")
    if hooks.device == "cuda":
        # Its driver builds a helper on first use: better now, while no device is held.
        triton.runtime.driver.active.get_current_device()
    else:
        interpreter = importlib.import_module("triton.runtime.interpreter")
        hooks.count_launches(interpreter.InterpretedFunction, "run")
        if triton.__version__.startswith(("3.6.", "3.7.", "3.8.")):
            _mend_loop_bounds(interpreter)


def _mend_loop_bounds(interpreter: Any) -> None:
    """It takes `int` of an array of one element for a loop's bound, which NumPy 2.4 refuses."""
    patch = interpreter._patch_lang_tensor

    def mended(tensor: type, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = mended


def _error_line(error: BaseException, path: Path) -> int | None:
    """Triton counts lines from the kernel's start, or hides them in a cause."""
    lines, number = linecache.getlines(str(path)), None
    cause: BaseException | None = error
    while cause is not None:
        for frame in traceback.extract_tb(cause.__traceback__) if cause is not error else ():
            number = frame.lineno if frame.filename == str(path) else number
        header = (getattr(cause, "src", None) or "").partition("\n")[0].strip()
        offset = getattr(getattr(cause, "node", None), "lineno", None)
        starts = [index for index, line in enumerate(lines) if line.strip() == header]
        if header and offset and starts:
            number = starts[0] + offset
        cause = cause.__cause__
    return number


def _uses_tf32(function: str, keywords: Mapping[str | None, object]) -> str | None:
    asked = keywords.get("input_precision") == "tf32" or keywords.get("allow_tf32") is True
    chosen = keywords.keys() & {"input_precision", "allow_tf32"}
    if function.startswith("triton.") and function.endswith(".dot") and (asked or not chosen):
        return 'tl.dot uses TF32 unless given input_precision="ieee"'
    return None


def _is_used(names: set[str], nodes: Sequence[ast.AST]) -> bool:
    """Beside an extension, an import alone says nothing."""
    return "triton" in names and ("jit" in names or not CPP.is_used(names, nodes))


TRITON_JIT = Jit(
    package="triton",
    distribution="triton",
    cache_variable="TRITON_CACHE_DIR",
    build_errors=("CompilationError", "OutOfResources", "PTXASError", "InterpreterError"),
    error_line=_error_line,
    uses_tf32=_uses_tf32,
    interpreter={"TRITON_INTERPRET": "1"},
)
TRITON = Backend(
    name="triton",
    language="Triton",
    device="cuda",
    is_used=_is_used,
    instruction="Write the kernels with `triton.jit`.",
    example=_EXAMPLE,
    backward_example=_WITH_BACKWARD
    + autograd_module("launch(gap_kernel, ", "launch(gap_backward_kernel, "),
    jit=TRITON_JIT,
    hooks={"triton": _install_hooks},
)
