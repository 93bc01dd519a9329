"""What each server wants in a request, and how it counts and ends a reply, on loopback."""

import asyncio
from contextlib import aclosing

import pytest
from support.model_requests import STARTED, after, ask, fault_of
from support.model_server import ModelServer, Stream, refusal
from support.model_wire import Chat, Messages, Responses, Say, call, named

from kettle.agent.model import Conversation, ProviderFault
from kettle.agent.providers.table import open_model
from kettle.records.events import Prices, Usage

OK = Say(text="OK")
LOOK = call("get_gpu_specs")
LOOK_DELTA = {"tool_calls": [{"index": 0, "id": "a", "function": {"name": "get_gpu_specs"}}]}
WANTS_NEW_LIMIT = refusal(
    400,
    "Unsupported parameter: 'max_tokens' is not supported with this model. "
    "Use 'max_completion_tokens' instead.",
    code="unsupported_parameter",
)
NO_ADAPTIVE = refusal(400, "adaptive thinking is not supported on this model")
LOWER_LIMIT = refusal(400, "max_tokens: 128000 > 64000, which is the maximum allowed number")
NO_REASONING = refusal(400, "Encrypted content is not supported with this model.", param="include")


def test_the_output_limit_goes_by_the_name_that_ollama_and_deepseek_read():
    _, (request,) = ask(Chat, [OK], max_output_tokens=99)

    assert request["max_tokens"] == 99 and "max_completion_tokens" not in request


def test_openai_gets_the_limit_by_its_name_and_refuses_each_episode_at_most_once():
    class OpenAi(ModelServer):
        def next_step(self, path, body):
            self.requests.append(body)
            return WANTS_NEW_LIMIT if "max_tokens" in body else Stream(Chat.stream(OK, 1))

    async def three_at_once_and_one_more(config):
        async with aclosing(open_model(config)) as model:
            first = Conversation(STARTED, (), 1)
            await asyncio.gather(*(model.reply(first) for _ in range(3)))
            server.requests.clear()
            await model.reply(first)

    with OpenAi(Chat, []) as server:
        asyncio.run(three_at_once_and_one_more(server.config(max_output_tokens=99)))

    assert [request["max_completion_tokens"] for request in server.requests] == [99]


@pytest.mark.parametrize(("effort", "budget"), [(None, 32_000), ("low", 8000)])
def test_claude_4_5_thinks_on_a_budget_within_its_own_limit(effort, budget):
    options = {"spec": "anthropic/claude-haiku-4-5", "reasoning_effort": effort}
    _, (first, _, last) = ask(Messages, [NO_ADAPTIVE, LOWER_LIMIT, OK], **options)

    assert (first["max_tokens"], last["max_tokens"]) == (128_000, 64_000)
    assert last["thinking"] == {"type": "enabled", "budget_tokens": budget}
    assert "output_config" not in last


def test_an_unverified_organisation_keeps_its_effort_and_loses_only_summaries():
    unverified = refusal(400, "Your organization must be verified to generate reasoning summaries.")
    _, (_, last) = ask(Responses, [unverified, OK], reasoning_effort="high")

    assert last["reasoning"] == {"effort": "high"} and last["include"]


def test_a_model_that_cannot_reason_needs_no_option():
    _, (_, last) = ask(Responses, [NO_REASONING, OK])

    assert not {"reasoning", "include"} & set(last)


@pytest.mark.parametrize(
    ("wire", "refused", "option"),
    [
        (Responses, NO_REASONING, {"reasoning_effort": "high"}),
        (Messages, LOWER_LIMIT, {"max_output_tokens": 128_000}),
    ],
)
def test_what_the_user_chose_is_never_changed(wire, refused, option):
    fault = fault_of(wire, [refused, OK], **option)

    assert fault.kind == "setup" and next(iter(option)) in str(fault)


def test_a_refusal_that_outlasts_its_correction_is_a_fault():
    assert fault_of(Messages, [NO_ADAPTIVE, NO_ADAPTIVE, OK]).kind == "setup"


@pytest.mark.parametrize(
    ("wire", "field", "switch"),
    [
        (Responses, "reasoning", {"effort": "none"}),
        (Chat, "reasoning_effort", "none"),
        (Messages, "thinking", {"type": "disabled"}),
    ],
)
def test_the_effort_none_turns_reasoning_off(wire, field, switch):
    _, (request,) = ask(wire, [OK], reasoning_effort="none")

    assert request[field] == switch and "output_config" not in request


@pytest.mark.parametrize(("name", "is_marked"), [("anthropic/claude-opus-5", True), ("a", False)])
def test_claude_behind_openrouter_is_asked_to_cache(name, is_marked):
    _, (request,) = ask(Chat, [OK], spec=f"chat/{name}")

    assert ("cache_control" in request) == is_marked


def test_a_longer_life_for_the_cache_holds_for_both_marks():
    mark = {"type": "ephemeral", "ttl": "1h"}
    _, (request,) = ask(Messages, [OK], extra_body={"cache_control": mark})

    assert request["system"][0]["cache_control"] == request["cache_control"] == mark


def test_deepseek_gets_empty_reasoning_back():
    deltas = [{"role": "assistant", "content": None, "reasoning_content": ""}, LOOK_DELTA]
    reply, _ = ask(Chat, [Stream(Chat.chunks(deltas, "tool_calls"))])
    _, (request,) = ask(Chat, [OK], after(reply))

    assert request["messages"][2]["reasoning_content"] == ""


