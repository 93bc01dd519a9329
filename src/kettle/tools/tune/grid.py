"""The combinations of values to try."""

import math
import random
import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from kettle.records.base import Record
from kettle.tools.arguments import BadArguments
from kettle.tools.phrases import clip
from kettle.tools.tune.constants import Constants

MAX_VARIANTS = 64
MAX_NAMES = 8
MAX_VALUES = 32
_MOST_LISTED = 40


def _as_text(value: object) -> object:
    """Models write numbers and flags bare, whatever the schema says."""
    return str(value) if isinstance(value, int | float) else value


def _one_value(value: str) -> str:
    if not re.fullmatch(r"[\w.:+\-*/<>() ]{1,40}", value := value.strip(" \"'")):
        raise ValueError("must be a number, a name or a short sum, such as 128 or tl.float32")
    return value


Value = Annotated[str, BeforeValidator(_as_text), AfterValidator(_one_value)]


class Choice(Record):
    name: str
    values: tuple[Value, ...] = Field(min_length=1, max_length=MAX_VALUES)


def list_constants(constants: Constants) -> str:
    if not constants.places:
        return (
            "The solution has no constants: assign them at its top level, or define them by "
            "#define or constexpr"
        )
    names = list(constants.places)
    shown = [clip(f"{name} = {constants.values_of(name)[0]}", 60) for name in names[:_MOST_LISTED]]
    more = f", and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
    return f"The solution's constants are {', '.join(shown)}{more}"


def combinations(
    constants: Constants, choices: Sequence[Choice]
) -> tuple[list[dict[str, str]], int]:
    """Those to try, and how many there are. Of too many, the same sample each time."""
    grid: dict[str, list[str]] = {}
    for choice in choices:
        _require_one(constants, choice.name)
        grid[choice.name] = list(dict.fromkeys([*grid.get(choice.name, ()), *choice.values]))
    total = math.prod(map(len, grid.values()))
    numbers = sorted(random.Random(0).sample(range(total), min(total, MAX_VARIANTS)))
    return [_combination(grid, number) for number in numbers], total


def _require_one(constants: Constants, name: str) -> None:
    if name not in constants.places:
        raise BadArguments(f"there is no constant {name[:60]!r}. {list_constants(constants)}")
    if len(constants.values_of(name)) > 1:
        lines = ", ".join(map(str, constants.lines_of(name)[:_MOST_LISTED]))
        raise BadArguments(f"{name} has different values at lines {lines}, so rename one of them")


def _combination(grid: dict[str, list[str]], number: int) -> dict[str, str]:
    chosen = {}
    for name, values in reversed(grid.items()):
        number, index = divmod(number, len(values))
        chosen[name] = values[index]
    return dict(reversed(chosen.items()))
