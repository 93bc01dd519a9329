"""The packages that compile kernels in the worker: their hooks, and their caches as one archive."""

import os
import sys
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from kettle.backends.backend import Hooks, Jit
from kettle.backends.table import JITS
from kettle.wire.protocol import ARCHIVE

_FOLDER = "jit"


def install_hooks(hooks: Hooks) -> None:
    """Now, or whenever the package is imported."""
    for jit in JITS:
        if package := sys.modules.get(jit.package):
            jit.install_hooks(package, hooks)
        else:
            sys.meta_path.insert(0, _AfterImport(jit, hooks))


@dataclass(frozen=True)
class _AfterImport:
    jit: Jit
    hooks: Hooks

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        finders = sys.meta_path if name == self.jit.package else []
        specs = (each.find_spec(name, path, target) for each in finders if each is not self)
        if (spec := next(filter(None, specs), None)) and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_hook(package: ModuleType) -> None:
                execute(package)
                self.jit.install_hooks(package, self.hooks)

            vars(spec.loader)["exec_module"] = execute_and_hook
        return spec


def unpack() -> None:
    """Start from what an earlier evaluation of the same code compiled, if the judge has that."""
    # Triton stores absolute paths, and this one is the same in every scratch folder.
    for jit in JITS:
        os.environ[jit.cache_variable] = f"/proc/self/cwd/{_FOLDER}/{jit.package}"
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
