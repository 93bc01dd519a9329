"""The arguments that tools take. Each class is both the JSON Schema and the check."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field, JsonValue, ValidationError
from pydantic_core import from_json

from kettle.common.text import well_formed
from kettle.records.base import R, Record, explain

MAX_FAULTS_NAMED = 4
MAX_EDITS = 100


class BadArguments(ValueError):
    """A call that its author has to mend."""


class NoArguments(Record):
    pass


class Edit(Record):
    search: str = Field(description="Text that occurs exactly once in the file.")
    replace: str


class KernelArguments(Record):
    """A tool's function finds the whole source in `kernel_code`, however the call named it."""

    more_usage: ClassVar[str] = ""  # of a subclass's own arguments

    kernel_code: str = Field("", description="The whole Python file of the solution.")
    kernel_id: str = Field("", description="Instead of kernel_code: an earlier kernel, such as k1.")
    edits: tuple[Edit, ...] = Field(
        (), max_length=MAX_EDITS, description="Changes to that kernel, made in order."
    )

    def needs_kernel(self) -> bool:
        return True

    def source(self, kernels: Mapping[str, str]) -> str:
        """Caught here, a slip costs a call and not the one submission."""
        source = self.kernel_code
        if self.kernel_id:
            if source.strip():
                raise BadArguments("`kernel_code` and `kernel_id` are both given")
            if self.kernel_id not in kernels:
                known = ", ".join(list(kernels)[-20:]) or "none yet"
                raise BadArguments(f"there is no kernel {self.kernel_id[:40]!r} (ids: {known})")
            source = kernels[self.kernel_id]
        if not source.strip():
            raise BadArguments("`kernel_code` is missing or empty, and no `kernel_id` is given")
        for number, edit in enumerate(self.edits, start=1):
            first = source.find(edit.search)
            if first < 0:
                raise BadArguments(f"the `search` of edit {number} is not in the file")
            if source.find(edit.search, first + 1) >= 0:
                raise BadArguments(f"the `search` of edit {number} is in the file more than once")
            source = source.replace(edit.search, edit.replace)
        if not source.strip():
            raise BadArguments("the edits leave it empty")
        return source


def json_schema(kind: type[Record]) -> dict[str, JsonValue]:
    """Plain and self-contained, since not every server follows references."""
    whole = kind.model_json_schema()
    definitions = whole.pop("$defs", {})
    whole.pop("description", None)

    def plain(schema: dict[str, Any]) -> dict[str, Any]:
        schema = {**definitions.get(schema.get("$ref", "").rpartition("/")[2], {}), **schema}
        schema = {k: v for k, v in schema.items() if k not in ("$ref", "title", "maxItems")}
        if schema.get("default", True) in ("", [], None):
            del schema["default"]
        if len(options := schema.get("anyOf", ())) == 2 and options[1] == {"type": "null"}:
            schema |= plain(schema.pop("anyOf")[0])
        if "properties" in schema:
            schema["properties"] = {k: plain(v) for k, v in schema["properties"].items()}
        if "items" in schema:
            schema["items"] = plain(schema["items"])
        return schema

    return {"required": [], **plain(whole)}


def parse_arguments(text: str) -> dict[str, Any]:
    """Read arguments as a model wrote them. Some servers send no text for no arguments."""
    try:
        arguments = from_json(well_formed(text.strip()) or "{}", allow_inf_nan=False)
    except ValueError as error:
        raise BadArguments(f"the arguments are not valid JSON ({error})") from error
    if not isinstance(arguments, dict):
        raise BadArguments("the arguments must be a JSON object")
    return arguments


def validate_arguments(kind: type[R], arguments: dict[str, Any]) -> R:
    """Some models write null for each argument that they do not use."""
    try:
        return kind.model_validate({k: v for k, v in arguments.items() if v is not None})
    except ValidationError as error:
        raise BadArguments(explain(error, MAX_FAULTS_NAMED)) from error