def test_deepseek_takes_a_stored_history_that_has_no_reasoning():
    missing = refusal(400, "The `reasoning_content` in the thinking mode must be passed back.")
    reply, _ = ask(Chat, [LOOK])
    _, (first, second) = ask(Chat, [missing, OK], after(reply))

    assert "reasoning_content" not in first["messages"][2]
    assert second["messages"][2]["reasoning_content"] == " "


def test_mistrals_thinking_comes_and_goes_back_as_parts_of_the_content():
    def thought(text):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}

    said = {"type": "text", "text": "c"}
    deltas = [{"content": each} for each in ([thought("a")], [thought("b"), said], "d")]
    reply, _ = ask(Chat, [Stream(Chat.chunks(deltas, "stop"))])
    _, (request,) = ask(Chat, [OK], after(reply))

    assert (reply.reasoning, reply.text) == ("ab", "cd")
    content = [thought("ab"), said | {"text": "cd"}]
    assert request["messages"][2] == {"role": "assistant", "content": content}


def test_geminis_thinking_is_counted_and_paid_for():
    usage = {"prompt_tokens": 3000, "completion_tokens": 750, "total_tokens": 15_750}
    reply, _ = ask(Chat, [Stream(Chat.chunks([{"content": "OK"}], "stop", usage))])

    assert reply.usage == Usage(input_tokens=3000, output_tokens=12_750, reasoning_tokens=12_000)
    assert reply.usage.cost_usd(Prices(input=2, output=12)) == pytest.approx(0.159)


@pytest.mark.parametrize(
    ("wire", "read", "written"),
    [(Responses, "input_tokens", "output_tokens"), (Chat, "prompt_tokens", "completion_tokens")],
)
def test_openais_cache_writes_are_read_and_its_reasoning_counts_once(wire, read, written):
    usage = {read: 1000, written: 50, "total_tokens": 1050}
    usage[f"{read}_details"] = {"cached_tokens": 600, "cache_write_tokens": 300}
    usage[f"{written}_details"] = {"reasoning_tokens": 20}
    completed = named([{"type": "response.completed", "response": {"usage": usage}}])
    reply, _ = ask(wire, [Stream(Chat.chunks([], "stop", usage) if wire is Chat else completed)])

    assert reply.usage == Usage(
        input_tokens=1000,
        output_tokens=50,
        cached_tokens=600,
        cache_write_tokens=300,
        reasoning_tokens=20,
    )


@pytest.mark.parametrize(
    ("finish", "stop"),
    [("eos", "done"), ("model_length", "cut_off"), ("content_filter: RECITATION", "refused")],
)
def test_other_names_for_the_end_of_a_reply(finish, stop):
    assert ask(Chat, [Stream(Chat.chunks([{"content": "a"}], finish))])[0].stop == stop


def test_an_empty_reply_is_the_models_only_if_it_wrote_a_token():
    def empty(tokens):
        usage = {"prompt_tokens": 9, "completion_tokens": tokens, "total_tokens": 500}
        return [Stream(Chat.chunks([{"role": "assistant"}], "stop", usage))]

    assert fault_of(Chat, empty(0)).kind == "transient"
    assert ask(Chat, empty(1))[0].text == ""


HERMES = '<tool_call>\n{"name": "get_gpu_specs", "arguments": {}}\n</tool_call>'
QWEN = "Look.\n<tool_call>\n<function=get_gpu_specs>\n</function>\n</tool_call>"


@pytest.mark.parametrize("text", [HERMES, QWEN])
def test_sglang_without_a_parser_stops_the_run(text):
    fault = fault_of(Chat, [Say(text=text)])

    assert fault.kind == "setup" and "--tool-call-parser" in str(fault)


def test_a_call_in_the_text_is_the_models_slip_if_it_is_broken_or_others_were_parsed():
    broken = HERMES.replace("{}", "{")
    parsed, _ = ask(Chat, [LOOK])

    assert ask(Chat, [Say(text=broken)])[0].text == broken
    assert ask(Chat, [Say(text=HERMES)], after(parsed))[0].text == HERMES


def ollama(read, written, context, steps=()):
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    stream = Stream(Chat.chunks([LOOK_DELTA], "tool_calls", usage, system_fingerprint="fp_ollama"))
    loaded = [{"name": "other:7b", "context_length": 9}]
    loaded.append({"name": "scripted:latest", "context_length": context})
    return ask(Chat, [stream], steps, pages={"/api/ps": context and {"models": loaded}})[0]


def test_ollama_is_left_alone_while_the_conversation_fits():
    first = ollama(1500, 1000, 4096)

    assert ollama(2600, 1000, 4096, after(first, "x" * 300)).stop == "done"


@pytest.mark.parametrize(
    ("context", "read", "written", "result_chars"),
    [(4096, 3700, 10, 2800), (4096, 2600, 2000, 300), (None, 2050, 10, 30_000)],
    ids=["task dropped", "cut while writing", "no status page"],
)
def test_ollama_cutting_the_task_off_stops_the_run(context, read, written, result_chars):
    steps = after(ollama(1500, 1000, context), "x" * result_chars)
    with pytest.raises(ProviderFault, match="OLLAMA_CONTEXT_LENGTH") as raised:
        ollama(read, written, context, steps)

    assert raised.value.kind == "setup"


def test_a_roomy_ollama_that_fills_up_restarts_as_any_server_does():
    first = ollama(60_000, 3000, 64_000)
    with pytest.raises(ProviderFault) as raised:
        ollama(63_500, 10, 64_000, after(first, "x" * 6000))

    assert raised.value.kind == "context_full"
    assert ollama(60_000, 5000, 64_000).stop == "context_full"
