"""An installed library's layers and functions, cut down to their maths.

Importing transformers takes each worker seconds, and a norm needs ten of its lines. What cannot be
copied exactly is imported, and its maths is shown in a comment.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import FunctionType
from typing import Any

from torch import nn

from kettle.authoring.capture.definitions import Definition, find_definition, is_mere_tag, unwrapped
from kettle.common.errors import UsageError

_SHOWN_CHARS = 30_000
_DECORATORS_OF_MEMBERS = (staticmethod, classmethod, property)
_NOT_CALLED = ("__init__", "__repr__", "extra_repr", "__init_subclass__")


class NotCopyable(UsageError):
    """A copy might compute something else, so the library is imported."""


def package_of(thing: object) -> str:
    return str(getattr(unwrapped(thing), "__module__", "")).partition(".")[0]


def copy_of_function(function: Any) -> Definition:
    """Without a decorator that did nothing to it."""
    inner = unwrapped(function)
    found = find_definition(inner)
    node = _trimmed(found)
    if function is inner or is_mere_tag(function):
        node.decorator_list = []
    elif not all(_is_pytorchs(each, found) for each in node.decorator_list or [ast.Name("")]):
        raise NotCopyable(f"{found.name} is wrapped")
    for each in ast.walk(node):
        match each:
            case ast.Import() | ast.ImportFrom() | ast.Global():
                raise NotCopyable(f"{found.name} needs its own file")
            case ast.Call(ast.Name("getattr"), [_, name, *_]) if not isinstance(name, ast.Constant):
                raise NotCopyable(f"{found.name} looks names up as it runs")
    return replace(found, source=ast.unparse(node), lazy_annotations=False)


def copy_of_layer(cls: type) -> tuple[Definition, set[str]]:
    """With what `forward` uses, and no constructor. Also the names that it leaves out."""
    if not issubclass(cls, nn.Module) or type(cls) is not type:
        raise NotCopyable(f"{cls.__name__} is no plain layer")
    namespace: dict[str, Any] = {}
    bases, members = [], []
    for base in cls.__bases__:
        namespace |= {"nn": nn} if base is nn.Module else {base.__name__: base}
        bases.append("nn.Module" if base is nn.Module else base.__name__)
    used = _used_members(cls)
    for name in used:
        member = vars(cls)[name]
        if isinstance(member, bool | int | float | str | None):
            members.append(f"{name} = {member!r}")
            continue
        function = _function_in(member)
        if function is None or unwrapped(function).__qualname__ != f"{cls.__qualname__}.{name}":
            raise NotCopyable(f"{cls.__name__}.{name} was not written in its class")
        copied = copy_of_function(function)
        kind = next((k.__name__ for k in _DECORATORS_OF_MEMBERS if isinstance(member, k)), None)
        members.append(f"@{kind}\n" * bool(kind) + copied.source)
        namespace = copied.namespace | namespace
    body = textwrap.indent("\n\n".join(members) or "pass", "    ")
    source = f"class {cls.__name__}({', '.join(bases)}):\n{body}"
    left_out = {name for name in vars(cls) if name not in used and not name.startswith("__")}
    return Definition(cls.__name__, source, namespace, False), left_out


def refuse_patched(cls: type) -> None:
    """A worker that imports the class gets the library's own `forward`."""
    forward = _function_in(vars(cls).get("forward"))
    if forward and package_of(forward) not in (package_of(cls), "torch"):
        raise UsageError(
            f"{cls.__name__}.forward has been replaced by {unwrapped(forward).__qualname__}, which "
            "a worker would not see. Capture the module before its library is patched."
        )


def maths_of(things: Iterable[Any]) -> str:
    """Of imported layers and functions, and of the helpers that they use. Not PyTorch's."""
    waiting, shown = list(dict.fromkeys(things)), list[str]()
    for thing in waiting:
        if package_of(thing) == "torch":
            continue
        try:
            text, helpers = _shown(thing)
        except UsageError:  # it runs all the same
            continue
        if text and sum(map(len, shown)) + len(text) <= _SHOWN_CHARS:
            shown.append(text)
            waiting += [each for each in dict.fromkeys(helpers) if each not in waiting]
    return "\n\n".join(shown)


