"""The file beside the problem: the module as it is, and the example values that are kept."""

import copyreg
import importlib
import pickle
import pkgutil
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import nn

from kettle.authoring.capture.code import Code, is_plain_function
from kettle.authoring.capture.definitions import closure_of
from kettle.common.errors import KettleError, UsageError


def defined_in_problem(name: str) -> NoReturn:
    """Only its name is saved. The problem file's unpickler looks among its own globals instead."""
    raise NotImplementedError


class _Global:
    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self) -> None:
        """Pickle wants a callable where a function will be."""

    def __reduce__(self) -> tuple[Any, ...]:
        return defined_in_problem, (self._name,)


def _state_without_library(layer: nn.Module, code: Code) -> dict[str, object]:
    """An object that no code reads, such as a config, keeps only its plain fields."""
    state = dict(vars(layer))
    for name, value in state.items():
        if code.is_cut_down(type(value)) and not code.mentions(name):
            fields = getattr(value, "__dict__", {}).items()
            plain = {k: v for k, v in fields if isinstance(v, bool | int | float | str | None)}
            state[name] = SimpleNamespace(**plain)
    return state


def save(contents: dict[str, object], code: Code, path: Path) -> None:
    """Every class and function that the contents refer to is added to `code` on the way."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, thing: Any) -> Any:
            if isinstance(thing, ModuleType):
                return importlib.import_module, (thing.__name__,)
            if isinstance(thing, MethodType):
                code.refuse_left_out([thing.__name__])
            if isinstance(thing, nn.Module) and code.is_cut_down(type(thing)):
                return copyreg.__newobj__, (type(thing),), _state_without_library(thing, code)  # type: ignore[attr-defined]
            if thing is defined_in_problem or not isinstance(thing, type | FunctionType):
                return NotImplemented
            if found := code.import_path(thing):
                if not found[1].startswith("_"):  # as the helpers of `__reduce__` do
                    code.imported.append(thing)
                if found[1] == thing.__qualname__:
                    return NotImplemented
                return pkgutil.resolve_name, (":".join(found),)  # such as F.max_pool2d
            if isinstance(thing, type) and thing.__module__ == "builtins":
                return NotImplemented
            if isinstance(thing, type) or is_plain_function(thing):
                return defined_in_problem, (code.name_of(thing),)
            return _Global(code.maker_of(thing)), tuple(closure_of(thing).values())

    pickling = SimpleNamespace(__name__="pickle", Pickler=Pickler)
    saved = None
    while saved != len(code.values):  # saving may lead to code that has globals to save
        saved = len(code.values)
        try:
            with path.open("wb") as file:
                torch.save(contents | {"globals": dict(code.values)}, file, pickle_module=pickling)
        except KettleError:
            raise
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise UsageError(f"The module holds something that cannot be saved: {error}") from error
