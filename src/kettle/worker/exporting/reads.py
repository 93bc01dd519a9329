"""Which of a module's attributes its `forward` reads. No other can change what it computes."""

import contextlib
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

from kettle.standalone.attributes import describe

_DEEPEST_OBJECT = 3


@contextlib.contextmanager
def noting_reads(module: nn.Module, paths: set[str], methods: set[str]) -> Iterator[None]:
    """Adds paths such as `norm.eps` and `config.hidden_act`, and those of the methods it calls."""
    holders: dict[int, list[str]] = {}
    objects: dict[int, Any] = {}

    def follow(holder: object, path: str, depth: int) -> None:
        holders.setdefault(id(holder), []).append(path)
        objects[id(holder)] = holder
        for name, value in vars(holder).items() if depth < _DEEPEST_OBJECT else ():
            if not isinstance(value, list | tuple | dict) and describe(value)[0] == "object":
                follow(value, f"{path}{name}.", depth + 1)

    read: set[tuple[int, str]] = set()
    for path, layer in module.named_modules(remove_duplicate=False):
        follow(layer, f"{path}." if path else "", 0)
        read |= {(id(layer), name) for name in _named_in_forward(layer) if name in vars(layer)}
    with contextlib.ExitStack() as stack:
        for cls in {type(each) for each in objects.values()}:
            try:
                stack.enter_context(_listening(cls, read))
            except TypeError:  # a built-in class, such as SimpleNamespace
                alike = (each for each in objects.values() if type(each) is cls)
                read |= {(id(each), name) for each in alike for name in vars(each)}
        yield
    for identity, name in read:
        if identity in objects and _is_its_own(holder := objects[identity], name):
            member = None if name in vars(holder) else inspect.getattr_static(holder, name, None)
            if inspect.isfunction(member) or not hasattr(member, "__get__"):
                found = methods if inspect.isfunction(member) else paths
                found.update(prefix + name for prefix in holders[identity])


@contextlib.contextmanager
def _listening(cls: Any, read: set[tuple[int, str]]) -> Iterator[None]:
    own, usual = vars(cls).get("__getattribute__"), cls.__getattribute__

    def listen(self: object, name: str) -> object:
        read.add((id(self), name))
        return usual(self, name)

    cls.__getattribute__ = listen
    try:
        yield
    finally:
        if own is None:
            del cls.__getattribute__
        else:
            cls.__getattribute__ = own


def _named_in_forward(layer: nn.Module) -> set[str]:
    """Also those in branches that the call at hand does not take."""

    def names_in(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                yield from names_in(inner)

    names = ["forward"]
    for name in names:
        for cls in type(layer).__mro__:
            method = vars(cls).get(name)
            if cls is not nn.Module and inspect.isfunction(method):
                code = getattr(inspect.unwrap(method), "__code__", method.__code__)
                names += [each for each in dict.fromkeys(names_in(code)) if each not in names]
    return set(names)


def _is_its_own(holder: object, name: str) -> bool:
    is_pytorchs = isinstance(holder, nn.Module) and name != "training" and hasattr(_BARE, name)
    return not (is_pytorchs or name.startswith("__") or "." in name)


_BARE = nn.Module()
