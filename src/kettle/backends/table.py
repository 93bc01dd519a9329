"""The table of backends, and choosing among them. A new backend is one file and one row."""

import ast
from collections.abc import Collection
from typing import TYPE_CHECKING, Literal

from kettle.backends.backend import Backend
from kettle.backends.cpp import CPP
from kettle.backends.cuda import CUDA
from kettle.backends.triton import TRITON
from kettle.common.errors import UsageError, spell
from kettle.common.syntax import try_parse

# A solution's backend is the first that it uses, and a device's default the first for it.
BACKENDS = {backend.name: backend for backend in (CUDA, TRITON, CPP)}
JITS = [backend.jit for backend in BACKENDS.values() if backend.jit]

if TYPE_CHECKING:
    BackendName = str
else:
    BackendName = Literal[tuple(BACKENDS)]


def detect_backend(source: str) -> Backend | None:
    """The backend that a solution's text points to."""
    tree = try_parse(source)
    nodes = list(ast.walk(tree)) if tree else []
    names: set[str] = set()
    for node in nodes:
        match node:
            case ast.Attribute(attr=name) | ast.alias(name) | ast.ImportFrom(str(name)):
                names.update(name.split("."))
    return next((each for each in BACKENDS.values() if each.is_used(names, nodes)), None)


def default_backend(device: str) -> Backend:
    return next(backend for backend in BACKENDS.values() if backend.device == device)


def choose_backend(name: str | None, device: str, packages: Collection[str]) -> Backend:
    """Raises `UsageError` unless it can run on that kind of device, with those packages."""
    backend = default_backend(device) if name is None else BACKENDS.get(name)
    if backend is None:
        raise UsageError(f"There is no backend {name!r}. Choose from {', '.join(BACKENDS)}.")
    if not backend.runs_on(device):
        if device == "cuda":
            advice = f"Add {spell('device', 'cpu')}."
            raise UsageError(f"The {name} backend writes CPU code, but a GPU is in use. {advice}")
        others = ", or ".join(
            spell("backend", each.name) + f" for {each.language}'s interpreter" * bool(each.jit)
            for each in reversed(BACKENDS.values())
            if each.runs_on(device)
        )
        raise UsageError(
            f"The {name} backend needs an NVIDIA GPU, and this run is on the CPU. Use {others}."
        )
    if backend.jit and backend.jit.package not in packages:
        from kettle.common.extras import install_command  # too slow for `kettle --help`

        command = install_command(backend.jit.package)
        raise UsageError(f"The {name} backend needs {backend.language}: {command}")
    return backend
