"""A fingerprint of all the code and settings that a call can reach."""

import dis
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from .sources import closure_of, digest, is_pytorchs, nested, text_of

Readers = dict[tuple[int, str], Callable[[], object]]  # by their holder's id and their name

_MOST_DEPTH = 3
_CALLED = {"forward", "backward", "setup_context", "__call__"}  # where no code names them
_NO_SETTINGS = ("torch", "numpy", "triton", "logging", "typing", "builtins")


class Reach:
    """What a function, or a module class's `forward`, can get to by name.

    PyTorch's own code counts by its name alone, so that a folder outlasts an upgrade of PyTorch.
    """

    def __init__(self, root: Any) -> None:
        self.names: set[str] = set()  # of all attributes that it may read
        self.numbers: set[float] = set()  # written in it
        self.readers: Readers = {}  # of the globals and their fields that count
        self._texts: set[str] = set()
        self._seen: set[object] = set()
        self._holders: dict[int, tuple[Any, str]] = {}  # such as a config, with its path
        self._classes = [c for c in getattr(root, "__mro__", ()) if c not in nn.Module.__mro__]
        if isinstance(root, type):
            self._methods(("forward", "__call__"))
        else:
            self._add(root)
        known = None
        while known != (known := (len(self.names), len(self._holders))):  # methods name more fields
            for holder, path in list(self._holders.values()):
                self._fields(holder, path)
        self.fingerprint = digest(*sorted(self._texts))

    def _methods(self, names: Iterable[str]) -> None:
        for name in names:
            for member in (vars(each).get(name) for each in self._classes):
                self._add(getattr(member, "fget", None) or getattr(member, "__func__", member))

    def _add(self, function: Any) -> None:
        while not isinstance(function, FunctionType):  # such as a cache around one
            if (function := inspect.getattr_static(function, "__wrapped__", None)) is None:
                return
        if function in self._seen:
            return
        self._seen.add(function)
        codes = list(nested(function.__code__))
        constants = [each for code in codes for each in code.co_consts]
        constants += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        names = {name for code in codes for name in code.co_names}
        self.names |= names | {each for each in constants if isinstance(each, str)}
        self.numbers |= {each for each in constants if type(each) is float}
        self._methods(sorted(names))
        if str(function.__globals__.get("__name__")).partition(".")[0] == "torch":
            self._texts.add(function.__code__.co_qualname)
            self._add(getattr(function, "__wrapped__", None))
            return
        self._texts.add(text_of(function.__code__))
        steps = [(step.opname, step.argval) for c in codes for step in dis.get_instructions(c)]
        read = {name for does, name in steps if does == "LOAD_GLOBAL"}
        # Its own flags and counters differ from one run to the next.
        for name in sorted(read - {name for does, name in steps if does == "STORE_GLOBAL"}):
            self._look_up(function.__globals__, name, name, names)
        for name, value in closure_of(function).items():
            self._follow(name, value, names)

    def _fields(self, holder: Any, path: str) -> None:
        names = self.names | _CALLED
        if isinstance(holder, partial):
            names = {"func", "args", "keywords"}
        elif isinstance(holder, Mapping):  # with no key in the code, any may be meant
            keys = {key for key in holder if isinstance(key, str)}
            names = keys if path.endswith(".keywords") else keys & names or keys
        for name in sorted(names):
            if name == "__call__" or not name.startswith("__"):
                self._look_up(holder, name, f"{path}.{name}", set())

    def _look_up(self, holder: Any, name: str, path: str, names: set[str]) -> None:
        read: Any = partial(getattr, holder, name, None)
        if isinstance(holder, dict):  # a subclass may make its values as they are asked for
            read = partial(dict.get, holder, name)
        elif isinstance(holder, Mapping):
            read = partial(holder.get, name)
        value = None
        with suppress(Exception):  # a property may raise anything
            value = read()
        is_missing = value is None and not (isinstance(holder, dict) and name in holder)
        if not (is_missing or _is_state(name, value)) and self._follow(path, value, names):
            self.readers[id(holder), name] = read

    def _follow(self, path: str, value: Any, names: set[str]) -> bool:
        """Whether it counts. `names` are those that the code may look for in a library."""
        if isinstance(value, MethodType):
            return not is_pytorchs(value) and self._follow(path, value.__func__, names)
        if isinstance(value, Enum) or (is_plain(value) and not isinstance(value, dict)):
            self._texts.add(f"{path} = {value!r}")
            self.numbers |= {value} if type(value) is float else set()
        elif isinstance(value, BuiltinFunctionType):
            self._texts.add(f"{path} = {value.__name__}")
        elif isinstance(value, ModuleType):
            if value.__name__.partition(".")[0] not in ("torch", *sys.stdlib_module_names):
                for inner in sorted(names & vars(value).keys()):
                    self._look_up(vars(value), inner, inner, names - {inner})
            return False
        elif isinstance(value, FunctionType) or inspect.getattr_static(value, "__wrapped__", None):
            self._add(value)
        elif path.count(".") < _MOST_DEPTH and _may_hold_settings(value):
            self._holders.setdefault(id(value), (value, path))
        else:
            return False
        return True


def _is_state(name: str, value: object) -> bool:
    """A library's private flags and objects tell what has run so far, and what is installed."""
    is_constant = is_plain(value) and (name.isupper() or type(value) is float)
    is_code = callable(value) or isinstance(value, ModuleType)
    return name.startswith("_") and not (is_code or (is_constant and type(value) is not dict))


def _may_hold_settings(value: object) -> bool:
    kind = value if isinstance(value, type) else type(value)
    is_other = kind.__module__.partition(".")[0] in _NO_SETTINGS or issubclass(kind, nn.Module)
    return isinstance(value, dict) or not is_other


def is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return type(value) in (tuple, list, torch.Size) and all(map(is_plain, value))
    if type(value) is dict:
        return is_plain([*value, *value.values()])
    return value is None or type(value) in (bool, int, float, str, torch.dtype)
