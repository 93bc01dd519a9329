"""Reading a TOML file into a record. Each error names its line, its key and the nearest name."""

import bisect
import difflib
import json
import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from kettle.common.errors import UsageError
from kettle.problems.source import read_text
from kettle.records.base import R, what_is_wrong
from kettle.search.terms import Place

LIMIT_BYTES = 256 * 1024
MAX_ERRORS = 5
MAX_VALUE_LINES = 40  # of one value; past that, an error goes without its line number
_KINDS = {
    "too_short": "a list of at least one",
    "tuple_type": "a list, in [brackets]",
    "model_type": "a table",
    "dict_type": "a table",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": 'text, in "quotes"',
    "bool_type": "true or false",
}


class TomlFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        text = read_text(path, LIMIT_BYTES)
        self._lines = text.split("\n")
        try:
            self.data = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} is not valid TOML: {error}.") from None

    def parse(self, record_type: type[R]) -> R:
        try:
            # By way of JSON, where strict mode takes a list for a tuple but not "3" for 3.
            return record_type.model_validate_json(json.dumps(self.data, default=str), strict=True)
        except ValidationError as error:
            # A list counts as too short if its entries are bad, which is said already.
            errors = [e for e in error.errors() if e["type"] != "too_short" or not e["input"]]
            # A misspelt key also makes one missing, and the misspelling is the better news.
            errors.sort(key=lambda e: e["type"] != "extra_forbidden")
        except RecursionError:
            raise UsageError(f"{self.path} nests its tables too deeply.") from None
        shown = [self.say(e["loc"], _explain(record_type, e)) for e in errors[:MAX_ERRORS]]
        raise UsageError("\n".join(shown))

    def say(self, place: Place, message: str) -> str:
        line = self._line_of(place)
        where = f"{self.path}, line {line}" if line else str(self.path)
        return f"{where}: {key_name(place)}: {message}" if place else f"{where}: {message}"

    @contextmanager
    def at(self, *place: str | int) -> Iterator[None]:
        """Give its place to a `UsageError` about a value."""
        try:
            yield
        except UsageError as error:
            raise UsageError(self.say(place, str(error))) from None

    def _line_of(self, place: Place) -> int | None:
        """tomllib keeps no positions, so find the shortest start of the file that has the key."""
        while place and not _holds(self.data, place):
            place = place[:-1]

        def is_reached(count: int) -> bool:
            for end in range(count, count + MAX_VALUE_LINES):
                with suppress(tomllib.TOMLDecodeError):
                    return _holds(tomllib.loads("\n".join(self._lines[:end])), place)
            raise LookupError

        try:
            return bisect.bisect_left(range(len(self._lines) + 1), True, key=is_reached)
        except LookupError:
            return None


def key_name(place: Place) -> str:
    """Such as `models[2].prices.input`. Entries count from 1."""
    return "".join(f"[{p + 1}]" if isinstance(p, int) else f".{p[:60]}" for p in place)[1:]


def suggest(name: str, choices: Collection[str]) -> str:
    if nearest := difflib.get_close_matches(name[:100].lower(), choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(choices)}."


def _holds(data: Any, place: Place) -> bool:
    try:
        for part in place:
            data = data[part]
    except (LookupError, TypeError):
        return False
    return True


def _explain(root: type[BaseModel], error: ErrorDetails) -> str:
    """Text values are left out, since a misplaced one may be an API key."""
    kind, place = error["type"], error["loc"]
    if kind == "extra_forbidden":
        return f"Unknown key. {_nearest_key(root, place)}"
    if kind == "missing":
        return "This key is required."
    if kind == "literal_error":
        choices = [str(choice) for choice in get_args(_type_at(root, place))]
        return f"Unknown value. {suggest(str(error['input']), choices)}"
    if kind in _KINDS:
        return f"This must be {_KINDS[kind]}."
    return f"This {what_is_wrong(error)}."


def _nearest_key(root: type[BaseModel], place: Place) -> str:
    """A key in the wrong table is as likely as a misspelt one."""
    name = str(place[-1])
    homes = {"at the top, before any table": root} | {
        f"under {key}": _type_at(root, (key,)) for key in root.model_fields
    }
    for home, table in homes.items():
        if name in getattr(table, "model_fields", ()):
            return f"It belongs {home}."
    return suggest(name, _type_at(root, place[:-1]).model_fields)


def _type_at(root: type[BaseModel], place: Place) -> Any:
    """The record or the Literal at a place, taken out of any tuple or union."""
    found: Any = root
    for key in place:
        if isinstance(key, str):
            found = found.model_fields[key].annotation
            while get_origin(found) not in (None, Literal):
                found = get_args(found)[0]
    return found
