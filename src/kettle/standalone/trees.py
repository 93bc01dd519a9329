"""Arguments and outputs as JSON. kettle records the original with these, so both sides agree."""

import dataclasses
import enum
import hashlib
import inspect
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Json = Any
Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

MISSING = "<missing>"


def constant(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that its imports take."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def outline(value: Any, tensors: list[Tensor]) -> Json:
    """The structure and plain values of arguments or outputs. Its tensors are appended."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return ["tensor"]
    if (parts := parts_of(value)) is None:
        return plain(value)
    kind, keys, items = parts
    return [kind, keys, [outline(item, tensors) for item in items]]


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    tensors: list[Tensor] = []
    for value in values:
        outline(value, tensors)
    return tensors


def with_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    """A copy that holds these in place of its own."""
    if isinstance(value, Tensor):
        return next(tensors)
    if (parts := parts_of(value)) is None:
        return value
    items = [with_tensors(item, tensors) for item in parts[2]]
    return _assemble(parts[0], parts[1], items, type(value))


def parts_of(value: Any) -> tuple[str, list[Any], list[Any]] | None:
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return f"class {class_name(value)}", list(value._fields), list(value)
    if isinstance(value, (list, tuple)):
        return "list" if isinstance(value, list) else "tuple", [], list(value)
    if hasattr(type(value), "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        names += [name for name in getattr(value, "__dict__", {}) if name not in names]
        return f"class {class_name(value)}", names, [getattr(value, name) for name in names]
    if isinstance(value, dict):
        return "dict", list(value.keys()), list(value.values())
    return None


def build(node: Json, tensors: Iterator[Tensor], classes: Mapping[str, type]) -> Any:
    """The inverse of `outline`."""
    if node[0] == "tensor":
        return next(tensors)
    if len(node) == 3:
        items = [build(item, tensors, classes) for item in node[2]]
        return _assemble(node[0], node[1], items, classes.get(node[0]))
    if node[0] == "dtype":
        return getattr(torch, node[1])
    return float(node[1]) if node[0] == "float" else node[1]


def shaped(node: Json, value: Any, classes: Mapping[str, type]) -> Any:
    """A kernel may give a dict for the original's dataclass, or a list for its tuple."""
    if len(node) != 3:
        return value
    if not isinstance(value, (list, tuple)):
        fields = value if isinstance(value, dict) else {k: getattr(value, k, None) for k in node[1]}
        value = [fields.get(key) for key in node[1]]
    items = [shaped(part, item, classes) for part, item in zip(node[2], value, strict=True)]
    return _assemble(node[0], node[1], items, classes.get(node[0]))


def _assemble(kind: str, keys: Sequence[Any], items: list[Any], cls: Any) -> Any:
    if kind in ("list", "tuple"):
        return items if kind == "list" else tuple(items)
    if kind == "dict":
        return dict(zip(keys, items, strict=True))
    if issubclass(cls, tuple):
        return cls(*items)
    if issubclass(cls, dict):  # as transformers' outputs are
        return cls(**dict(zip(keys, items, strict=True)))
    made = object.__new__(cls)  # the values have been through its constructor already
    for key, item in zip(keys, items, strict=True):
        object.__setattr__(made, key, item)
    return made


def classes_of(guard: Json, function: Function) -> dict[str, type]:
    """The dataclasses and named tuples among the arguments and outputs."""
    found = {}
    for name, home in guard["classes"].items():
        near = getattr(inspect.unwrap(function), "__globals__", {}).get(name)
        cls = near or getattr(sys.modules.get(home), name, None)
        found[f"class {name}"] = cls or dataclasses.make_dataclass(name, [])
    return found


def positional_names(function: Function, count: int, *, is_method: bool) -> list[str]:
    """At least `count`; those that `*args` takes are numbered."""
    parameters = list(inspect.signature(function).parameters.values())
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][is_method:]
    return names + [f"input_{index}" for index in range(len(names), count)]


def plain(value: Any) -> Json:
    if value is None or isinstance(value, (bool, str)):
        return ["value", value]
    if isinstance(value, (int, torch.SymInt)):
        return ["int", value if isinstance(value, torch.SymInt) else int(value)]
    if isinstance(value, float):
        return ["float", float(value) if -math.inf < value < math.inf else str(value)]
    if isinstance(value, torch.dtype):
        return ["dtype", dtype_name(value)]
    if hasattr(value, "__dict__") and not isinstance(value, enum.Enum):
        return ["object", class_name(value)]
    if isinstance(value, torch.device):
        return ["other", value.type]
    return ["other", _text(value)]


@constant
def _text(value: Any) -> str:
    text = repr(
        value.tolist() if hasattr(type(value), "tolist") else value
    )  # NumPy would abridge it
    text = re.sub(r" at 0x\w+", "", text)
    return text if len(text) < 100 else hashlib.sha256(text.encode()).hexdigest()[:16]


def class_name(value: Any) -> str:
    name = type(value).__name__
    return "Model" if name == "OriginalModel" else name  # as a captured problem has to call it


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype)[len("torch.") :]


def shown(described: Json) -> str:
    if torch.compiler.is_dynamo_compiling():  # a number that has changed once is a symbol there
        return "something else"
    return text_of(described)


@constant
def text_of(described: Json) -> str:
    return repr(described[1] if len(described) == 2 else described[0])[:80]
