"""Chat Completions, which most servers speak, each in its own way."""

import copy
from collections.abc import AsyncIterator, Iterator
from typing import Any
from urllib.parse import quote

from kettle.agent.model import Conversation
from kettle.agent.providers.api import Json, OpenAiModel, arguments_text, as_arguments
from kettle.agent.providers.faults import ServerError, stop_for
from kettle.agent.providers.replies import openai_usage
from kettle.records.events import (
    FeedbackSent,
    ModelReplied,
    Reply,
    Stop,
    ToolCall,
    ToolFinished,
    Usage,
)

TEXT_FIELDS = ("content", "refusal", "reasoning", "reasoning_content")


class ChatCompletions(OpenAiModel):
    def resource(self) -> Any:
        return self.client.chat.completions

    def azure_url(self) -> str:
        url = super().azure_url()
        return f"{url}/deployments/{quote(self.name, safe='')}" if url.endswith("/openai") else url

    def request(self, conversation: Conversation) -> Json:
        tools = conversation.started.tools
        request: Json = {
            "messages": list(_messages(conversation, self.dialect.needs_reasoning_back)),
            "tools": [{"type": "function", "function": tool.model_dump()} for tool in tools],
            "stream_options": {"include_usage": True},
        }
        if self.config.reasoning_effort not in (None, "off"):
            request["reasoning_effort"] = self.config.reasoning_effort
        if self.config.max_output_tokens:
            request[self.dialect.limit_field] = self.config.max_output_tokens
        if self.dialect.marks_cache:
            request["extra_body"] = {"cache_control": {"type": "ephemeral"}}
        return request

    def is_output(self, event: Json) -> bool:
        deltas = (choice.get("delta") or {} for choice in event.get("choices") or [])
        fields = (*TEXT_FIELDS, "reasoning_details", "tool_calls")
        return any(delta.get(name) for delta in deltas for name in fields)

    async def read(self, events: AsyncIterator[Json], turn: int) -> Reply | None:
        draft = _Draft()
        finish = usage = None
        async for chunk in events:
            usage = chunk.get("usage") or usage
            for choice in (chunk.get("choices") or [])[:1]:
                draft.add(choice.get("delta") or {})
                finish = choice.get("finish_reason") or finish
                if choice.get("error"):  # OpenRouter
                    raise ServerError(choice["error"])
        if finish is None:
            return None
        used = openai_usage(usage, "prompt_tokens", "completion_tokens")
        return draft.reply(stop_for(finish), used, turn)


class _Draft:
    """The assistant's message, put together from its deltas."""

    def __init__(self) -> None:
        self._texts: dict[str, list[str]] = {}
        self._thinking: list[str] = []  # Mistral's, which comes as parts of the content
        self._details: list[Json] = []
        self._calls: list[Json] = []
        self._open_calls: dict[object, Json] = {}

    def add(self, delta: Json) -> None:
        if isinstance(parts := delta.get("content"), list):
            delta = delta | {"content": _text_of(parts)}
            self._thinking += (_text_of(p["thinking"]) for p in parts if p["type"] == "thinking")
        for name in TEXT_FIELDS:
            # DeepSeek wants its reasoning back even when it is empty.
            if delta.get(name) or (name, delta.get(name)) == ("reasoning_content", ""):
                self._texts.setdefault(name, []).append(delta[name])
        for detail in delta.get("reasoning_details") or []:
            self._add_detail(detail)
        for piece in delta.get("tool_calls") or []:
            self._add_call(piece)

    def _add_detail(self, detail: Json) -> None:
        """Text and summaries come in pieces, and a signature covers the whole of its text."""
        last = self._details[-1] if self._details else {}
        name = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(detail["type"])
        if name and all(last.get(key) == detail.get(key) for key in ("type", "index")):
            whole = (last.get(name) or "") + (detail.get(name) or "")
            last.update({key: value for key, value in detail.items() if value}, **{name: whole})
        else:
            self._details.append(detail)

    def _add_call(self, piece: Json) -> None:
        index, function = piece.pop("index", None), piece.pop("function", None) or {}
        call = self._open_calls.get(index)
        # Some servers give every call the same index, or none, so a new id also starts a call.
        if call is None or (function.get("name") and piece.get("id") not in (None, "", call["id"])):
            call = {"id": None, "type": "function", "function": {"name": "", "arguments": ""}}
            self._open_calls[index] = call
            self._calls.append(call)
        call.update({key: value for key, value in piece.items() if value})
        call["function"]["name"] = function.get("name") or call["function"]["name"]
        if function.get("arguments"):
            call["function"]["arguments"] += as_arguments(function["arguments"])

    def reply(self, stop: Stop, usage: Usage | None, turn: int) -> Reply:
        texts = {name: "".join(pieces) for name, pieces in self._texts.items()}
        message: Json = {"role": "assistant", "content": "", **texts}
        if thinking := "".join(self._thinking):
            thought = {"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}
            said = [{"type": "text", "text": texts["content"]}] if "content" in texts else []
            message["content"] = [thought, *said]
        if self._details:
            message["reasoning_details"] = self._details
        if self._calls:
            message["tool_calls"] = self._calls
        ids = set()
        for number, call in enumerate(self._calls):
            if not call["id"] or call["id"] in ids:
                call["id"] = f"call_{turn}_{number}"
            ids.add(call["id"])
        details = (detail.get("text") or detail.get("summary") for detail in self._details)
        thoughts = texts.get("reasoning") or texts.get("reasoning_content") or thinking
        return Reply(
            text=texts.get("content") or texts.get("refusal") or "",
            reasoning=thoughts or "\n\n".join(filter(None, details)),
            calls=tuple(ToolCall(id=call["id"], **call["function"]) for call in self._calls),
            stop="refused" if "refusal" in texts else stop,
            usage=usage,
            provider_items=(message,),
        )


def _text_of(parts: list[Json]) -> str:
    return "".join(part["text"] for part in parts if part["type"] == "text")


def _messages(conversation: Conversation, needs_reasoning: bool) -> Iterator[Json]:
    yield {"role": "system", "content": conversation.started.system_prompt}
    prompt, steps = conversation.started.user_prompt, list(conversation.steps)
    # After a restart. Many chat templates refuse two user messages in a row.
    if steps and isinstance(first := steps[0], FeedbackSent):
        prompt += f"\n\n{first.text}"
        del steps[0]
    yield {"role": "user", "content": prompt}
    for step in steps:
        if isinstance(step, ModelReplied):
            yield _returned_message(step.reply, needs_reasoning)
        elif isinstance(step, ToolFinished):
            yield {"role": "tool", "tool_call_id": step.call_id, "content": step.text}
        else:
            yield {"role": "user", "content": step.text}


def _returned_message(reply: Reply, needs_reasoning: bool) -> Json:
    message: Any = copy.deepcopy(reply.provider_items[0])
    for call in message.get("tool_calls", []):
        call["function"]["arguments"] = arguments_text(call["function"]["arguments"])
    if needs_reasoning:  # some models refuse an empty text too
        message["reasoning_content"] = message.get("reasoning_content") or reply.reasoning or " "
    return dict(message)
