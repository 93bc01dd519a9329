"""The source of live functions."""

import ast
import copy
import functools
import hashlib
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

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
        return next((c for c in nested(whole) if (c.co_qualname, c.co_firstlineno) == place), None)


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


def closure_of(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != type(cell)()}


@functools.lru_cache(maxsize=32)
def _parse(text: str) -> ast.Module:
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _essence(code: CodeType) -> list[object]:
    def shown(constant: object) -> object:
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)

    return [
        (c.co_code, c.co_names, [shown(k) for k in c.co_consts if not isinstance(k, CodeType)])
        for c in nested(code)
    ]
