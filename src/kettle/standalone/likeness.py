"""Whether the user's code is still the code that a kernel was verified against."""

import dis
import hashlib
import importlib
import inspect
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .seals import digest
from .trees import MISSING

# What is left when the layout of the lines has no say. Jumps depend on it.
_NAMING = frozenset([*dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hasconst])
_COMPUTING = ("BINARY_", "UNARY_", "COMPARE_", "IS_", "CONTAINS_")
_PLAIN = (bool, int, float, str, tuple, type(None), torch.dtype)
_MOST_DEPTH = 3


def source_digest(module: str) -> str:
    text = Path(str(importlib.import_module(module).__file__)).read_bytes()
    return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()[:16]


def changed_import(sources: Mapping[str, str]) -> str | None:
    """Of the files that hold a part of the original, and are not in the folder."""
    for module, verified in sources.items():
        try:
            is_same = source_digest(module) == verified
        except (ImportError, OSError):
            is_same = False
        if not is_same:
            return f"{module}, which the original uses, has changed since it was verified"
    return None


def changed_copy(module: nn.Module, problem: ModuleType, root: type) -> str | None:
    """The name of what the module's classes compute otherwise than their copies in `problem`."""
    copies = {
        _own(name): each
        for name, each in vars(problem).items()
        if isinstance(each, type) and each.__module__ == problem.__name__
    } | {_own(root.__name__): root}
    pairs: list[tuple[str, Any, Any]] = []
    for cls in dict.fromkeys(type(layer) for layer in module.modules()):
        if copy := copies.get(_own(cls.__name__)):
            pairs += _members(cls, copy, problem)
    seen = set()
    for name, theirs, ours in pairs:
        theirs, ours = _function_in(theirs), _function_in(ours)
        if isinstance(ours, _PLAIN) and repr(theirs) != repr(ours):
            return name
        is_tensor = isinstance(ours, Tensor)
        if is_tensor and not (isinstance(theirs, Tensor) and digest(theirs) == digest(ours)):
            return name
        if inspect.isfunction(ours) and inspect.isfunction(theirs) and ours not in seen:
            seen.add(ours)
            if _steps(theirs) != _steps(ours):
                return name
            shared = ours.__globals__.keys() & theirs.__globals__.keys()
            used = [each for each in _globals_in(ours.__code__) if each in shared]
            fields = _fields_in(ours.__code__)
            for each in used:
                pairs += _parts(each, theirs.__globals__[each], ours.__globals__[each], fields)
    return None


def _parts(name: str, theirs: Any, ours: Any, fields: list[str]) -> Iterator[tuple[str, Any, Any]]:
    """A global, and these fields of it, as of a config, a table or an autograd function."""
    if theirs is ours:  # both import it
        return
    yield name, theirs, ours
    if name.count(".") < _MOST_DEPTH and not isinstance(ours, (*_PLAIN, Tensor)):
        for field in fields:
            their_part, our_part = (
                each.get(field, MISSING)
                if isinstance(each, dict)
                else getattr(each, field, MISSING)
                for each in (theirs, ours)
            )
            if our_part is not MISSING:
                yield from _parts(f"{name}.{field}", their_part, our_part, fields)


def _fields_in(code: CodeType) -> list[str]:
    named = (each.argval for each in _instructions(code) if isinstance(each.argval, str))
    return [n for n in dict.fromkeys([*named, "forward", "backward"]) if not n.startswith("_")]


def _members(cls: type, copy: type, problem: ModuleType) -> Iterator[tuple[str, Any, Any]]:
    """`forward`, and those that it may reach."""
    names = ["forward"]
    for name in names:
        for owner in (each for each in copy.__mro__ if each.__module__ == problem.__name__):
            if inspect.isfunction(function := _function_in(vars(owner).get(name))):
                names += [n for n in dict.fromkeys(function.__code__.co_names) if n not in names]
        if hasattr(copy, name) and not name.startswith("__"):
            found = (inspect.getattr_static(each, name, None) for each in (cls, copy))
            yield f"{cls.__name__}.{name}", *found  # type: ignore[misc]


def _function_in(member: Any) -> Any:
    member = member.fget if isinstance(member, property) else member
    return inspect.unwrap(member) if callable(member) or isinstance(member, classmethod) else member


def _steps(function: Any) -> list[str]:
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    steps = [repr(each) for each in defaults if isinstance(each, _PLAIN)]
    for each in _instructions(function.__code__):
        if each.opname.startswith(_COMPUTING):
            steps.append(f"{each.opname} {each.argrepr}")
        elif each.opcode in _NAMING and not isinstance(each.argval, CodeType):
            parts = each.argval if isinstance(each.argval, tuple) else [each.argval]
            steps += [_own(repr(part)) for part in parts]
    return steps


def _globals_in(code: CodeType) -> list[str]:
    return [each.argval for each in _instructions(code) if each.opname == "LOAD_GLOBAL"]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _instructions(inner)


def _own(name: str) -> str:
    """Without the prefix that a captured problem gives to names that it needs itself."""
    return re.sub(r"\b(Original|original_)", "", name)
