"""Anthropic's Messages API."""

from collections.abc import AsyncIterator
from typing import Any

from kettle.agent.model import Conversation, Step
from kettle.agent.providers.api import ApiModel, Json, arguments_object, as_arguments
from kettle.agent.providers.endpoint import Service
from kettle.agent.providers.faults import stop_for
from kettle.agent.providers.replies import count
from kettle.records.events import ModelReplied, Reply, Stop, ToolCall, ToolFinished, Usage

# For a model with no effort levels: the share of the output limit that it may think for.
THINKING_SHARES = {"low": 0.125, "medium": 0.25, "high": 0.5, "xhigh": 0.75, "max": 0.75}
MIN_THINKING_TOKENS = 1024
DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


class Messages(ApiModel):
    service = Service("https://api.anthropic.com", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY")

    def import_sdk(self) -> Any:
        import anthropic

        return anthropic

    def connect(self, **options: Any) -> Any:
        # This SDK adds /v1 itself. Taking it off lets one --base-url serve all three APIs.
        url = self.endpoint.url.rstrip("/").removesuffix("/v1")
        return self.sdk.AsyncAnthropic(base_url=url, **options)

    def resource(self) -> Any:
        return self.client.messages

    def request(self, conversation: Conversation) -> Json:
        started = conversation.started
        limit = self.config.max_output_tokens or self.dialect.default_limit
        # The API refuses a mark that outlives an earlier one, so both take the user's lifetime.
        mark = self.config.extra_body.get("cache_control", {"type": "ephemeral"})
        return {
            # Other problems share the tools and the system prompt.
            "system": [_text(started.system_prompt) | {"cache_control": mark}],
            "messages": _messages(conversation),
            "tools": [
                {
                    "name": each.name,
                    "description": each.description,
                    "input_schema": each.parameters,
                }
                for each in started.tools
            ],
            "max_tokens": limit,
            "cache_control": mark,  # at the top level, it follows the last block
            **self._thinking(limit),
        }

    def _thinking(self, limit: int) -> Json:
        effort = self.config.reasoning_effort
        if effort == "off" or not (effort or self.dialect.reasons):
            return {}
        if effort == "none":
            return {"thinking": {"type": "disabled"}}
        if not self.dialect.adaptive_thinking and (share := THINKING_SHARES.get(effort or "high")):
            budget = max(MIN_THINKING_TOKENS, int(share * limit))
            return {"thinking": {"type": "enabled", "budget_tokens": budget}}
        thinking = {"thinking": {"type": "adaptive", "display": "summarized"}}
        return thinking | ({"output_config": {"effort": effort}} if effort else {})

    def is_output(self, event: Json) -> bool:
        return event.get("type") == "content_block_delta"

    async def read(self, events: AsyncIterator[Json], turn: int) -> Reply | None:
        blocks: dict[int, Json] = {}
        usage: Json = {}
        stop_reason = ""
        async for event in events:
            match event.get("type"):
                case "message_start":
                    usage = event["message"].get("usage") or {}
                case "content_block_start":
                    blocks[event["index"]] = event["content_block"]
                case "content_block_delta" if name := DELTA_FIELDS.get(event["delta"]["type"]):
                    block = blocks[event["index"]]
                    block[name] = (block.get(name) or "") + event["delta"][name]
                case "message_delta":
                    stop_reason = event["delta"].get("stop_reason") or stop_reason
                    usage |= {k: v for k, v in (event.get("usage") or {}).items() if v is not None}
                case "message_stop":
                    return _reply(list(blocks.values()), stop_for(stop_reason), usage)
        return None


def _messages(conversation: Conversation) -> list[Json]:
    messages: list[Json] = [{"role": "user", "content": [_text(conversation.started.user_prompt)]}]
    for step in conversation.steps:
        role = "assistant" if isinstance(step, ModelReplied) else "user"
        if not (blocks := _blocks(step)):
            continue
        if messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": role, "content": blocks})
    return messages


def _blocks(step: Step) -> list[Json]:
    if isinstance(step, ToolFinished):
        result = {"tool_use_id": step.call_id, "content": step.text, "is_error": not step.ok}
        return [{"type": "tool_result", **result}]
    if not isinstance(step, ModelReplied):
        return [_text(step.text)]
    # The API refuses blank text, and a message that ends in thinking, as a cut-off one can.
    blocks: list[Json] = [block for block in step.reply.provider_items if isinstance(block, dict)]
    blocks = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
    while blocks and blocks[-1]["type"] in ("thinking", "redacted_thinking"):
        blocks.pop()
    return blocks


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _reply(blocks: list[Json], stop: Stop, usage: Json) -> Reply:
    calls = []
    for block in blocks:
        written = block.pop("partial_json", None) or as_arguments(block.get("input"))
        if block["type"].endswith("tool_use"):  # a server's own tools too
            block["input"] = arguments_object(written)
        if block["type"] == "tool_use":
            calls.append(ToolCall(id=block["id"], name=block["name"], arguments=written))
    return Reply(
        text="\n\n".join(block["text"] for block in blocks if block["type"] == "text"),
        reasoning="\n\n".join(block["thinking"] for block in blocks if block["type"] == "thinking"),
        calls=tuple(calls),
        stop=stop,
        usage=_usage(usage),
        provider_items=tuple(blocks),
    )


def _usage(usage: Json) -> Usage | None:
    fresh, written = count(usage, "input_tokens"), count(usage, "output_tokens")
    if fresh is None or written is None:
        return None
    # This API leaves what it reads from or writes to the cache out of input_tokens.
    cached = count(usage, "cache_read_input_tokens")
    stored = count(usage, "cache_creation_input_tokens")
    return Usage(
        input_tokens=fresh + (cached or 0) + (stored or 0),
        output_tokens=written,
        cached_tokens=cached,
        cache_write_tokens=stored,
        reasoning_tokens=count(usage, "output_tokens_details", "thinking_tokens"),
    )
