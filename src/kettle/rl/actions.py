"""Reading a policy's action: a raw completion, or an assistant's message in the chat format."""

import re
from collections.abc import Mapping
from typing import Any

from kettle.agent.providers.api import as_arguments, well_formed
from kettle.common.errors import UsageError
from kettle.problems.replies import split_thoughts
from kettle.records.events import Reply, ToolCall
from kettle.tools.arguments import BadArguments, parse_arguments

Action = str | Mapping[str, Any]

NAME = re.compile(r'"name"\s*:\s*"(\w{1,80})"')


def read_action(action: Action, turn: int) -> Reply:
    """Any text is a reply. A message of the wrong shape is the trainer's slip, and is raised."""
    if isinstance(action, str):
        return _from_text(well_formed(action), turn)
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


def _from_text(completion: str, turn: int) -> Reply:
    """Calls are written as Hermes and Qwen write them: JSON inside <tool_call> tags."""
    thoughts, answer = split_thoughts(completion)
    text, *written = answer.split("<tool_call>")
    calls = [
        _call(f"call_{turn}_{number}", each.partition("</tool_call>")[0])
        for number, each in enumerate(written)
    ]
    return Reply(text=text.strip(), reasoning=thoughts, calls=tuple(calls))


def _call(call_id: str, written: str) -> ToolCall:
    named = NAME.search(written)
    name = named[1] if named else ""
    try:
        call = parse_arguments(written)
    except BadArguments:
        return ToolCall(id=call_id, name=name, arguments=written)  # the tool says what is wrong
    name = str(call.get("name", ""))
    return ToolCall(id=call_id, name=name, arguments=as_arguments(call.get("arguments")))
