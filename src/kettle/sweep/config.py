"""A sweep's TOML file, as a record. docs/sweeps.md describes each key."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PlainValidator, PositiveFloat, PositiveInt

from kettle.backends.table import BackendName
from kettle.records.base import Record
from kettle.records.events import Budget, ModelOptions, Prices
from kettle.records.job import Settings

MAX_EPISODES = 200_000


def _numbers(value: object) -> range:
    found = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", str(value))
    if not found or int(found[1]) > int(found[2] or found[1]):
        raise ValueError('This must be a number, or a range such as "4-7"')
    return range(int(found[1]), int(found[2] or found[1]) + 1)


def _variable_name(text: str) -> str:
    # Keys hold a long run of letters and digits, and later messages would print this one.
    if not text.isidentifier() or re.search(r"[^_]{20}", text):
        raise ValueError("This must name an environment variable, such as MY_KEY, not hold a key")
    return text


def _plain(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise ValueError("This must be one line of text, and not empty")
    return text


Numbers = tuple[Annotated[range, PlainValidator(_numbers)], ...]
KeyVariable = Annotated[str, AfterValidator(_variable_name)]
Text = Annotated[str, AfterValidator(_plain)]
Concurrency = Annotated[int, Field(ge=1, le=4096)]


class ProblemsEntry(Record):
    path: Text
    levels: Numbers = ()
    variant: Text | None = None
    ids: Numbers = ()
    skip_ids: Numbers = ()
    start_from: Text | None = None
    source_gpu: Text | None = None


class ModelEntry(ModelOptions):
    model: Text
    name: Text | None = None
    deployment: Text | None = None
    base_url: Text | None = None
    key_variable: KeyVariable | None = None
    api_version: Text | None = None
    prices: Prices | None = None
    request_timeout_s: PositiveFloat | None = None
    concurrency: Concurrency | None = None
    requests_per_minute: PositiveFloat | None = None
    tokens_per_minute: PositiveFloat | None = None

    @property
    def label(self) -> str:
        return self.name or self.model


class SweepConfig(Record):
    format_version: Literal[1] = 1
    out: Text | None = None
    backends: tuple[BackendName, ...] = ()
    tools: Annotated[tuple[Text, ...], Field(min_length=1)] = ("default",)
    samples: Annotated[int, Field(ge=1, le=MAX_EPISODES)] = 1
    fallback: bool = True
    hide_speedup: bool = False
    prompts: Text | None = None
    device: Text = "auto"
    scheduler: Text | None = None
    jobs: Annotated[int, Field(ge=1, le=1024)] | None = None
    readable: tuple[Text, ...] = ()
    concurrency: Concurrency = 16
    max_total_tokens: PositiveInt | None = None
    max_total_cost_usd: PositiveFloat | None = None
    settings: Settings = Settings()
    budget: Budget = Budget()
    problems: Annotated[tuple[ProblemsEntry, ...], Field(min_length=1)]
    models: Annotated[tuple[ModelEntry, ...], Field(min_length=1)]


def as_key(name: str, value: str) -> str:
    if name == "backend":
        return f'backends = ["{value}"]'
    return f'{name} = "{value}"' if value else name
