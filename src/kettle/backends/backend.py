"""What the rest of kettle needs to know about a kernel language."""

import ast
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Literal

DeviceKind = Literal["cpu", "cuda"]


@dataclass(frozen=True)
class Hooks:
    """What a worker gives to a package that compiles kernels."""

    device: str
    compile_started: Callable[..., None]  # the judge stops the clock, and lends out the device
    compile_finished: Callable[..., None]
    # Counts a method's calls as the solution's own work in this language.
    count_launches: Callable[[type, str], None]


@dataclass(frozen=True)
class Jit:
    """A Python package that compiles kernels in the worker. kettle has an extra of its name."""

    package: str
    install_hooks: Callable[[ModuleType, Hooks], None]  # as soon as the package is imported
    cache_variable: str  # names the folder for what it compiles, its .cubin and .ptx files too
    build_errors: tuple[str, ...]  # the names of the exceptions that are compile errors
    error_line: Callable[[BaseException, Path], int | None]  # in the solution's file
    # Given a call's dotted name and its keywords: how it drops to TF32, if it does.
    uses_tf32: Callable[[str, Mapping[str | None, object]], str | None]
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
    jit: Jit | None = None  # None: the judge builds it, through load_inline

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
