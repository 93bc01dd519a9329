"""Decorators that only registered or tagged a definition, which its copy does without.

A registry is saved as it is now, and is loaded only once all its entries are defined.
"""

import ast
import dataclasses
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kettle.authoring.capture.definitions import Definition, literal, unwrapped


def without_idle_decorators(
    thing: Any, found: Definition, is_imported: Callable[[Any], bool]
) -> Definition:
    """A library's decorators stay, since its own code may look the name up."""
    node = ast.parse(found.source).body[0]
    if not isinstance(node, ast.ClassDef | ast.FunctionDef) or not _is_as_written(thing, node):
        return found
    lines = found.source.split("\n")
    for decorator in reversed(node.decorator_list):
        if not is_imported(found.namespace.get(_root_of(decorator))):
            del lines[decorator.lineno - 1 : decorator.end_lineno]
    return replace(found, source="\n".join(lines))


def decorators_of(found: Definition) -> list[str]:
    """The globals that they start from."""
    return list(map(_root_of, getattr(ast.parse(found.source).body[0], "decorator_list", ())))


def _root_of(decorator: ast.expr) -> str:
    return ast.unparse(decorator).partition("(")[0].partition(".")[0]


def _is_as_written(thing: Any, node: ast.ClassDef | ast.FunctionDef) -> bool:
    """But for the attributes that drift.py copies."""
    if isinstance(node, ast.FunctionDef):
        return inspect.isfunction(thing) and thing is unwrapped(thing)
    members = vars(thing)
    methods = {each.name for each in node.body if isinstance(each, ast.FunctionDef)}
    assigned = {getattr(each, "id", None) for each in ast.walk(node)}
    added = members.keys() - methods - assigned - {"__dict__", "__weakref__"}
    if dataclasses.is_dataclass(thing):
        added -= {"__init__", "__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__"}
    is_plain = (
        literal(members[name]) or (name.startswith("_") and not hasattr(members[name], "__get__"))
        for name in added
    )
    return methods <= members.keys() and all(is_plain)
