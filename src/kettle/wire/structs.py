"""Dataclasses and named tuples, which cross to a process that may lack their class."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field

from kettle.records.base import Record

_LONGEST_NAME = 500

Name = Annotated[str, Field(max_length=_LONGEST_NAME)]


class Struct(Record):
    module: Name
    name: Name  # qualified
    fields: tuple[str, ...]


def struct_of(item: object, fields: Sequence[str]) -> Struct:
    module, name = type(item).__module__, type(item).__qualname__
    return Struct(module=module[:_LONGEST_NAME], name=name[:_LONGEST_NAME], fields=tuple(fields))


def attributes_of(item: Any, *, declared_only: bool) -> dict[str, object]:
    """Of a dataclass, whose `__post_init__` may have set more than its fields."""
    names = (field.name for field in dataclasses.fields(item))
    declared = {name: getattr(item, name) for name in names if hasattr(item, name)}
    return declared if declared_only else declared | getattr(item, "__dict__", {})


def as_named_tuple(struct: Struct, items: Sequence[object]) -> object:
    kind = _class_here(struct)
    if not (kind and issubclass(kind, tuple) and getattr(kind, "_fields", ()) == struct.fields):
        kind = _stand_in(struct.name, struct.fields, is_tuple=True)
    return tuple.__new__(kind, items)


def as_dataclass(struct: Struct, items: Mapping[Any, object]) -> object:
    """No constructor runs: the values have been through one already."""
    kind = _class_here(struct)
    if not dataclasses.is_dataclass(kind) or not _has_room(kind, struct.fields):
        kind = _stand_in(struct.name, struct.fields, is_tuple=False)
    made: object = object.__new__(kind)
    for name, item in items.items():
        object.__setattr__(made, name, item)
    return made


def _has_room(kind: Any, fields: Sequence[str]) -> bool:
    return bool(kind.__dictoffset__) or all(hasattr(kind, name) for name in fields)


def _class_here(struct: Struct) -> Any:
    """Nothing is imported. A solution never has the problem, but may copy a class from it."""
    found: Any = sys.modules.get(struct.module) or sys.modules.get("solution")
    for part in struct.name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


@functools.cache
def _stand_in(name: str, fields: tuple[str, ...], *, is_tuple: bool) -> Any:
    name = name.rpartition(".")[2]
    if is_tuple:
        return collections.namedtuple(name, fields, rename=True)
    return dataclasses.make_dataclass(name, fields)