def _shown(thing: Any) -> tuple[str, list[Any]]:
    is_class = isinstance(thing, type)
    members = [vars(thing)[n] for n in _reached(thing, ["forward"])] if is_class else [thing]
    texts, helpers = [], list[Any]()
    for function in filter(None, map(_function_in, members)):
        found = find_definition(inner := unwrapped(function))
        node = _trimmed(found)
        helpers += _helpers(node, found, inner)
        if function is inner or is_mere_tag(function):
            node.decorator_list = []
        texts.append(ast.unparse(node))
    text = "\n\n".join(texts)
    if is_class and text:
        bases = ", ".join(base.__name__ for base in thing.__bases__)
        text = f"class {thing.__name__}({bases}):\n{textwrap.indent(text, '    ')}"
    return text, helpers


def _helpers(node: ast.FunctionDef, found: Definition, user: FunctionType) -> Iterator[Any]:
    """Of the same package. One from another file must work on tensors, unlike a logger."""
    for each in (each for statement in node.body for each in ast.walk(statement)):
        match each:
            case ast.Attribute(ast.Name(name), attribute):
                holder = found.namespace.get(name)
                used = vars(holder).get(attribute) if inspect.ismodule(holder) else None
            case ast.Name(name):
                used = found.namespace.get(name)
            case _:
                continue
        inner = unwrapped(used)
        if inspect.isfunction(inner) and package_of(inner) == package_of(user):
            is_near = inner.__module__ == user.__module__
            if is_near or _may_compute(inner):
                yield used


def _may_compute(function: FunctionType) -> bool:
    """Unlike `is_tracing()` and `warn_once()`."""
    code = function.__code__
    is_question = code.co_name.lstrip("_").startswith(("is_", "raise_", "warn"))
    return bool(code.co_argcount) and not is_question


def _used_members(cls: type) -> list[str]:
    """`forward`, what Python and PyTorch call by themselves, and what those may reach."""
    special = (name for name in vars(cls) if name.startswith("__") or hasattr(nn.Module, name))
    called = [name for name in special if name not in _NOT_CALLED and _function_in(vars(cls)[name])]
    return _reached(cls, ["forward", *called])


def _reached(cls: type, names: list[str]) -> list[str]:
    """Its own members among these, and among the names in their code."""
    for name in names:
        for owner in (each for each in cls.__mro__ if each is not nn.Module):
            if function := _function_in(vars(owner).get(name)):
                names += [each for each in _names_in(unwrapped(function)) if each not in names]
    return [name for name in vars(cls) if name in names and name not in ("__class__", "__doc__")]


def _names_in(function: Any) -> list[str]:
    codes = [function.__code__]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    return list(dict.fromkeys(name for code in codes for name in code.co_names))


def _function_in(member: Any) -> Any:
    if isinstance(member, _DECORATORS_OF_MEMBERS):
        member = member.fget if isinstance(member, property) else member.__func__
    return member if inspect.isfunction(unwrapped(member)) else None


def _trimmed(found: Definition) -> ast.FunctionDef:
    """Without its annotations, which name the library's types, and with one paragraph of docs."""

    class Trimmer(ast.NodeTransformer):
        def visit_arg(self, node: ast.arg) -> ast.arg:
            return ast.arg(node.arg)

        def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
            return ast.Assign([node.target], node.value, lineno=0) if node.value else ast.Pass()

        def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
            node.returns = None
            if docs := ast.get_docstring(node):
                node.body[0] = ast.Expr(ast.Constant(" ".join(docs.split("\n\n")[0].split())))
            return self.generic_visit(node)

    node = Trimmer().visit(ast.parse(found.source).body[0])
    if not isinstance(node, ast.FunctionDef):
        raise NotCopyable("it is a lambda")
    return node


def _is_pytorchs(decorator: ast.expr, found: Definition) -> bool:
    """Such as `torch.no_grad()`."""
    value = found.namespace.get(ast.unparse(decorator).partition("(")[0].partition(".")[0])
    return getattr(value, "__name__", "") == "torch"
