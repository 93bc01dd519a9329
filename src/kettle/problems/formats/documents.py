"""Reading the JSON and YAML files of other benchmarks, with errors that name the file."""

import json
from collections.abc import Mapping
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from kettle.common.errors import UsageError
from kettle.records.base import explain

_MOST_YAML_CHARS = 100_000
_MOST_ALIASES = 16  # each can double what a short text stands for


class Document(BaseModel):
    """Keys that kettle has no use for are passed over, as the benchmarks' own readers do."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


D = TypeVar("D", bound=Document)


def load_json(text: str, name: str, first_line: int = 1) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = error.lineno + first_line - 1
        raise UsageError(f"{name}, line {line}: this is not valid JSON ({error.msg}).") from None
    except (ValueError, RecursionError):
        raise UsageError(f"{name} is nested too deeply, or has too long a number.") from None


def load_yaml(text: str, name: str) -> object:
    import yaml  # slow, and most commands read none

    if len(text) > _MOST_YAML_CHARS:
        raise UsageError(f"{name} is longer than the limit of {_MOST_YAML_CHARS:,} characters.")
    try:
        if sum(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)) > _MOST_ALIASES:
            raise UsageError(f"{name} has more than {_MOST_ALIASES} aliases.")
        return yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{name}{line}: this is not valid YAML ({error.problem}).") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not valid YAML: {str(error)[:200]}") from None


def validated(kind: type[D], data: object, name: str) -> D:
    if not isinstance(data, dict):
        raise UsageError(f"{name}: it should hold names with values, and is empty or another kind.")
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        raise UsageError(f"{name}: {explain(error)}.") from None


def spelled(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())
