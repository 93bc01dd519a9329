"""All that the result of calling a module or function depends on, other than tensors' values."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as all_modules

from .installing import SITES, has_other_forward
from .reach import Reach, Readers, is_plain
from .sources import is_pytorchs

_BOOKKEEPING = {*vars(nn.Module()), SITES, "forward"} - {"training"}
_MOST_DEPTH, _MOST_REMEMBERED = 3, 256


class Indescribable(Exception):
    """Says why, as a sentence about "it"."""


@dataclass
class Description:
    """Paths are dotted, from the callee, whose own path is empty."""

    code: dict[str, str] = field(default_factory=dict)  # the name and fingerprint of each layer
    attributes: dict[str, str] = field(default_factory=dict)  # those that its code may read
    tensors: list[str] = field(default_factory=list)


class Describer:
    """It remembers the code that it has read, so keep one only for a short while."""

    def __init__(self) -> None:
        self.reach: Callable[[Any], Reach] = functools.cache(Reach)
        self.readers: Readers = {}  # of the globals that its descriptions depend on

    def describe(self, callee: object) -> Description:
        if not isinstance(callee, nn.Module):
            return Description({"": self._function(callee)})
        found = Description()
        layers = list(callee.named_modules(remove_duplicate=False))
        names = set().union(*(self.reach(type(layer)).names for _, layer in layers))
        for path, layer in layers:
            if path and has_other_forward(layer):
                raise Indescribable(f"other code has replaced the forward of its {path}")
            found.code[path] = self._named(type(layer))
            prefix = f"{path}." if path else ""
            for name in sorted(names - _BOOKKEEPING - layer._modules.keys()):
                self._attribute(found, layer, prefix, name, names)
            for name, tensor in (*layer._parameters.items(), *layer._buffers.items()):
                if tensor is not None and prefix + name not in found.tensors:
                    found.tensors.append(prefix + name)
        return found

    def _attribute(
        self, found: Description, owner: object, prefix: str, name: str, names: set[str]
    ) -> None:
        inherited = getattr(type(owner), name, None)
        is_code = callable(inherited) or hasattr(inherited, "__get__")
        if name.startswith("__") or not name.isidentifier():
            return
        if is_code and name not in vars(owner) and isinstance(owner, nn.Module):
            return  # in the fingerprint
        try:
            value = getattr(owner, name)
        except Exception:  # noqa: BLE001 (a property may raise anything)
            return
        path = prefix + name
        if isinstance(value, torch.Tensor):
            found.tensors.append(path)
        elif is_plain(value):
            found.attributes[path] = repr(value)
        elif callable(value):
            if not is_code or name in vars(owner):
                found.attributes[path] = self._function(value)
        elif hasattr(value, "__dict__") and path.count(".") < _MOST_DEPTH:  # such as a config
            for inner in sorted(names):
                self._attribute(found, value, f"{path}.", inner, names)
        else:
            raise Indescribable(f"its {path} is a {type(value).__name__}")

    def _function(self, function: Any) -> str:
        if isinstance(function, functools.partial) and is_plain([function.args, function.keywords]):
            return f"{self._function(function.func)} with {function.args} {function.keywords}"
        if isinstance(function, FunctionType):
            return self._named(function)
        if isinstance(function, BuiltinFunctionType) and is_pytorchs(function):
            return f"{function.__name__} (PyTorch's)"
        raise Indescribable(f"it calls a {type(function).__name__}, whose source is not known")

    def _named(self, thing: type | FunctionType) -> str:
        if is_pytorchs(thing) and "__wrapped__" not in vars(thing):
            return f"{thing.__name__} (PyTorch's)"
        self.readers |= self.reach(thing).readers
        return f"{thing.__name__} ({self.reach(thing).fingerprint})"


class Recogniser:
    """Whether a callee fits a description, quickly once it has seen one like it."""

    def __init__(self, description: Description, *, is_called: bool) -> None:
        """`is_called`: its hooks would be skipped too, and not only those of its layers."""
        self._description = description
        self._attributes = getter(list(description.attributes))
        self._layers = [
            (attrgetter(path) if path else None, bool(path) or is_called)
            for path in description.code
        ]
        self._forget()

    def _forget(self) -> None:
        self._seen: list[object] = []
        self._verdicts: list[str | None] = []
        self._readers: Readers = {}
        self._globals: list[object] = []

    def why_not(self, callee: Any) -> str | None:
        if self._globals and self._read_globals() != self._globals:
            self._forget()
        looks = [callee]
        if isinstance(callee, nn.Module):
            try:
                looks = [[*v] if type(v) is list else v for v in self._attributes(callee)]
                for find, is_skipped in self._layers:
                    layer = find(callee) if find else callee
                    if is_skipped and (_has_hooks(layer) or has_other_forward(layer)):
                        return "a layer that it would skip has hooks, or another forward"
                    looks += type(layer), type(layer).forward, len(layer._modules)
            except AttributeError:
                return "it has other layers or attributes than those that were verified"
        try:
            return self._verdicts[self._seen.index(looks)]
        except ValueError:
            verdict = self._compare(callee, describer := Describer())
        if len(self._seen) < _MOST_REMEMBERED:
            self._verdicts.append(verdict)
            self._seen.append(looks)
            self._readers = self._readers | describer.readers
            self._globals = self._read_globals()
        return verdict

    def _read_globals(self) -> list[object]:
        return [read() for read in self._readers.values()]

    def _compare(self, callee: object, describer: Describer) -> str | None:
        try:
            found = describer.describe(callee)
        except Indescribable as reason:
            return str(reason)
        return next(differences(found, self._description), None)


def differences(found: Description, verified: Description) -> Iterator[str]:
    for path in dict.fromkeys([*verified.code, *found.code]):
        if (value := found.code.get(path)) != (old := verified.code.get(path)):
            yield f"{path or 'it'} is {value}, and {old} was verified"
    for path in dict.fromkeys([*verified.attributes, *found.attributes]):
        if (value := found.attributes.get(path)) != (old := verified.attributes.get(path)):
            yield f"its {path} is {value}, and {old} was verified"
    if found.tensors != verified.tensors:
        yield "it has other weights than those that were verified"


def getter(paths: list[str]) -> Callable[[object], tuple[Any, ...]]:
    """Like `attrgetter`, but it gives a tuple for any number of paths."""
    if len(paths) > 1:
        return attrgetter(*paths)
    gets = [attrgetter(path) for path in paths]
    return (lambda owner: (gets[0](owner),)) if gets else (lambda _: ())


def _has_hooks(layer: nn.Module) -> bool:
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or all_modules._has_any_global_hook()
    )
