"""What has been done to a class or a function since its definition, which a copy would miss."""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch

from kettle.authoring.capture.definitions import Definition, literal, unwrapped
from kettle.common.errors import UsageError


def as_it_is_now(thing: Any, found: Definition) -> Definition:
    """Plain attributes get their present values. Any other change is refused."""
    node = ast.parse(found.source).body[0]
    if isinstance(node, ast.FunctionDef):
        _refuse_changed(found.name, thing, node, found)
        texts = {name: literal(value) for name, value in _set_on(thing).items()}
        lines = (f"{node.name}.{name} = {text}" for name, text in texts.items() if text)
        return replace(found, source="\n".join([found.source, *lines]))
    if not isinstance(node, ast.ClassDef):
        return found
    for method in {n.name: n for n in node.body if isinstance(n, ast.FunctionDef)}.values():
        if method.name in vars(thing) and method.name != "__init__":  # no problem calls that
            _refuse_changed(f"{found.name}.{method.name}", vars(thing)[method.name], method, found)
    return replace(found, source="\n".join([found.source, *_assignments(thing, node)]))


def attributes_to_save(thing: Any) -> dict[str, object]:
    """Those that are no literals, and that its source may not give it."""
    held = {name: value for name, value in _set_on(thing).items() if not literal(value)}
    if isinstance(thing, type):
        is_data = {
            name: type(value) in (dict, list, set, torch.Tensor) for name, value in held.items()
        }
        return {name: held[name] for name in held if is_data[name] and not name.startswith("_")}
    is_wrapper = thing is not unwrapped(thing)  # its decorator runs again, and adds such methods
    return {name: value for name, value in held.items() if not (is_wrapper and callable(value))}


def _set_on(thing: Any) -> dict[str, object]:
    found = vars(thing).items() if isinstance(thing, type | FunctionType) else ()
    return {name: value for name, value in found if not name.startswith(("__", "_torch"))}


def _assignments(cls: Any, node: ast.ClassDef) -> Iterator[str]:
    written = {
        ast.unparse(target): each.value and ast.unparse(each.value)
        for each in node.body
        if isinstance(each, ast.Assign | ast.AnnAssign)
        for target in (each.targets if isinstance(each, ast.Assign) else [each.target])
    }
    defined = {getattr(each, "name", None) for each in ast.walk(node)} | written.keys()
    for name, value in vars(cls).items():
        if name.startswith("_") and name not in written:  # as Python and decorators add them
            continue
        if (text := literal(value)) and text != written.get(name):
            yield f"{node.name}.{name} = {text}"
        elif callable(value) and name not in defined and hasattr(super(cls, cls), name):
            raise _changed(f"{node.name}.{name}", "has been set")


def _refuse_changed(name: str, value: Any, node: ast.FunctionDef, found: Definition) -> None:
    function = unwrapped(value)
    if not inspect.isfunction(function):
        return
    if not node.decorator_list:
        # PyTorch's wrappers, such as that of torch.compile, compute the same.
        home = getattr(value, "__globals__", {}).get("__name__", "torch")
        is_other = value is not function or not function.__code__.co_qualname.endswith(name)
        if is_other and home.partition(".")[0] != "torch":
            raise _changed(name, "has been replaced or wrapped")
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    written = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
    for default, expression in zip(defaults, written, strict=False):
        is_global = isinstance(expression, ast.Name) and expression.id in found.namespace
        if is_global and literal(default) != literal(found.namespace[ast.unparse(expression)]):
            raise _changed(name, "has had the global behind a default changed")


def _changed(name: str, how: str) -> UsageError:
    return UsageError(
        f"{name} {how} since it was defined, so a copy of its source would compute something "
        "else. Make that change in the source."
    )
