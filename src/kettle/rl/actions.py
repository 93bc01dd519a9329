"""Reading a policy's action: a raw completion, or an assistant's message in the chat format."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import from_json

from kettle.agent.providers.api import as_arguments, well_formed
from kettle.common.errors import UsageError
from kettle.problems.formats.format import MODEL_NEW
from kettle.problems.replies import split_thoughts
from kettle.records.events import Reply, ToolCall, ToolSpec
from kettle.tools.arguments import BadArguments, parse_arguments

Action = str | Mapping[str, Any]

NAME = re.compile(r'"name"\s*:\s*"(\w{1,80})"')
# A tag in a block of code, in quotes, or with no call after it is text.
_OPENING = re.compile(
    r"^```(?:python|py|cpp|cuda)\r?\n(?:(?!```).|(?!))*+```"
    r"""|(?<!['"`])(?P<tag><tool_call>)\s*+(?:(?=\{)|<function=(?P<name>[^<>\n]{0,80})>)""",
    re.MULTILINE | re.DOTALL,
)
# Up to the first tag outside its strings.
_JSON = re.compile(r'(?:"(?:\\.|[^"\\\n]|(?!))*+"|\\.|(?!</?tool_call>)[\s\S]|(?!))*+')
# Nothing in a value is escaped, so only what follows tells its end from the same tag in code.
_PARAMETER = re.compile(
    r"\s*+<parameter=([^<>\n]{1,80})>\n?(.*?)\n?</parameter>(?=\s*+<(?:parameter=|/function>))",
    re.DOTALL,
)
_FUNCTION_END = re.compile(r"\s*+</function>")


def read_action(
    action: Action, turn: int, tools: Sequence[ToolSpec], entry_name: str = MODEL_NEW
) -> Reply:
    """Any text is a reply. A message of the wrong shape is the trainer's slip, and is raised."""
    if isinstance(action, str):
        return _from_text(well_formed(action), turn, tools, entry_name)
    try:
        calls = [
            ToolCall(
                id=call.get("id") or f"call_{turn}_{number}",
                name=well_formed(call["function"]["name"]),
                arguments=well_formed(as_arguments(call["function"].get("arguments"))),
            )
            for number, call in enumerate(action.get("tool_calls") or ())
        ]
        return Reply(
            text=well_formed(action.get("content") or ""),
            reasoning=well_formed(action.get("reasoning_content") or ""),
            calls=tuple(calls),
        )
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UsageError(
            "An action is a completion's text, or a dict with `content` and `tool_calls` "
            f"in the chat format ({type(error).__name__}: {str(error)[:200]})."
        ) from error


def _from_text(completion: str, turn: int, tools: Sequence[ToolSpec], entry_name: str) -> Reply:
    """Inside <tool_call>, Hermes and Qwen 3 write JSON, and later Qwens <function=NAME>."""
    thoughts, answer = split_thoughts(completion, entry_name)
    text, position = answer, 0
    calls: list[ToolCall] = []
    while tools and (opening := _OPENING.search(answer, position)):
        position = opening.end()
        if not opening["tag"]:
            continue
        if not calls:
            text = answer[: opening.start()]
        if (name := opening["name"]) is None:
            written = found[0] if (found := _JSON.match(answer, position)) else ""
            (name, arguments), position = _json_call(written), position + len(written)
        else:
            schema = next((tool.parameters for tool in tools if tool.name == name), {})
            arguments, position = _parameters(answer, position, schema.get("properties", {}))
        calls.append(ToolCall(id=f"call_{turn}_{len(calls)}", name=name, arguments=arguments))
    return Reply(text=text.strip(), reasoning=thoughts, calls=tuple(calls))


def _parameters(answer: str, start: int, schemas: Any) -> tuple[str, int]:
    """The arguments as JSON, and where they end. A broken call must not run with half of them."""
    arguments, position = {}, start
    while found := _PARAMETER.match(answer, position):
        is_text = schemas.get(found[1], {}).get("type", "string") == "string"
        arguments[found[1]], position = found[2] if is_text else _value(found[2]), found.end()
    if end := _FUNCTION_END.match(answer, position):
        return json.dumps(arguments), end.end()
    return f"<function>{answer[start:]}", len(answer)


def _value(written: str) -> object:
    try:
        return from_json(written, allow_inf_nan=False)
    except ValueError:
        return written  # the tool takes Python's True, and says what is wrong with the rest


def _json_call(written: str) -> tuple[str, str]:
    named = NAME.search(written)
    try:
        call = parse_arguments(written)
    except BadArguments:
        return named[1] if named else "", written  # the tool says what is wrong
    return str(call.get("name", "")), as_arguments(call.get("arguments"))
