"""A copy of a `forward` in which chosen expressions go to objects that the module holds.

    form       as written                       becomes
    call       f(x, y=z)                        site(f, x, y=z)
    product    f(x) * y                         site(f, x=x, factor=y)
    sum        f(x + y)                         site(f, x, y)[0]
               s = x + y; [r = s;] t = f(s)     kept, s = site(f, x, y); [r = s;] t = kept

The copy keeps the original's globals, decorators and line numbers. No class or library changes.
"""

import ast
import builtins
import copy
import functools
import inspect
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any, Literal

from torch import nn

from .installing import SITES
from .sources import closure_of, definition_of

Form = Literal["call", "product", "sum"]


class NotRewritable(Exception):
    """Says why, as a sentence about "its forward"."""


@dataclass(frozen=True)
class Spot:
    """One way to read one expression. Its number is its position among a `forward`'s spots."""

    form: Form
    callee: str  # as written, such as "self.act_fn"
    call: ast.Call
    node: ast.AST  # what is replaced: the call, the product, or the statement with the sum


def spots_of(forward: Any) -> list[Spot]:
    return list(_spots(_source_of(forward)[1]))


def resolve(callee: str, module: nn.Module) -> object:
    """What that name means in the module's `forward`. None if only a call can tell."""
    function = inspect.unwrap(type(module).forward)
    root, *attributes = callee.split(".")
    local = dict.fromkeys(function.__code__.co_varnames + function.__code__.co_cellvars)
    local[function.__code__.co_varnames[0]] = module
    found = (function.__globals__ | closure_of(function) | local).get(root)
    return functools.reduce(lambda owner, name: getattr(owner, name, None), attributes, found)


def rewritten(forward: Any, numbers: Collection[int]) -> FunctionType:
    """Spot N calls the attribute `at_N` of the module's sites."""
    definition, _ = _source_of(forward)
    tree = copy.deepcopy(definition.tree)
    node = definition.node_in(tree)
    owner = [*node.args.posonlyargs, *node.args.args][0].arg
    for number, spot in reversed(list(enumerate(_spots(node)))):  # inner ones first
        if number in numbers:
            sites = ast.Attribute(ast.Name(owner, ast.Load()), SITES, ast.Load())
            _send(node, spot, ast.Attribute(sites, f"at_{number}", ast.Load()), f"_kept_{number}")
    return _with_code(forward, definition.compiled(ast.fix_missing_locations(tree)))


def _source_of(forward: Any) -> tuple[Any, ast.FunctionDef]:
    function = inspect.unwrap(forward)
    definition = definition_of(function.__code__) if inspect.isfunction(function) else None
    if not definition or not (node := definition.node_in(definition.tree)):
        raise NotRewritable("the source of its forward is missing, or was edited after the import")
    if not function.__code__.co_argcount:
        raise NotRewritable("its forward has no parameter for the module")
    return definition, node


def _spots(node: ast.AST) -> Iterator[Spot]:
    for _, value in ast.iter_fields(node):
        if isinstance(value, list) and value and isinstance(value[0], ast.stmt):
            yield from _sums_in(value)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        for side in (node.left, node.right):
            if isinstance(side, ast.Call) and (callee := _callee(side)) and _argument(side):
                yield Spot("product", callee, side, node)
    if isinstance(node, ast.Call) and (callee := _callee(node)):
        yield Spot("call", callee, node, node)
        if _is_sum(_argument(node)):
            yield Spot("sum", callee, node, node)
    for child in node.body if isinstance(node, ast.FunctionDef) else ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.Lambda | ast.ClassDef):
            yield from _spots(child)


def _sums_in(block: list[ast.stmt]) -> Iterator[Spot]:
    def is_alias(statement: ast.stmt) -> bool:
        return bool(_target(statement)) and isinstance(getattr(statement, "value", 0), ast.Name)

    for index, first in enumerate(block):
        if not (_target(first) and _is_sum(getattr(first, "value", None))):
            continue
        then = next(itertools.dropwhile(is_alias, block[index + 1 :]), first)
        assigned = [_target(each) for each in block[index + 1 : block.index(then)]]
        call = then.value if isinstance(then, ast.Assign | ast.Return) else None
        if isinstance(call, ast.Call) and (callee := _callee(call)):
            is_of_sum = getattr(_argument(call), "id", None) == _target(first)
            if is_of_sum and not {_target(first), callee.partition(".")[0]} & {*assigned}:
                yield Spot("sum", callee, call, first)


def _callee(call: ast.Call) -> str | None:
    """Built-in functions stay as they are, since `super` and `locals` look at their caller."""
    name = ast.unparse(call.func)
    return name if name.replace(".", "").isidentifier() and not hasattr(builtins, name) else None


def _argument(call: ast.Call) -> ast.expr | None:
    is_single = len(call.args) == 1 and not call.keywords
    return call.args[0] if is_single and not isinstance(call.args[0], ast.Starred) else None


def _is_sum(node: ast.AST | None) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)


def _target(statement: ast.stmt) -> str | None:
    is_single = isinstance(statement, ast.Assign) and len(statement.targets) == 1
    return getattr(statement.targets[0], "id", None) if is_single else None  # type: ignore[attr-defined]


def _send(function: ast.FunctionDef, spot: Spot, site: ast.expr, kept: str) -> None:
    node: Any = spot.node
    callee = spot.call.func
    if spot.form == "call":
        _swap(function, node, ast.Call(site, [callee, *node.args], node.keywords))
    elif spot.form == "product":  # keywords keep the order in which the two are computed
        parts = [
            ast.keyword("x", side.args[0]) if side is spot.call else ast.keyword("factor", side)
            for side in (node.left, node.right)
        ]
        _swap(function, node, ast.Call(site, [callee], parts))
    elif node is spot.call:
        total: Any = spot.call.args[0]
        both = ast.Call(site, [callee, total.left, total.right], [])
        _swap(function, node, ast.Subscript(both, ast.Constant(0), ast.Load()))
    else:
        node.value = ast.Call(site, [callee, node.value.left, node.value.right], [])
        node.targets = [ast.Tuple([ast.Name(kept, ast.Store()), *node.targets], ast.Store())]
        # Taken from the local, which would otherwise keep the tensor's memory until the return.
        taken = ast.parse(f"({kept}, {kept} := None)[0]", mode="eval").body
        for part in ast.walk(taken):
            ast.copy_location(part, spot.call)
        _swap(function, spot.call, taken)


def _swap(function: ast.FunctionDef, old: ast.AST, new: ast.AST) -> None:
    class Swap(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            return ast.copy_location(new, old) if node is old else self.generic_visit(node)

    Swap().visit(function)


def _with_code(function: Any, code: CodeType) -> FunctionType:
    """A copy of it and of its decorators' wrappers, in which the innermost has this code."""
    if not inspect.isfunction(function):
        raise NotRewritable("a decorator of its forward is not a plain function")
    cells = function.__closure__ or ()
    inner = vars(function).get("__wrapped__")
    if inner is not None:
        holders = [cell for cell in cells if cell != CellType() and cell.cell_contents is inner]
        if not holders:
            raise NotRewritable("a decorator of its forward hides the function that it wraps")
        new = CellType(_with_code(inner, code))
        cells = tuple(new if any(cell is each for each in holders) else cell for cell in cells)
        code = function.__code__
    made = FunctionType(code, function.__globals__, "forward", function.__defaults__, cells)
    made.__kwdefaults__ = function.__kwdefaults__
    for name in ("__module__", "__qualname__", "__doc__", "__annotations__"):
        setattr(made, name, getattr(function, name))
    vars(made).update(vars(function))
    return made
