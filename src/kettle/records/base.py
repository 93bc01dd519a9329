"""What every record shares."""

import re
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

_WORDING = {
    "missing": "is missing",
    "extra_forbidden": "is not a known name",
    "tuple_type": "should be a list",
    "too_long": "is too long",
}


class Record(BaseModel):
    """Immutable and strict about its keys. NaN is refused, because JSON would store it as null."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


R = TypeVar("R", bound=Record)


def explain(error: ValidationError, most: int = 1) -> str:
    """Such as "`seed` should be a valid integer". No value is quoted, since one may be a key."""
    faults = error.errors(include_input=False)[:most]
    places = [".".join(map(str, fault["loc"]))[:60] for fault in faults]
    return "; ".join(
        f"{f'`{place}`' if place else 'it'} {what_is_wrong(fault)}"
        for place, fault in zip(places, faults, strict=True)
    )


def what_is_wrong(fault: ErrorDetails) -> str:
    """A sentence without its subject, such as "should be greater than 0"."""
    found = re.fullmatch(
        r"(?:\w+ (?=should)|Value error, (?=must))(.*)", message := fault["msg"][:200]
    )
    return _WORDING.get(fault["type"]) or (found[1] if found else f"is not valid ({message})")
