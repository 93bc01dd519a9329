"""The source of a live class or function, also where it was typed into a notebook."""

import ast
import contextlib
import functools
import inspect
import linecache
import symtable
import sys
import textwrap
from collections import namedtuple
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import torch

from kettle.common.errors import UsageError
from kettle.common.syntax import try_parse

_LONGEST_LITERAL = 2000
_Node = ast.ClassDef | ast.FunctionDef | ast.Lambda


@dataclass(frozen=True)
class Definition:
    name: str
    source: str
    namespace: dict[str, Any]  # what its free names mean
    lazy_annotations: bool  # its file has `from __future__ import annotations`

    def free_names(self) -> tuple[list[str], list[str]]:
        """Those that it needs while it is defined, and those that it needs once it is called."""
        early: dict[str, None] = {}
        late: dict[str, None] = {}

        def visit(table: symtable.SymbolTable, names: dict[str, None]) -> None:
            used = (s for s in table.get_symbols() if s.is_global() and s.is_referenced())
            names.update(dict.fromkeys(symbol.get_name() for symbol in used))
            for child in table.get_children():
                visit(child, names if isinstance(child, symtable.Class) else late)

        visit(symtable.symtable(self.source.replace("nonlocal ", "global "), "", "exec"), early)
        return list(early), list(late)


def find_definition(thing: type | FunctionType) -> Definition:
    functions = list(_methods(thing)) if isinstance(thing, type) else [thing]
    found = _find_class(thing, functions) if isinstance(thing, type) else _find_function(thing)
    if found is None and getattr(thing, "__bases__", ()) == (tuple,) and hasattr(thing, "_fields"):
        defaults = tuple(vars(thing)["_field_defaults"].values())
        arguments = f"{thing.__name__!r}, {thing._fields!r}, defaults={defaults!r}"
        source = f"{thing.__name__} = namedtuple({arguments})"
        return Definition(thing.__name__, source, {"namedtuple": namedtuple}, False)
    if found is None:
        raise UsageError(
            f"The source of {thing.__qualname__} cannot be found. "
            "Define it in a file or a notebook cell, and not at Python's prompt."
        )
    text, node = found
    namespace = dict(getattr(sys.modules.get(thing.__module__), "__dict__", {}))
    for function in functions:
        namespace |= function.__globals__ if _text_of(function.__code__) == text else {}
    for function in functions:
        namespace |= closure_of(function)
    if isinstance(thing, type):  # a local base class is in no closure
        named = {base.id for base in getattr(node, "bases", ()) if isinstance(base, ast.Name)}
        namespace |= {base.__name__: base for base in thing.__bases__ if base.__name__ in named}
    return Definition(
        name=getattr(node, "name", ""),
        source=_segment(text, node),
        namespace=namespace,
        lazy_annotations="from __future__ import annotations" in text,
    )


def unwrapped(value: Any) -> Any:
    """The function that was written under the decorators that made this of it, or else itself."""
    if inspect.isfunction(value) or inspect.getattr_static(value, "__wrapped__", None):
        value = inspect.unwrap(value)
    # A wrapper that does not say what it wraps still holds it, and stands under its name.
    wrappers = [type(value).forward if is_mere_tag(value) else value]
    for wrapper in wrappers:
        for held in closure_of(wrapper).values() if inspect.isfunction(wrapper) else ():
            if inspect.isfunction(held) and held not in wrappers:
                if held.__globals__.get(held.__code__.co_qualname) is value:
                    return held
                wrappers.append(held)
    return value


def is_mere_tag(value: object) -> bool:
    """Hugging Face's `kernels` makes a module of a function, which calls it until it is swapped."""
    home = getattr(vars(type(value)).get("forward"), "__module__", None) or ""
    return home.startswith("kernels.") and "forward" not in vars(value)


def closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not bound yet
            values[name] = cell.cell_contents
    return values


def literal(value: object) -> str | None:
    if isinstance(value, torch.dtype):
        return str(value)
    if value is None or type(value) in (bool, int, float, str, tuple, list, dict, set):
        text = repr(value)
        try:
            ast.literal_eval(text)
        except (ValueError, SyntaxError):
            return None
        return text if len(text) <= _LONGEST_LITERAL else None
    return None


def _methods(cls: type) -> Iterator[FunctionType]:
    """Those written in its body; a dataclass's are not."""
    for member in vars(cls).values():
        function = inspect.unwrap(member.fget if isinstance(member, property) else member)  # type: ignore[arg-type]
        if isinstance(function, FunctionType):
            owner = function.__code__.co_qualname.rpartition(".")[0]
            if owner == cls.__qualname__:
                yield function


def _find_class(cls: type, methods: list[FunctionType]) -> tuple[str, _Node] | None:
    def classes(text: str) -> list[ast.ClassDef]:
        return [n for n in _nodes(text) if isinstance(n, ast.ClassDef) and n.name == cls.__name__]

    for code in (method.__code__ for method in methods):
        for node in classes(text := _text_of(code)):
            if node.lineno <= code.co_firstlineno <= (node.end_lineno or 0):
                return text, node
    # With no method to go by: the last of its name in its file, or in a notebook's latest cell.
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    cells = [name for name, entry in linecache.cache.items() if entry[1:2] == (None,)]
    for name in [file] if file else reversed(cells):
        if nodes := classes(text := "".join(linecache.getlines(name))):
            return text, max(nodes, key=lambda node: node.lineno)
    return None


def _find_function(function: FunctionType) -> tuple[str, _Node] | None:
    code = function.__code__
    text = _text_of(code)
    starts = [
        (line, start) for line, _, start, end in code.co_positions() if line and start and end
    ]
    for node in reversed(_nodes(text)):  # inner ones first
        if _first_line(node) != code.co_firstlineno:
            continue
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            return text, node
        if isinstance(node, ast.Lambda) and code.co_name == "<lambda>":  # a line may hold several
            body = node.body
            span = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
            if all(span[0] <= start <= span[1] for start in starts):
                return text, node
    return None


def _text_of(code: CodeType) -> str:
    return "".join(linecache.getlines(code.co_filename))


@functools.lru_cache(maxsize=16)
def _nodes(text: str) -> list[_Node]:
    tree = try_parse(text)
    return [node for node in ast.walk(tree) if isinstance(node, _Node)] if tree else []


def _first_line(node: _Node) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _segment(text: str, node: _Node) -> str:
    """As written, with its comments, unless it cannot be moved to the margin."""
    lines = text.split("\n")[_first_line(node) - 1 : node.end_lineno]
    source = textwrap.dedent("\n".join(lines))
    return source if not isinstance(node, ast.Lambda) and try_parse(source) else ast.unparse(node)
