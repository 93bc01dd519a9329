"""Which of a method's variables stand for one of its inputs, or for something kept elsewhere."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from kettle.tools.static_check.program import in_order

_VIEWS = {
    *("T", "contiguous", "data", "detach", "flatten", "get", "narrow", "permute", "reshape"),
    *("squeeze", "t", "transpose", "unsqueeze", "view", "view_as"),
}
_NUMBERS = {"bool", "float", "int"}


class Origin(NamedTuple):
    name: str
    is_input: bool  # otherwise an attribute or a global


class Aliases:
    """Follows assignments from top to bottom. Branches are ignored: the latest one counts."""

    def __init__(self, method: ast.FunctionDef | None) -> None:
        self._method = method
        self._variables: dict[str, Origin | None] = {
            p.arg: None if _is_number(p) else Origin(p.arg, is_input=True)
            for p in inputs_of(method)
        }

    def walk(self) -> Iterator[ast.AST]:
        """The method's nodes. `origin` answers for the place that the walk has come to."""
        if self._method is None:
            return
        outside = {n for g in ast.walk(self._method) if isinstance(g, ast.Global) for n in g.names}
        assigned: dict[str, Origin | None] = {}
        for node in in_order(self._method):
            if isinstance(node, ast.stmt):
                self._variables.update(assigned)
                assigned = {}
            yield node
            match node:
                case ast.Assign([ast.Name(name)], value) if name not in outside:
                    assigned[name] = self.origin(value)
                case ast.AugAssign(ast.Name(name)):
                    assigned[name] = self.origin(node.target)
                case ast.Name(name, ast.Store()) if name not in outside:
                    assigned.setdefault(name, None)

    def origin(self, node: ast.AST) -> Origin | None:
        """What the expression is a view of; None for a new value."""
        indexed = False
        while True:
            match node:
                case ast.Attribute(ast.Name("self"), name):
                    return Origin(name, is_input=False)
                case ast.Name(name):
                    found = self._variables.get(name, Origin(name, is_input=False))
                    return None if found and found.is_input and indexed else found
                case ast.Subscript(whole, index):
                    indexed |= not _is_slicing(index)  # indexing by a tensor makes a copy
                    node = whole
                case ast.Call(ast.Attribute(whole, name)) | ast.Attribute(whole, name) if (
                    name in _VIEWS
                ):
                    node = whole
                case _:
                    return None

    def input_name(self, node: ast.AST) -> str | None:
        origin = self.origin(node)
        return origin.name if origin and origin.is_input else None


def inputs_of(method: ast.FunctionDef | None) -> list[ast.arg]:
    """A function at the top level has no `self`."""
    if method is None:
        return []
    return [*method.args.posonlyargs, *method.args.args][bool(method.col_offset) :]


def _is_number(parameter: ast.arg) -> bool:
    return isinstance(parameter.annotation, ast.Name) and parameter.annotation.id in _NUMBERS


def _is_slicing(index: ast.expr) -> bool:
    parts = index.elts if isinstance(index, ast.Tuple) else [index]
    return all(isinstance(part, ast.Slice | ast.Constant) for part in parts)
