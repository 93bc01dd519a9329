"""The three model APIs from the server's side: a scripted reply as events, and what came back."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Say:
    """One reply. Each call is a name and its arguments, as a dict or as raw text."""

    calls: tuple = ()
    text: str = ""
    reasoning: str = ""
    stop: str = "done"

    def written_calls(self, number):
        for index, (name, given) in enumerate(self.calls):
            yield (
                f"id_{number}_{index}",
                name,
                given if isinstance(given, str) else json.dumps(given),
            )


def call(name, kernel_code=None, **more):
    arguments = {} if kernel_code is None else {"kernel_code": kernel_code}
    return Say(calls=((name, arguments),), **more)


def edit(name, kernel_id, search=None, replace=""):
    edits = [] if search is None else [{"search": search, "replace": replace}]
    return Say(calls=((name, {"kernel_id": kernel_id, "edits": edits}),))


def together(*replies):
    return Say(calls=tuple(each for reply in replies for each in reply.calls))


def pieces(text, size=40):
    return [text[start : start + size] for start in range(0, len(text), size)]


def named(events):
    return [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events]


class Responses:
    prefix, path = "openai", "/v1/responses"
    overflow = json.dumps(
        {"error": {"message": "Your input is too long.", "code": "context_length_exceeded"}}
    )
    stream_error = named(
        [{"type": "response.failed", "response": {"error": {"message": "Overloaded"}}}]
    )
    keep_alive = named([{"type": "keepalive"}])[0]
    token = named([{"type": "response.reasoning_summary_text.delta", "delta": "Hm"}])[0]

    @staticmethod
    def items(say, number):
        if say.reasoning:
            yield {
                "type": "reasoning",
                "id": f"rs_{number}",
                "status": "completed",
                "summary": [{"type": "summary_text", "text": say.reasoning}],
                "encrypted_content": f"sealed-{number}",
            }
        if say.text:
            yield {
                "type": "message",
                "id": f"msg_{number}",
                "role": "assistant",
                "status": "completed",
                "phase": "commentary",
                "content": [{"type": "output_text", "text": say.text, "annotations": []}],
            }
        for call_id, name, arguments in say.written_calls(number):
            yield {
                "type": "function_call",
                "call_id": call_id,
                "name": name,
                "arguments": arguments,
            }

    @classmethod
    def stream(cls, say, number):
        events = [{"type": "response.created", "response": {"status": "in_progress"}}]
        output = []
        for index, item in enumerate(cls.items(say, number)):
            # As at the provider, only the `done` event is sure to hold the sealed reasoning.
            output.append({k: v for k, v in item.items() if k != "encrypted_content"})
            at = {"output_index": index}
            events.append({"type": "response.output_item.added", "item": output[-1], **at})
            events += [
                {"type": "response.function_call_arguments.delta", "delta": piece, **at}
                for piece in pieces(item.get("arguments", ""))
            ]
            events.append({"type": "response.output_item.done", "item": item, **at})
        reason = {"cut_off": "max_output_tokens", "refused": "content_filter"}.get(say.stop)
        status = "incomplete" if reason else "completed"
        response = {
            "status": status,
            "incomplete_details": reason and {"reason": reason},
            "output": output,
            "usage": {
                "input_tokens": 1000,
                "input_tokens_details": {"cached_tokens": 600},
                "output_tokens": 50,
                "output_tokens_details": {"reasoning_tokens": 20},
            },
        }
        return named([*events, {"type": f"response.{status}", "response": response}])

    @staticmethod
    def read(body):
        """(kind, call id, text) for each call, result and user message, in order."""
        items = body["input"]
        for item, after in zip(items, [*items[1:], {"role": "user"}], strict=True):
            if item.get("type") == "reasoning":
                assert "status" not in item and after.get("role") != "user"
            elif item.get("type") == "function_call":
                yield "call", item["call_id"], item["arguments"]
            elif item.get("type") == "function_call_output":
                yield "result", item["call_id"], item["output"]
            elif item["role"] == "user":
                yield "user", None, item["content"]


class Chat:
    prefix, path = "chat", "/v1/chat/completions"
    overflow = json.dumps(
        {"error": {"message": "This model's maximum context length is 8192 tokens."}}
    )
    stream_error = (f"data: {json.dumps({'error': {'message': 'Overloaded'}})}\n\n",)
    keep_alive = f"data: {json.dumps({'choices': [{'delta': {'content': ''}}]})}\n\n"
    token = f"data: {json.dumps({'choices': [{'delta': {'reasoning': 'Hm'}}]})}\n\n"

    @staticmethod
    def chunks(deltas, finish, usage=None, **fields):
        choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
        choices.append({"index": 0, "delta": {}, "finish_reason": finish})
        chunks = [{"object": "chat.completion.chunk", "choices": [each]} for each in choices]
        if usage:
            chunks.append({"object": "chat.completion.chunk", "choices": [], "usage": usage})
        lines = (f"data: {json.dumps(chunk | fields)}\n\n" for chunk in chunks)
        return [*lines, "data: [DONE]\n\n"]

    @classmethod
    def stream(cls, say, number):
        deltas = [{"role": "assistant", "content": None}]
        deltas += [{"reasoning_content": piece} for piece in pieces(say.reasoning)]
        deltas += [{"content": piece} for piece in pieces(say.text)]
        for index, (call_id, name, arguments) in enumerate(say.written_calls(number)):
            parts = [{"id": call_id, "type": "function", "function": {"name": name}}]
            parts += [{"function": {"arguments": piece}} for piece in pieces(arguments)]
            deltas += [{"tool_calls": [{"index": index, **part}]} for part in parts]
        finish = {"cut_off": "length", "refused": "content_filter"}.get(say.stop)
        usage = {
            "prompt_tokens": 1000,
            "prompt_tokens_details": {"cached_tokens": 600},
            "completion_tokens": 50,
            "completion_tokens_details": {"reasoning_tokens": 20},
        }
        return cls.chunks(deltas, finish or ("tool_calls" if say.calls else "stop"), usage)

    @staticmethod
    def read(body):
        for message in body["messages"]:
            for each in message.get("tool_calls", ()):
                yield "call", each["id"], each["function"]["arguments"]
            if message["role"] == "tool":
                yield "result", message["tool_call_id"], message["content"]
            elif message["role"] == "user":
                yield "user", None, message["content"]


class Messages:
    prefix, path = "anthropic", "/v1/messages"
    overflow = json.dumps(
        {"error": {"type": "invalid_request_error", "message": "prompt is too long: 9 > 8"}}
    )
    stream_error = named(
        [{"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}]
    )
    keep_alive = named([{"type": "ping"}])[0]
    token = "".join(
        named(
            [
                {"type": "content_block_start", "index": 0, "content_block": {"type": "text"}},
                {
                    "type": "content_block_delta",
                    "index": 0,
                    "delta": {"type": "text_delta", "text": "Hm"},
                },
            ]
        )
    )

    @staticmethod
    def stream(say, number):
        def deltas(kind, field, text):
            return [{"type": f"{kind}_delta", field: piece} for piece in pieces(text)]

        blocks = []
        if say.reasoning:
            parts = deltas("thinking", "thinking", say.reasoning)
            parts += deltas("signature", "signature", f"sealed-{number}")
            blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, parts))
        if say.text:
            blocks.append(({"type": "text", "text": ""}, deltas("text", "text", say.text)))
        for call_id, name, arguments in say.written_calls(number):
            block = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
            blocks.append((block, deltas("input_json", "partial_json", arguments)))
        usage = {
            "input_tokens": 100,
            "cache_creation_input_tokens": 300,
            "cache_read_input_tokens": 600,
            "output_tokens": 1,
        }
        message = {"role": "assistant", "content": [], "usage": usage}
        events = [{"type": "message_start", "message": message}, {"type": "ping"}]
        for index, (block, parts) in enumerate(blocks):
            events.append({"type": "content_block_start", "index": index, "content_block": block})
            events += [{"type": "content_block_delta", "index": index, "delta": p} for p in parts]
            events.append({"type": "content_block_stop", "index": index})
        reason = {
            "done": "tool_use" if say.calls else "end_turn",
            "cut_off": "max_tokens",
            "refused": "refusal",
            "paused": "pause_turn",
            "context_full": "model_context_window_exceeded",
        }[say.stop]
        usage = {"output_tokens": 50, "output_tokens_details": {"thinking_tokens": 20}}
        events.append({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage})
        return named([*events, {"type": "message_stop"}])

    @staticmethod
    def read(body):
        for message in body["messages"]:
            assert message["content"] and message["content"][-1]["type"] != "thinking"
            for block in message["content"]:
                if block["type"] == "tool_use":
                    yield "call", block["id"], json.dumps(block["input"])
                elif block["type"] == "tool_result":
                    yield "result", block["tool_use_id"], block["content"]
                elif block["type"] == "text":
                    assert block["text"].strip()
                    if message["role"] == "user":
                        yield "user", None, block["text"]


WIRES = (Responses, Chat, Messages)
