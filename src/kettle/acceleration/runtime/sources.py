"""The source of live functions, and a fingerprint of all the code that a call can reach."""

import ast
import copy
import functools
import hashlib
import inspect
import linecache
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

_FUTURE_ANNOTATIONS = 0x1000000


@dataclass(frozen=True)
class Definition:
    """A `def`, within statements that compile to the very code that runs."""

    code: CodeType
    tree: ast.Module

    def node_in(self, tree: ast.Module) -> ast.FunctionDef | None:
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and node.name == self.code.co_name:
                first_line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                if first_line == self.code.co_firstlineno:
                    return node
        return None

    def compiled(self, tree: ast.Module) -> CodeType | None:
        flags = self.code.co_flags & _FUTURE_ANNOTATIONS
        whole = compile(tree, self.code.co_filename, "exec", flags, dont_inherit=True)
        place = self.code.co_qualname, self.code.co_firstlineno
        return next((c for c in _nested(whole) if (c.co_qualname, c.co_firstlineno) == place), None)


@functools.cache
def definition_of(code: CodeType) -> Definition | None:
    """None if the source is missing, or has been edited since it was imported."""
    whole, line = _parse("".join(linecache.getlines(code.co_filename))), code.co_firstlineno
    own = [node for node in whole.body if line <= (node.end_lineno or 0)][:1]
    imports = [node for node in whole.body if isinstance(node, ast.Import | ast.ImportFrom)]
    # A call of an imported name compiles differently, and a notebook compiles each statement alone.
    for body in (imports + own, own, whole.body):
        found = Definition(code, ast.Module(body, []))
        try:
            compiled = found.compiled(found.tree)
        except SyntaxError:
            continue
        if compiled and _essence(compiled) == _essence(code) and found.node_in(found.tree):
            return found
    return None


@functools.cache
def text_of(code: CodeType) -> str:
    """Without comments, docstring, annotations and decorators, which compute nothing."""
    if not (found := definition_of(code)):
        return repr(_essence(code))
    node = copy.deepcopy(found.node_in(found.tree))
    assert node is not None
    node.decorator_list, node.returns = [], None
    node.body = node.body[ast.get_docstring(node) is not None :] or [ast.Pass()]
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return ast.unparse(node)


def digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


def is_pytorchs(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] == "torch"


class Reach:
    """What a function, or a module class's `forward`, can get to by name.

    PyTorch's own code counts by its name alone, so that a folder outlasts an upgrade of PyTorch.
    """

    def __init__(self, root: Any) -> None:
        self.names: set[str] = set()  # of all attributes that it may read
        self.numbers: set[float] = set()  # written in it
        self._texts: set[str] = set()
        self._seen: set[object] = set()
        self._classes = [c for c in getattr(root, "__mro__", ()) if c not in nn.Module.__mro__]
        if isinstance(root, type):
            self._methods(("forward", "__call__"))
        else:
            self._add(root)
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
        codes = list(_nested(function.__code__))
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
        for name in sorted(names & function.__globals__.keys()):
            self._follow(name, function.__globals__[name], names)
        for name, value in closure_of(function).items():
            self._follow(name, value, names, is_constant=True)

    def _follow(self, name: str, value: Any, names: set[str], *, is_constant: bool = False) -> None:
        if type(value) in (bool, int, float, str):
            # Other globals are mostly flags and counters, which differ from one run to the next.
            if is_constant or name.isupper() or type(value) is float:
                self._texts.add(f"{name} = {value!r}")
                self.numbers |= {value} if type(value) is float else set()
        elif not isinstance(value, ModuleType):
            self._add(value)
        elif value.__name__.partition(".")[0] not in ("torch", *sys.stdlib_module_names):
            for inner in names & vars(value).keys():
                self._follow(inner, vars(value)[inner], names - {inner})


def closure_of(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != type(cell)()}


@functools.lru_cache(maxsize=32)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _essence(code: CodeType) -> list[object]:
    def shown(constant: object) -> object:
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)

    return [
        (c.co_code, c.co_names, [shown(k) for k in c.co_consts if not isinstance(k, CodeType)])
        for c in _nested(code)
    ]
