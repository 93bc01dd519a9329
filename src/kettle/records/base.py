"""What every record shares."""

from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from kettle.common.errors import UsageError


class Record(BaseModel):
    """Immutable and strict about its keys. NaN is refused, because JSON would store it as null."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


R = TypeVar("R", bound=Record)


def parse_user_input(record_type: type[R], /, **values: object) -> R:
    """Make a record from a user's values; a bad one is a `UsageError` that names it."""
    try:
        return record_type.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        name = first["loc"][0]
        if first["type"] == "extra_forbidden":
            known = ", ".join(record_type.model_fields)
            raise UsageError(f"Unknown name {name!r}. Choose from: {known}.") from None
        raise UsageError(f"Bad value {first['input']!r} for {name}: {first['msg']}.") from None
