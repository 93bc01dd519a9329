"""A setting is declared once, as a field with an `Option`. Each view is derived from that."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, get_args

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import from_json

from kettle.common.errors import UsageError, spell
from kettle.records.base import Record, what_is_wrong

T = TypeVar("T")


@dataclass(frozen=True)
class Option:
    """Offers a field in the CLI and in Python. TOML and HTTP use the field's own name."""

    help: str
    metavar: str = "N"
    alias: str | None = None  # the keyword and the flag, where they are not the field's name
    flag: str | None = None  # where it is not the keyword
    default: str | None = None  # for the help, where the value would not tell
    read: Callable[[Any], Any] = lambda value: value  # from what a user types or passes
    repeats: bool = False  # the flag may be given several times
    required: bool = False
    http: bool = False  # a client of `kettle serve` may choose it, and not only its owner


@dataclass(frozen=True)
class Setting:
    path: tuple[str, ...]  # of fields, from the record that was asked about
    field: FieldInfo
    option: Option

    @property
    def annotation(self) -> Any:
        return Annotated[self.field.annotation, *self.field.metadata]

    @property
    def meaning(self) -> str:
        """The help of a switch that is on is that of its --no- flag."""
        return "If false: " * (self.field.default is True) + self.option.help

    @property
    def shown_default(self) -> str | None:
        default = self.field.default
        return self.option.default or (str(default) if type(default) in (str, int, float) else None)


def declared(owner: type) -> dict[str, Setting]:
    """The settings of a record or dataclass and of the records in it, by their keywords."""
    settings = {}
    for name, field in _fields(owner).items():
        for option in field.metadata:
            if isinstance(option, Option):
                settings[option.alias or name] = Setting((name,), field, option)
        for keyword, inner in declared(part).items() if (part := _record_in(field)) else ():
            settings[keyword] = dataclasses.replace(inner, path=(name, *inner.path))
    return settings


def documents(*owners: type, fixed: Collection[str] = ()) -> Callable[[T], T]:
    """Lists the keywords that `**settings` stands for, at the end of a docstring."""

    def decorate(target: T) -> T:
        lines = [
            f"{keyword}: {each.meaning}"
            + (f" Default: {each.shown_default}." if each.shown_default else "")
            for owner in owners
            for keyword, each in declared(owner).items()
            if each.path[0] not in fixed
        ]
        target.__doc__ = "\n    ".join([inspect.getdoc(target) or "", *lines])
        return target

    return decorate


def build(owner: type[T], given: Mapping[str, Any], **fixed: object) -> T:
    """From a user's keywords, in which None is the default. The fields in `fixed` take none."""
    offered = {key: each for key, each in declared(owner).items() if each.path[0] not in fixed}
    refuse_unknown(given, offered)
    values: dict[str, Any] = dict(fixed)
    for keyword, setting in offered.items():
        if given.get(keyword) is None:
            continue
        table = values
        for name in setting.path[:-1]:
            table = table.setdefault(name, {})
        try:
            table[setting.path[-1]] = setting.option.read(given[keyword])
        except (ValueError, TypeError) as error:
            raise UsageError(f"Bad {spell(setting.option.flag or keyword)}: {error}.") from None
    try:
        return TypeAdapter(owner).validate_python(values)
    except ValidationError as error:
        fault = error.errors()[0]
    path = tuple(part for part in fault["loc"] if isinstance(part, str))
    typed = {each.path: key for key, each in offered.items() if given.get(key) is not None}
    name = typed.get(path, path[-1])
    if fault["type"] == "missing":
        raise UsageError(f"{'.'.join(map(str, fault['loc']))} is missing.")
    if fault["type"] == "extra_forbidden":
        parent = next(each for each in offered.values() if each.path == fault["loc"][:-1])
        known = ", ".join(_fields(_record_in(parent.field)))
        raise UsageError(f"Unknown name {name!r}. Choose from: {known}.")
    raise UsageError(f"Bad value {fault['input']!r} for {name}: it {what_is_wrong(fault)}.")


def refuse_unknown(given: Mapping[str, object], offered: Mapping[str, Setting]) -> None:
    if unknown := sorted(given.keys() - offered.keys(), key=str):
        raise UsageError(f"Unknown setting {unknown[0]!r}. Choose from: {', '.join(offered)}.")


def choices(literal: Any, separator: str = "|") -> str:
    return separator.join(get_args(literal))


def read_names(names: str | Iterable[str]) -> tuple[str, ...]:
    if isinstance(names, str):
        return tuple(name.strip() for name in names.split(",") if name.strip())
    if not isinstance(names, Iterable):
        raise TypeError(f"it takes a name or a list of names, not {names!r}")
    return tuple(names)


def read_pairs(pairs: str | list[str] | Mapping[str, object] | Record) -> dict[str, object]:
    if isinstance(pairs, Mapping | Record):
        return dict(pairs)
    if not isinstance(pairs, str | list):
        raise TypeError(f"it takes a dict, not {pairs!r}")
    entries = [str(entry).partition("=") for entry in read_names(pairs)]
    if bad := [name for name, equals, _ in entries if not equals]:
        raise ValueError(f"it takes NAME=VALUE, not {bad[0]!r}")
    return {name.strip(): value.strip() for name, _, value in entries}


def read_json(value: object) -> object:
    if isinstance(value, str):
        value = from_json(value.strip() or "{}", allow_inf_nan=False)
    if not isinstance(value, Mapping):
        raise ValueError('it takes a JSON object, such as {"top_k": 20}')
    return value


def _fields(owner: Any) -> dict[str, FieldInfo]:
    if not dataclasses.is_dataclass(owner):
        return dict(owner.model_fields)
    fields = dataclasses.fields(owner)
    return {f.name: FieldInfo.from_annotated_attribute(f.type, f) for f in fields}  # type: ignore[arg-type]


def _record_in(field: FieldInfo) -> type[Record] | None:
    kinds = get_args(field.annotation) or [field.annotation]
    return next((k for k in kinds if isinstance(k, type) and issubclass(k, Record)), None)
