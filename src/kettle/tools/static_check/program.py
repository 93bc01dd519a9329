"""A Python file, indexed for the rules. Nothing here recurses, as a tree can be very deep."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeVar

from kettle.common.syntax import last_name
from kettle.problems.formats.format import MODEL_NEW
from kettle.tools.static_check.native import NativeSource, native_source

NodeT = TypeVar("NodeT", bound=ast.AST)

# Calls that leave their arguments inside the object that they are called on.
_STORING_CALLS = ("append", "extend", "insert", "update", "setdefault", "add_module", "register_")


@dataclass(frozen=True)
class Finding:
    line: int | None  # in the solution's own file
    severity: Literal["error", "warning"]  # an error is certain to fail; a warning only advises
    code: str
    message: str


class ParsedProgram:
    def __init__(self, source: str, tree: ast.Module, model_name: str) -> None:
        self._source = source
        self.model_name = model_name
        self._parents: dict[ast.AST, ast.AST] = {}
        self._by_type: dict[type, list[ast.AST]] = defaultdict(list)
        self._readers: dict[str, list[ast.AST]] = defaultdict(list)
        self.bindings: dict[str, list[ast.AST]] = defaultdict(list)  # whatever the scope
        for node in in_order(tree):
            self._by_type[type(node)].append(node)
            self._parents.update((child, node) for child in ast.iter_child_nodes(node))
            match node:
                case ast.Name(name, ast.Load()) | ast.Attribute(_, name, ast.Load()):
                    self._readers[name].append(node)
                case ast.Name(name) | ast.Attribute(_, name):
                    self.bindings[name].append(node)
                case ast.FunctionDef(name) | ast.ClassDef(name):
                    self.bindings[name].append(node)
                case ast.alias(name, alias):
                    self.bindings[alias or name].append(node)

    def nodes(self, kind: type[NodeT]) -> list[NodeT]:
        return [node for node in self._by_type[kind] if isinstance(node, kind)]

    def calls(self, *names: str) -> list[ast.Call]:
        """Calls of any function or method with one of these names, under any import alias."""
        return [call for name in names for call in self._calls.get(name, [])]

    def mentions(self, *names: str) -> bool:
        return any(self._readers.get(name) for name in names)

    def parent(self, node: ast.AST) -> ast.AST | None:
        return self._parents.get(node)

    def dotted(self, node: ast.AST) -> str:
        """`torch.nn.Module` for `nn.Module`. Empty unless it starts at an imported name."""
        parts = []
        while isinstance(node, ast.Attribute):
            parts.append(node.attr)
            node = node.value
        if isinstance(node, ast.Name) and node.id in self._imports:
            return ".".join([self._imports[node.id], *reversed(parts)])
        return ""

    @cached_property
    def packages(self) -> set[str]:
        return {path.partition(".")[0] for path in self._imports.values()}

    @cached_property
    def is_dynamic(self) -> bool:
        """Whether the file can define names that its text does not show."""
        tricks = {"exec", "eval", "globals", "locals", "vars", "setattr", "__import__"}
        return "*" in self.bindings or any(name.id in tricks for name in self.nodes(ast.Name))

    @cached_property
    def model(self) -> ast.ClassDef | None:
        """The model's class, where exactly one statement defines it."""
        match self.bindings.get(self.model_name):
            case [ast.ClassDef() as model]:
                return model
        return None

    @cached_property
    def function(self) -> ast.FunctionDef | None:
        """Where the entry is a function: that, if exactly one top-level statement defines it."""
        bindings = self.bindings.get(self.model_name, []) if self.is_function else []
        match [node for node in bindings if not isinstance(self.parent(node), ast.ClassDef)]:
            case [ast.FunctionDef() as function] if isinstance(self.parent(function), ast.Module):
                return function
        return None

    @property
    def is_function(self) -> bool:
        return self.model_name not in (MODEL_NEW, "Model")

    def method(self, name: str) -> ast.FunctionDef | None:
        """A function stands for `forward`."""
        if self.is_function:
            return self.function if name == "forward" else None
        body = self.model.body if self.model else []
        found = [node for node in body if isinstance(node, ast.FunctionDef) and node.name == name]
        return found[-1] if found else None

    @cached_property
    def native_sources(self) -> list[NativeSource]:
        """The strings that look like C++ or CUDA."""
        lines = self._source.split("\n")
        strings: list[ast.Constant | ast.JoinedStr] = [
            *self.nodes(ast.Constant),
            *self.nodes(ast.JoinedStr),
        ]
        # A bare string is a docstring or disabled code, and an f-string's parts are read as one.
        used = (s for s in strings if not isinstance(self.parent(s), ast.Expr | ast.JoinedStr))
        return [found for string in used if (found := native_source(string, lines))]

    @cached_property
    def native_words(self) -> set[str]:
        return {word for source in self.native_sources for word in source.words}

    def leading_to(self, targets: Iterable[ast.AST]) -> set[ast.AST]:
        """The nodes that hold a target, or a name through which one can be reached.

        Names are matched by spelling alone, so this errs towards too many.
        """
        found: set[ast.AST] = set()
        followed: set[str] = set()
        pending = list(targets)
        while pending:
            node = pending.pop()
            if node in found:
                continue
            found.add(node)
            if parent := self.parent(node):
                pending.append(parent)
            for name in set(names_given_by(node)) - followed:
                followed.add(name)
                pending += self._readers.get(name, [])
        return found

    @cached_property
    def _imports(self) -> dict[str, str]:
        paths = {}
        for statement in self.nodes(ast.Import):
            for alias in statement.names:
                package = alias.name.partition(".")[0]
                paths[alias.asname or package] = alias.name if alias.asname else package
        for origin in self.nodes(ast.ImportFrom):
            paths.update({a.asname or a.name: f"{origin.module}.{a.name}" for a in origin.names})
        return paths

    @cached_property
    def _calls(self) -> dict[str, list[ast.Call]]:
        by_name = defaultdict(list)
        for call in self.nodes(ast.Call):
            by_name[self.dotted(call.func).rpartition(".")[2] or last_name(call)].append(call)
        return by_name


def in_order(root: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but with statements in the order of the text."""
    pending = [root]
    while pending:
        node = pending.pop()
        yield node
        pending += reversed(list(ast.iter_child_nodes(node)))


def names_given_by(node: ast.AST) -> list[str]:
    """The variables and attributes in which this node leaves something."""
    match node:
        case ast.FunctionDef(name) | ast.ClassDef(name):
            return [name]
        case ast.Assign(targets):
            pending = list(targets)
        case ast.AnnAssign(target) | ast.AugAssign(target) | ast.NamedExpr(target):
            pending = [target]
        case ast.Call(ast.Attribute(target, method)) if method.startswith(_STORING_CALLS):
            pending = [target]
        case _:
            return []
    names = []
    while pending:
        match pending.pop():
            case ast.Tuple(parts) | ast.List(parts):
                pending += parts
            case ast.Subscript(whole):
                pending.append(whole)
            case ast.Name(name) | ast.Attribute(_, name):
                names.append(name)
    return names
