"""A sweep's TOML file, as a record. docs/sweeps.md describes each key."""

import re
from typing import Annotated, Any, Literal, cast

from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    create_model,
    field_validator,
)

from kettle.agent.model import ModelAccess
from kettle.agent.plan import Plan
from kettle.backends.table import BackendName
from kettle.problems.selection import Numbers, Selection
from kettle.records.base import Record
from kettle.records.events import Budget
from kettle.records.job import Placement, Settings
from kettle.records.options import declared

MAX_EPISODES = 200_000


def _variable_name(text: str) -> str:
    # Keys hold a long run of letters and digits, and later messages would print this one.
    if not text.isidentifier() or re.search(r"[^_]{20}", text):
        raise ValueError("must name an environment variable, such as MY_KEY, not hold a key")
    return text


def _plain(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise ValueError("must be one line of text, and not empty")
    return text


KeyVariable = Annotated[str, AfterValidator(_variable_name)]
Text = Annotated[str, AfterValidator(_plain)]
Concurrency = Annotated[int, Field(ge=1, le=4096)]


class ProblemsEntry(Selection):
    path: Text
    skip_ids: Numbers = ()
    start_from: Text | None = None
    source_gpu: Text | None = None


class ModelEntry(ModelAccess):
    model: Text
    name: Text | None = None
    request_timeout_s: PositiveFloat | None = None
    concurrency: Concurrency | None = None
    requests_per_minute: PositiveFloat | None = None
    tokens_per_minute: PositiveFloat | None = None

    _one_line = field_validator("deployment", "base_url", "api_version")(_plain)
    _no_key = field_validator("key_variable")(_variable_name)

    @property
    def label(self) -> str:
        return self.name or self.model


# A plan's own settings stand at the top of the file, but for the two that are sides of the grid.
PLAN_KEYS: dict[str, Any] = {
    key: (setting.annotation, setting.field.default)
    for key, setting in declared(Plan).items()
    if setting.path == (key,) and key not in ("backend", "tools")
}
_PlanKeys: Any = cast(Any, create_model("_PlanKeys", __base__=Record, **PLAN_KEYS))


class SweepConfig(Placement, _PlanKeys):  # type: ignore[misc]
    format_version: Literal[1] = 1
    out: Text | None = None
    backends: tuple[BackendName, ...] = ()
    tools: Annotated[tuple[Text, ...], Field(min_length=1)] = ("default",)
    samples: Annotated[int, Field(ge=1, le=MAX_EPISODES)] = 1
    concurrency: Concurrency = 16
    max_total_tokens: PositiveInt | None = None
    max_total_cost_usd: PositiveFloat | None = None
    settings: Settings = Settings()
    budget: Budget = Budget()
    problems: Annotated[tuple[ProblemsEntry, ...], Field(min_length=1)]
    models: Annotated[tuple[ModelEntry, ...], Field(min_length=1)]


def as_key(name: str, value: str) -> str:
    if key := {"backend": "backends", "tools": "tools"}.get(name):  # these take lists
        return f'{key} = ["{value}"]'
    return f'{name} = "{value}"' if value else name
