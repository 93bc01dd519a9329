"""What the rest of kettle needs to know about a kernel language."""

import ast
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Literal, Protocol

DeviceKind = Literal["cpu", "cuda"]


class Hooks(Protocol):
    """What a worker gives to one language's packages."""

    device: str
    compile_started: Callable[..., None]  # the judge stops the clock, and lends out the device
    compile_finished: Callable[..., None]

    def compiles(self, owner: object, function: str) -> None:
        """Its calls lie between those two, and what they raise is a compile error."""

    def traces(self, owner: object, function: str) -> None:
        """What it raises is a compile error. For a function that may run at every call."""

    def count_launches(self, owner: type, method: str) -> None:
        """Its calls are the solution's own work in this language."""


def _first_line_named(error: BaseException, path: Path) -> int | None:
    found = re.findall(rf"{re.escape(path.name)}(?:[:(]|\", line )(\d{{1,9}})", str(error))
    return int(found[0]) if found else None


@dataclass(frozen=True)
class Jit:
    """A Python package that compiles kernels in the worker."""

    package: str  # as it is imported
    distribution: str  # as it is installed, by kettle's extra of the backend's name
    cache_variable: str  # names the folder for what it compiles, its .cubin and .ptx files too
    environment: Mapping[str, str] = field(default_factory=dict)  # so that code keeps its lines
    build_errors: tuple[str, ...] = ()  # the names of further exceptions that are compile errors
    error_line: Callable[[BaseException, Path], int | None] = _first_line_named  # the solution's
    tidy: Callable[[str], str] = str  # cuts a compile error's message down to what helps
    # Given a call's dotted name and its keywords: how it drops to TF32, if it does.
    uses_tf32: Callable[[str, Mapping[str | None, object]], str | None] = lambda *_: None
    interpreter: Mapping[str, str] | None = None  # variables that run it on the CPU, untimed


@dataclass(frozen=True)
class Backend:
    name: str
    language: str
    device: DeviceKind
    # Given the names that a solution imports or takes as attributes, and all of its nodes.
    is_used: Callable[[set[str], Sequence[ast.AST]], bool]
    instruction: str  # for the prompt, as is the example
    example: str  # a solution for `(a - b) ** 2`, with `gap` in its kernel's name
    backward_example: str  # the same, with a kernel for its backward pass
    jit: Jit | None = None  # None: the judge builds it, through load_inline
    # By module, each run as soon as that is imported.
    hooks: Mapping[str, Callable[[ModuleType, Hooks], None]] = field(default_factory=dict)

    @property
    def with_backward(self) -> "Backend":
        return replace(self, example=self.backward_example)

    @property
    def function_example(self) -> str:
        """The example, for a problem that is a function."""
        kernel, _, method = self.example.partition("class ModelNew(torch.nn.Module):\n")
        return kernel + textwrap.dedent(method).replace("forward(self, ", "run(")

    @property
    def native_example(self) -> str | None:
        """The C++ inside the example, where that is all of its kernel."""
        return None if self.jit else self.example.partition('r"""\n')[2].partition('"""')[0]

    def is_interpreted(self, device: str) -> bool:
        return device != self.device and bool(self.jit and self.jit.interpreter)

    def runs_on(self, device: str) -> bool:
        return device == self.device or self.is_interpreted(device)

    @property
    def missing_reason(self) -> str:
        """The judge's reason where the machine lacks what this backend needs."""
        return f"no_{self.jit.package}" if self.jit else "no_gpu"


def autograd_module(forward: str, backward: str) -> str:
    """The end of a backward example, given how each of its two launches begins."""
    return f"""

class Gap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        a, b = a.contiguous(), b.contiguous()
        ctx.save_for_backward(a, b)
        out = torch.empty_like(a)
        {forward}a, b, out)
        return out

    @staticmethod
    def backward(ctx, dy):
        a, b = ctx.saved_tensors
        da, db = torch.empty_like(a), torch.empty_like(b)
        {backward}a, b, dy.contiguous(), da, db)
        return da, db


class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        return Gap.apply(a, b)
"""
