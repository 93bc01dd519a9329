"""The code that a module needs: imported where a worker can import it, and otherwise copied.

A library's code may be copied too, which saves workers the time to import it.
"""

import builtins
import contextlib
import inspect
import itertools
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from operator import attrgetter
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from kettle.authoring.capture import library
from kettle.authoring.capture.decorators import decorators_of, without_idle_decorators
from kettle.authoring.capture.definitions import (
    Definition,
    closure_of,
    find_definition,
    literal,
    unwrapped,
)
from kettle.authoring.capture.drift import as_it_is_now, attributes_to_save
from kettle.common.errors import UsageError
from kettle.sandbox.system_paths import system_paths

# The problem file's own names. The user's things of these names get a prefix.
_RESERVED = (
    *("Model", "get_inputs", "get_init_inputs", "least_bytes"),
    *("SIZES", "FILES", "FIXED_INPUTS", "EXAMPLES", "load_saved", "shuffle_mask_rows"),
    "EXAMPLE_CALL",
)
_SHORT_HOMES = ("torch.nn", "torch", "torch.nn.functional")
_NAME_KEYS = ("__name__", "__qualname__")


class Code:
    def __init__(self, readable: Sequence[Path], *, copies_libraries: bool = False) -> None:
        self._installed = [path.resolve() for path in system_paths()]
        self._importable = [*self._installed, *(path.resolve() for path in readable)]
        self._copies_libraries = copies_libraries
        self._left_out: set[str] = set()  # of the copies of layers
        self.imported: list[object] = []  # layers and functions
        self._bound: dict[str, object] = {"torch": torch}
        self._copies: dict[object, str] = {}
        self._makers: dict[CodeType, str] = {}
        self._waiting: list[tuple[Definition, str]] = []
        self.imports = {"import torch"}
        self.statements: list[str] = []  # each after those that it needs
        self.values: dict[str, object] = {}  # globals that are no code, and have to be saved
        self.lazy_annotations = False

    def import_path(self, thing: object) -> tuple[str, str] | None:
        """The module and name under which a worker finds it."""
        if self.is_cut_down(thing):
            return None
        named = unwrapped(thing) if is_plain_function(thing) else thing
        names = [getattr(each, key, None) for each in (thing, named) for key in _NAME_KEYS]
        own = str(getattr(thing if hasattr(thing, "__name__") else named, "__module__", ""))
        homes = (*_SHORT_HOMES, own) if own.partition(".")[0] == "torch" else (own,)
        for home, name in itertools.product(filter(self._can_import, homes), names):
            with contextlib.suppress(AttributeError, KeyError):
                if isinstance(name, str) and attrgetter(name)(sys.modules[home]) is thing:
                    return home, name
        return None

    def is_cut_down(self, thing: object) -> bool:
        """Whether it is a library's, and is to be copied."""
        if not self._copies_libraries or not (isinstance(thing, type) or is_plain_function(thing)):
            return False
        package = library.package_of(thing)
        place = None if package in ("torch", "numpy", "kettle") else _location(package)
        is_installed = place is not None and any(map(place.is_relative_to, self._installed))
        return is_installed and package not in sys.stdlib_module_names

    def mentions(self, attribute: str) -> bool:
        return bool(re.search(rf"""[."']{re.escape(attribute)}\b""", "\n".join(self.statements)))

    def refuse_left_out(self, names: Iterable[str]) -> None:
        if missing := self._left_out.intersection(names):
            raise library.NotCopyable(f"{missing.pop()} is needed after all")

    def check_copies(self) -> None:
        """They must have all that the code uses, and not be mixed with their originals."""
        self.refuse_left_out(filter(self.mentions, self._left_out))
        text, imports = "\n".join(self.statements), " ".join(self.imports)
        for thing, name in self._copies.items():
            if self.is_cut_down(thing):
                is_made = isinstance(thing, type) and re.search(rf"(?<!class )\b{name}\(", text)
                if is_made or re.search(rf"import {library.package_of(thing)}\b", imports):
                    raise library.NotCopyable(f"the code needs all of {name}")

    def name_of(self, thing: type | FunctionType) -> str:
        """Make a class or a plain function a global of the problem file."""
        if thing not in self._copies:
            self._bind(_own_name(thing), thing, "")
            self._finish()
        return self._copies.get(thing) or _renamed(_own_name(thing))

    def maker_of(self, function: FunctionType) -> str:
        """A global function that makes this lambda or inner function from its closure's values."""
        if function.__code__ not in self._makers:
            name = self._makers[function.__code__] = f"make_function_{len(self._makers) + 1}"
            inner = find_definition(function)
            body = (
                f"{inner.source}\nreturn {inner.name}" if inner.name else f"return {inner.source}"
            )
            parameters = ", ".join(closure_of(function))
            source = f"def {name}({parameters}):\n{textwrap.indent(body, '    ')}"
            self.add(Definition(name, source, inner.namespace, inner.lazy_annotations))
        return self._makers[function.__code__]

    def add(self, definition: Definition) -> None:
        """Copy it, with all that it needs."""
        self._copy(definition)
        self._finish()

    def bound(self, name: str) -> object:
        return self._bound.get(name)

    def _finish(self, start: int = 0) -> None:
        while len(self._waiting) > start:
            self._need(*self._waiting.pop(start))

    def _copy(self, definition: Definition) -> None:
        early, late = definition.free_names()
        start = len(self._waiting)
        for name in decorators_of(definition):
            self._need(definition, name)
        self._finish(start)  # a decorator runs at once
        for name in early:
            self._need(definition, name)
        self.statements.append(_renamed(definition.source))
        # Saved values are loaded last, which is too late for an annotation.
        self.lazy_annotations |= definition.lazy_annotations or bool(self.values.keys() & early)
        self._waiting += [(definition, name) for name in late]

    def _need(self, user: Definition, name: str) -> None:
        if name in user.namespace and not name.startswith("__"):
            self._bind(name, user.namespace[name], user.source)

    def _bind(self, name: str, value: Any, used_in: str) -> None:
        name = _renamed(name)
        if isinstance(value, ModuleType):
            self._import_module(name, value, used_in)
        if name in self._bound:
            if self._bound[name] is value or literal(value) == (literal(self._bound[name]) or ""):
                return
            raise UsageError(
                f"The module's code has two different things named {name}, so it cannot be copied "
                "into one file. Name its package as readable. In a notebook, make the module "
                "again after you change its class."
            )
        self._bound[name] = value
        if isinstance(value, ModuleType) or getattr(builtins, name, None) is value is not None:
            return
        if text := literal(value):
            self.statements.append(f"{name} = {text}")
        elif (path := self.import_path(value)) and "." not in path[1]:
            self.imports.add(f"from {path[0]} import {path[1]}" + f" as {name}" * (name != path[1]))
            self.imported.append(value)
        elif isinstance(value, type) or is_plain_function(value):
            self._bind_copy(name, value)
        else:
            self.values[name] = value

    def _bind_copy(self, name: str, value: Any) -> None:
        if value not in self._copies:
            if name != _renamed(_own_name(value)):
                self._bind(_own_name(value), value, "")
            else:
                self._copies[value] = name
                self._copy(self._definition(value))
                if not self.is_cut_down(value):
                    self.values |= {f"{name}.{k}": v for k, v in attributes_to_save(value).items()}
        if name != self._copies[value]:
            self.statements.append(f"{name} = {self._copies[value]}")

    def _definition(self, value: Any) -> Definition:
        if not self.is_cut_down(value):
            written = value if isinstance(value, type) else unwrapped(value)
            found = as_it_is_now(value, find_definition(written))
            return without_idle_decorators(value, found, self._is_imported)
        if not isinstance(value, type):
            return library.copy_of_function(value)
        definition, left_out = library.copy_of_layer(value)
        self._left_out |= left_out
        return definition

    def _is_imported(self, value: object) -> bool:
        if isinstance(value, ModuleType):
            return self._can_import(value.__name__)
        return self.import_path(value) is not None

    def _import_module(self, name: str, module: ModuleType, used_in: str) -> None:
        home = module.__name__
        if not self._can_import(home):
            place = _location(home)
            raise UsageError(
                f"The module's code uses {home}, which kettle's workers cannot import. "
                f"Name {place or 'its folder'} as readable."
            )
        self.imports.add(f"import {home}" + f" as {name}" * (name != home))
        if name == home != "torch":  # `import scipy.special` binds only `scipy`
            for dotted in re.findall(rf"\b{name}(?:\.\w+)+", used_in):
                if (inner := dotted.rpartition(".")[0]) in sys.modules:
                    self.imports.add(f"import {inner}")

    def _can_import(self, home: str) -> bool:
        if home.partition(".")[0] in sys.stdlib_module_names:
            return True
        place = _location(home) if home in sys.modules and home != "__main__" else None
        return place is not None and any(map(place.is_relative_to, self._importable))


def is_plain_function(value: object) -> bool:
    """Written with `def` at the top of its file, whatever its decorators have made of it."""
    function = None if isinstance(value, type) else unwrapped(value)
    return inspect.isfunction(function) and function.__code__.co_qualname.isidentifier()


def _own_name(thing: Any) -> str:
    """A wrapper may have another."""
    return str((thing if isinstance(thing, type) else unwrapped(thing)).__name__)


def _location(home: str) -> Path | None:
    """The folder of its top package, or its one file."""
    top = sys.modules.get(home.partition(".")[0])
    place = next(iter(getattr(top, "__path__", ())), None) or getattr(top, "__file__", None)
    return Path(place).resolve() if place else None


def _renamed(source: str) -> str:
    def rename(found: re.Match[str]) -> str:
        return f"Original{found[0]}" if found[0] == "Model" else f"original_{found[0]}"

    return re.sub(rf"""(?<![\w."'])(?:{"|".join(_RESERVED)})\b""", rename, source)
