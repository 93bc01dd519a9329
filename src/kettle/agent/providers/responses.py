"""OpenAI's Responses API, with nothing stored at the provider."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

from kettle.agent.model import Conversation
from kettle.agent.providers.api import Json, OpenAiModel, arguments_text, as_arguments
from kettle.agent.providers.faults import ServerError
from kettle.agent.providers.replies import count, openai_usage
from kettle.records.events import ModelReplied, Reply, Stop, ToolCall, ToolFinished


class Responses(OpenAiModel):
    def resource(self) -> Any:
        return self.client.responses

    def request(self, conversation: Conversation) -> Json:
        started = conversation.started
        request: Json = {
            "instructions": started.system_prompt,
            "input": list(_input_items(conversation)),
            "tools": [
                {"type": "function", "strict": False, **tool.model_dump()} for tool in started.tools
            ],
            "store": False,
        }
        effort = self.config.reasoning_effort
        if effort == "none":
            request["reasoning"] = {"effort": effort}
        elif effort != "off" and (effort or self.dialect.reasons):
            summary = {"summary": "auto"} if self.dialect.summaries else {}
            if reasoning := summary | ({"effort": effort} if effort else {}):
                request["reasoning"] = reasoning
            request["include"] = ["reasoning.encrypted_content"]
        if self.config.max_output_tokens:
            request["max_output_tokens"] = self.config.max_output_tokens
        return request

    def is_output(self, event: Json) -> bool:
        # Reasoning with no summary shows only as items that end.
        return bool(event.get("delta")) or event.get("type") == "response.output_item.done"

    async def read(self, events: AsyncIterator[Json], turn: int) -> Reply | None:
        items, has_failed = [], False
        async for event in events:
            match event.get("type"):
                case "response.output_item.done":
                    items.append(event["item"])
                case "response.completed" | "response.incomplete":
                    response, limit = event["response"], self.config.max_output_tokens
                    return _reply(items or response.get("output") or [], response, limit)
                case "response.failed":
                    if error := event["response"].get("error"):
                        raise ServerError(error)
                    has_failed = True  # Azure gives the reason in the next event
                case "error":
                    raise ServerError(event)
        if has_failed:
            raise ServerError(None)
        return None


def _input_items(conversation: Conversation) -> Iterator[Json]:
    yield {"role": "user", "content": conversation.started.user_prompt}
    for step in conversation.steps:
        if isinstance(step, ModelReplied):
            yield from _returned_items(step.reply)
        elif isinstance(step, ToolFinished):
            yield {"type": "function_call_output", "call_id": step.call_id, "output": step.text}
        else:
            yield {"role": "user", "content": step.text}


def _returned_items(reply: Reply) -> list[Json]:
    items: list[Json] = [dict(item) for item in reply.provider_items if isinstance(item, dict)]
    # The API refuses reasoning that nothing follows, as in a reply that was cut off.
    while items and items[-1]["type"] == "reasoning":
        items.pop()
    for item in items:
        if item["type"] == "reasoning":
            item.pop("status", None)  # Azure refuses it
        elif item["type"] == "function_call":
            item["arguments"] = arguments_text(as_arguments(item.get("arguments")))
    return items


def _reply(items: list[Json], response: Json, token_limit: int | None) -> Reply:
    def of_type(kind: str) -> list[Json]:
        return [item for item in items if item["type"] == kind]

    parts = [part for item in of_type("message") for part in item.get("content") or []]
    thoughts = [
        part["text"]
        for item in of_type("reasoning")
        for part in item.get("summary") or item.get("content") or []
    ]
    return Reply(
        text="\n\n".join(part.get("text") or part.get("refusal") or "" for part in parts),
        reasoning="\n\n".join(thoughts),
        calls=tuple(
            ToolCall(
                id=item["call_id"], name=item["name"], arguments=as_arguments(item.get("arguments"))
            )
            for item in of_type("function_call")
        ),
        stop=_stop(response, parts, token_limit),
        usage=openai_usage(response.get("usage"), "input_tokens", "output_tokens"),
        provider_items=tuple(items),
    )


def _stop(response: Json, parts: list[Json], token_limit: int | None) -> Stop:
    reason = (response.get("incomplete_details") or {}).get("reason")
    if reason == "content_filter" or any(part.get("type") == "refusal" for part in parts):
        return "refused"
    # llama.cpp calls a reply completed even when the limit ended it.
    is_at_limit = token_limit and count(response, "usage", "output_tokens") == token_limit
    return "cut_off" if is_at_limit or response.get("status") == "incomplete" else "done"
