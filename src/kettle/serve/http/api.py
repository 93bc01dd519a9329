"""What the HTTP service takes and answers, and its OpenAPI description."""

from typing import Annotated, Any, Literal, get_origin

from pydantic import Field, PositiveFloat, create_model
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from kettle.records.base import Record
from kettle.records.job import MIB, Settings
from kettle.records.options import Setting, declared
from kettle.records.result import Result

BODY_BYTES = 32 * MIB
UPLOAD_BYTES = 4 * BODY_BYTES  # of all the bodies that are arriving
EVALUATE, BATCH, HEALTH, OPENAPI = "/v1/evaluate", "/v1/batch", "/health", "/openapi.json"

_Names = tuple[Annotated[str, Field(max_length=200)], ...]


def _field(setting: Setting) -> tuple[Any, Any]:
    """Optional, and bounded where the setting is a list."""
    kind = setting.field.annotation
    bound: dict[str, Any] = {"max_length": 16} if get_origin(kind) is tuple else {}
    kind = _Names if kind == tuple[str, ...] else setting.annotation
    return kind | None, Field(None, description=setting.meaning, **bound)


CHOICES: dict[str, Any] = {
    each.path[0]: _field(each) for each in declared(Settings).values() if each.option.http
}
_Choices = create_model("_Choices", __base__=Record, **CHOICES)


class EvaluationRequest(_Choices):
    """A setting that is left out is the server's."""

    problem: str = Field(description="A problem's text, or a built-in name.")
    solution: str = Field(description="Its text, without a fence or in one.")
    timeout_s: PositiveFloat | None = Field(None, description="At most the server's --timeout.")


class Batch(Record):
    evaluations: tuple[EvaluationRequest, ...]


class Results(Record):
    """In the order of the batch, all from one kind of device."""

    results: tuple[Result, ...]


class Health(Record):
    status: Literal["ok"] = "ok"
    devices: dict[str, int] = Field(description="Evaluations at a time, by the device's name.")
    pending: int = Field(description="Evaluations that run or wait.")
    max_pending: int


class Error(Record):
    error: str


_ALWAYS = {
    401: "The token is missing or wrong.",
    403: "The request came from a web page.",
    503: "There is no device, or the server is stopping.",
}
_WITH_BODY = {
    400: "The body is not valid.",
    408: "The body arrived too slowly.",
    413: "The body, a source or the batch is too large.",
    415: "The body is not declared as application/json.",
    429: "The queue or the memory for uploads is full. Try again after Retry-After seconds.",
}


def describe_api(needs_token: bool) -> dict[str, Any]:
    modes: dict[type[Record], JsonSchemaMode] = {
        **dict.fromkeys((EvaluationRequest, Batch), "validation"),
        **dict.fromkeys((Result, Results, Health, Error), "serialization"),
    }
    references, schemas = models_json_schema(
        list(modes.items()), ref_template="#/components/schemas/{model}"
    )

    def content(record: type[Record]) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": references[record, modes[record]]}}}

    def operation(
        name: str, summary: str, answer: type[Record], body: type[Record] | None = None
    ) -> dict[str, Any]:
        errors = sorted((_ALWAYS | _WITH_BODY if body else _ALWAYS).items())
        return {
            "operationId": name,
            "summary": summary,
            **({"requestBody": {"required": True, **content(body)}} if body else {}),
            "responses": {
                "200": {"description": "Done.", **content(answer)},
                **{str(code): {"description": text, **content(Error)} for code, text in errors},
            },
        }

    return {
        "openapi": "3.1.0",
        "info": {
            "title": "kettle",
            "version": "1",
            "description": "Grades kernels. Every verdict, a failing one too, has status 200.",
        },
        "paths": {
            EVALUATE: {
                "post": operation("evaluate", "Grade one solution.", Result, EvaluationRequest)
            },
            BATCH: {"post": operation("batch", "Grade several solutions.", Results, Batch)},
            HEALTH: {"get": operation("health", "The devices and the queue.", Health)},
        },
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}] if needs_token else [],
    }
