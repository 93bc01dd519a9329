"""Following the packages that compile kernels in the worker, whenever they are imported."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType

from kettle.backends.backend import Hooks, Jit
from kettle.backends.table import JITS


def install_hooks(hooks: Hooks) -> None:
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
