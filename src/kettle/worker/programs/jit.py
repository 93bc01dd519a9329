"""The packages that compile kernels in the worker: their hooks, and their caches as one archive."""

import contextlib
import os
import re
import sys
import tarfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from kettle.backends.backend import Backend, Hooks
from kettle.backends.table import BACKENDS, JITS
from kettle.wire import replies
from kettle.wire.protocol import ARCHIVE
from kettle.worker.link import Link
from kettle.worker.tracing.own_calls import OwnCalls

_FOLDER = "jit"
_RAISED_BY = "kettle_backend"
_COLOURS = re.compile(r"\x1b\[[\d;]*m")


def install_hooks(link: Link, own_calls: OwnCalls, device: str) -> None:
    """Now, or whenever their module is imported."""
    compiling = _Compiling(link)
    for backend in BACKENDS.values():
        hooks = _Hooks(backend, device, compiling, own_calls)
        for name, install in backend.hooks.items():
            if module := sys.modules.get(name):
                install(module, hooks)
            else:
                sys.meta_path.insert(0, _AfterImport(name, partial(_install, install, hooks)))


def explain_compile_error(error: BaseException, path: Path) -> tuple[str, int | None] | None:
    """What to say of it, and its line in the file at `path`. None for any other error."""
    names = {kind.__name__ for kind in type(error).__mro__}
    jit = next((jit for jit in JITS if names.intersection(jit.build_errors)), None)
    backend = BACKENDS.get(getattr(error, _RAISED_BY, ""))
    if not (jit or backend):
        return None
    summary = "".join(traceback.format_exception_only(error)).strip()
    if error.__cause__ is not None and str(error.__cause__) not in summary:
        summary += "\n" + "".join(traceback.format_exception_only(error.__cause__)).strip()
    jit, summary = jit or (backend.jit if backend else None), _COLOURS.sub("", summary)
    return (jit.tidy(summary), jit.error_line(error, path)) if jit else (summary, None)


class _Compiling:
    """Tells the judge of the first compilation's start and the last one's end, in any thread."""

    def __init__(self, link: Link) -> None:
        self.started = link.announcer(replies.JitStarted())
        self.finished = link.announcer(replies.JitFinished())
        self._lock = threading.Lock()
        self._count = 0

    @contextlib.contextmanager
    def one(self) -> Iterator[bool]:
        """Yields whether it is the first, and so no part of another."""
        with self._lock:
            self._count += 1
            if is_first := self._count == 1:
                self.started()
        try:
            yield is_first
        finally:
            with self._lock:
                self._count -= 1
                if self._count == 0:
                    self.finished()


class _Hooks:
    def __init__(
        self, backend: Backend, device: str, compiling: _Compiling, own_calls: OwnCalls
    ) -> None:
        self.device = device
        self.compile_started, self.compile_finished = compiling.started, compiling.finished
        self._backend, self._compiling, self._own_calls = backend, compiling, own_calls

    def compiles(self, owner: object, function: str) -> None:
        self.traces(owner, function)
        stock = getattr(owner, function)

        @wraps(stock)
        def announced(*args: Any, **kwargs: Any) -> Any:
            with self._compiling.one() as is_first:
                if is_first:  # its launches may be out of sight, as the driver's own are
                    self._own_calls.backends.add(self._backend.name)
                return stock(*args, **kwargs)

        setattr(owner, function, announced)

    def traces(self, owner: object, function: str) -> None:
        stock = getattr(owner, function)

        @wraps(stock)
        def marking(*args: Any, **kwargs: Any) -> Any:
            try:
                return stock(*args, **kwargs)
            except MemoryError:
                raise
            except Exception as error:
                vars(error)[_RAISED_BY] = self._backend.name
                raise

        setattr(owner, function, marking)

    def count_launches(self, owner: type, method: str) -> None:
        self._own_calls.follow_launches(owner, method, self._backend)


def _install(
    install: Callable[[ModuleType, Hooks], None], hooks: Hooks, module: ModuleType
) -> None:
    """A release that lacks a hooked name still works, though it compiles on the device's time."""
    with contextlib.suppress(AttributeError, KeyError):
        install(module, hooks)


@dataclass(frozen=True)
class _AfterImport:
    name: str
    then: Callable[[ModuleType], None]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        finders = sys.meta_path if name == self.name else []
        specs = (each.find_spec(name, path, target) for each in finders if each is not self)
        if (spec := next(filter(None, specs), None)) and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_hook(module: ModuleType) -> None:
                execute(module)
                self.then(module)

            vars(spec.loader)["exec_module"] = execute_and_hook
        return spec


def unpack() -> None:
    """Start from what an earlier evaluation of the same code compiled, if the judge has that."""
    # Triton stores absolute paths, and this one is the same in every scratch folder.
    for jit in JITS:
        os.environ[jit.cache_variable] = f"/proc/self/cwd/{_FOLDER}/{jit.package}"
        os.environ.update(jit.environment)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path.home() / _FOLDER / "inductor")
    # Its bundles hold the paths of the scratch folder that made them, and would be tuned there.
    os.environ["TORCHINDUCTOR_BUNDLE_TRITON_INTO_FX_GRAPH_CACHE"] = "0"
    if (archive := Path.home() / ARCHIVE).exists():
        with tarfile.open(archive) as files:
            files.extraction_filter = lambda member, _: member  # we are confined already
            files.extractall(Path.home())
        archive.unlink()


def pack() -> None:
    if (folder := Path.home() / _FOLDER).exists():
        with tarfile.open(Path.home() / ARCHIVE, "w") as files:
            # Inductor's precompiled C++ headers are far larger than what they save.
            files.add(folder, _FOLDER, filter=lambda m: None if "precompiled" in m.name else m)
