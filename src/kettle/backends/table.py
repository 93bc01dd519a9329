"""The table of backends, and choosing among them. A new backend is one file and one row."""

import ast
from collections.abc import Collection
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal

from kettle.backends.backend import Backend
from kettle.backends.cpp import CPP
from kettle.backends.cuda import CUDA
from kettle.backends.cute import CUTE
from kettle.backends.gluon import GLUON
from kettle.backends.tilelang import TILELANG
from kettle.backends.triton import TRITON
from kettle.common.errors import UsageError, spell
from kettle.common.syntax import try_parse

# A solution's backend is the first that it uses, and a device's default the first for it.
BACKENDS = {backend.name: backend for backend in (CUDA, CUTE, TILELANG, GLUON, TRITON, CPP)}
JITS = list({each.jit.package: each.jit for each in BACKENDS.values() if each.jit}.values())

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


def lacking(source: str, error: str, device: str) -> tuple[str, str] | None:
    """A reason and a message, if a solution raised `error` for want of a package or a GPU.

    Asked only then, since a solution may be ready to do without them.
    """
    from kettle.common.extras import install_command  # too slow for `kettle --help`

    used = detect_backend(source)
    if used and used.jit and not used.runs_on(device):
        message = f"This solution is {used.language}, which needs an NVIDIA GPU."
        return "no_gpu", f"{message} It is being graded on the CPU."
    for backend in filter(None, (used, *reversed(BACKENDS.values()))):
        package = backend.jit.package if backend.jit else None
        if package and f"No module named '{package}'" in error and not find_spec(package):
            message = f"This solution needs {backend.language}, which is not installed"
            return backend.missing_reason, f"{message}: {install_command(backend.name)}"
    return None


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

        command = install_command(backend.name)
        raise UsageError(f"The {name} backend needs {backend.language}: {command}")
    return backend
