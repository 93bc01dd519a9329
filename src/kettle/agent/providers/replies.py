"""What a whole reply used, and whether it is really the model's work."""

import json
import re

from kettle.agent.model import Conversation, ProviderFault
from kettle.agent.providers.servers import UNPARSED_CALL
from kettle.common.errors import spell
from kettle.records.events import ModelReplied, Reply, Usage


def count(usage: object, *path: str) -> int | None:
    """A token count. Servers leave out whichever they like."""
    for key in path:
        usage = usage.get(key) if isinstance(usage, dict) else None
    return usage if isinstance(usage, int) and 0 <= usage < 2**53 else None


def openai_usage(usage: object, input_name: str, output_name: str) -> Usage | None:
    """OpenAI's two APIs differ only in those names."""
    read, written = count(usage, input_name), count(usage, output_name)
    total = count(usage, "total_tokens")
    if read is None or (written is None and total is None):
        return None
    # Gemini bills thinking as output, and counts it in the total alone.
    hidden = max(0, (total or 0) - read - (written or 0))
    reasoning = count(usage, f"{output_name}_details", "reasoning_tokens")
    return Usage(
        input_tokens=read,
        output_tokens=(written or 0) + hidden,
        cached_tokens=count(usage, f"{input_name}_details", "cached_tokens"),
        cache_write_tokens=count(usage, f"{input_name}_details", "cache_write_tokens"),
        reasoning_tokens=reasoning or hidden or reasoning,
    )


def is_lost(reply: Reply) -> bool:
    """A model that chooses to say nothing still writes a token to end its turn."""
    usage = reply.usage
    has_written = usage and usage.output_tokens > (usage.reasoning_tokens or 0)
    is_empty = not (reply.text or reply.calls or reply.reasoning)
    return reply.stop == "done" and is_empty and not has_written


def check_calls_are_parsed(conversation: Conversation, reply: Reply) -> None:
    """A server with no parser for calls takes the tools, and sends a sound call as text."""
    if any(isinstance(step, ModelReplied) and step.reply.calls for step in conversation.steps):
        return
    _, mark, rest = reply.text.rpartition("<tool_call>")
    found = re.match(UNPARSED_CALL, mark + rest, re.DOTALL)
    if found and _name(found[1]) in [tool.name for tool in conversation.started.tools]:
        raise ProviderFault(
            "setup",
            "The server sends the model's tool calls as plain text. Start it with the parser for "
            "this model (--tool-call-parser in vLLM and SGLang), "
            f"or use {spell('tools', 'one_shot')}.",
        )


def _name(call: str) -> object:
    """None for a call that is broken, which is the model's own slip."""
    if call.startswith("<"):
        return call.removeprefix("<function=").partition(">")[0]
    try:
        return json.loads(call).get("name")
    except (ValueError, RecursionError):
        return None
