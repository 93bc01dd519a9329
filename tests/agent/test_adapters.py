"""Each adapter against a loopback server that speaks its wire format."""

import asyncio
import json

import pytest
from support.episodes import (
    BROKEN,
    BROKEN_LINE,
    FIXED,
    PROBLEM,
    UNFINISHED,
    all_text,
    only_log,
    play,
)
from support.model_server import KEY, ModelServer, Stream
from support.model_wire import Chat, Messages, Responses, Say, call, named

from kettle.agent.plan import Plan
from kettle.records.events import FeedbackSent, ModelReplied, ToolFinished, Usage
from kettle.search.run import run_problems

SUBMIT = call("submit_kernel", UNFINISHED)
THOUGHT = "Eighty floats: one pass over the columns will do, so the launch is all that costs."
LOOK = call("get_gpu_specs", text="First the device.", reasoning=THOUGHT)


def test_a_whole_episode_with_real_builds(executor, tmp_path, wire):
    script = [
        call("compile_kernel", BROKEN, reasoning=THOUGHT),
        call("compile_kernel", FIXED, text="The sum has another name."),
        call("run_correctness", FIXED),
        call("profile_kernel", FIXED),
        call("static_check", FIXED),
        call("submit_kernel", FIXED),
    ]
    played = play(executor, tmp_path, wire, script, tools="all")

    tools = played.of(ToolFinished)
    assert [tool.ok for tool in tools] == [False, True, True, True, True, True], tools
    failed, _, checked, profiled, _, submitted = tools
    assert "total" in failed.text and str(BROKEN_LINE) in failed.text
    assert "-isystem" not in failed.text and len(failed.text) < 1000
    assert checked.outcome.timing is None
    assert any(kernel.own for kernel in profiled.outcome.kernels)
    assert (played.ended.ending, played.ended.result) == ("submitted", submitted.outcome)
    assert played.ended.result.timing.speedup > 0
    assert (tmp_path / "episodes/masked_sum/solution.py").read_text() == FIXED

    started = played.events[0]
    assert PROBLEM.source in started.user_prompt
    assert played.server.told() == [started.user_prompt, *(tool.text for tool in tools[:-1])]
    assert json.dumps(started.system_prompt) in json.dumps(played.server.requests[0])
    first, second = (event.reply for event in played.of(ModelReplied)[:2])
    assert (first.reasoning, second.text) == (THOUGHT, "The sum has another name.")
    assert first.usage.model_copy(update={"cache_write_tokens": None}) == Usage(
        input_tokens=1000, output_tokens=50, cached_tokens=600, reasoning_tokens=20
    )
    assert played.server.keys == {"none"} and KEY not in all_text(tmp_path)


def test_responses_sends_every_item_back_in_order(executor, tmp_path):
    options = {"reasoning_effort": "high", "max_output_tokens": 99}
    played = play(executor, tmp_path, Responses, [LOOK, SUBMIT], model=options)

    request = played.server.requests[1]
    reasoning, message, function_call = Responses.items(LOOK, 1)
    del reasoning["status"]
    assert request["input"][1:4] == [reasoning, message, function_call]
    assert (request["store"], request["max_output_tokens"]) == (False, 99)
    assert request["reasoning"] == {"effort": "high", "summary": "auto"}
    assert request["include"] == ["reasoning.encrypted_content"]


def test_messages_sends_thinking_back_unchanged(executor, tmp_path):
    options = {"reasoning_effort": "high"}
    played = play(executor, tmp_path, Messages, [LOOK, SUBMIT], model=options)

    request = played.server.requests[1]
    assert request["messages"][1]["content"] == [
        {"type": "thinking", "thinking": THOUGHT, "signature": "sealed-1"},
        {"type": "text", "text": "First the device."},
        {"type": "tool_use", "id": "id_1_0", "name": "get_gpu_specs", "input": {}},
    ]
    assert request["thinking"] == {"type": "adaptive", "display": "summarized"}
    assert request["output_config"] == {"effort": "high"}
    assert request["cache_control"] == request["system"][0]["cache_control"]
    assert request["cache_control"] == {"type": "ephemeral"}


def test_messages_goes_on_from_a_pause_with_nothing_added(executor, tmp_path):
    played = play(executor, tmp_path, Messages, [Say(text="So far", stop="paused"), SUBMIT])

    assert played.server.requests[1]["messages"][-1]["role"] == "assistant"
    assert played.ended.ending == "submitted" and not played.of(FeedbackSent)


def detail(**fields):
    return {"reasoning_details": [{"type": "reasoning.text", "index": 0, **fields}]}


@pytest.mark.parametrize(
    ("deltas", "returned"),
    [
        ([{"reasoning": "a"}, {"reasoning": "b"}], {"reasoning": "ab"}),
        ([{"reasoning_content": "a"}, {"reasoning_content": "b"}], {"reasoning_content": "ab"}),
        (
            [detail(text="a"), detail(text="b"), detail(signature="sealed")],
            detail(text="ab", signature="sealed"),
        ),
    ],
)
def test_chat_sends_reasoning_back_in_the_field_it_came_in(executor, tmp_path, deltas, returned):
    played = play(executor, tmp_path, Chat, [Stream(Chat.chunks(deltas, "stop")), SUBMIT])

    request = played.server.requests[1]
    assert request["messages"][2] == {"role": "assistant", "content": "", **returned}
    assert request["stream_options"] == {"include_usage": True}
    reply = played.of(ModelReplied)[0].reply
    assert (reply.reasoning, reply.usage) == ("ab", None)


@pytest.mark.parametrize(
    "marks",
    [({"index": 0}, {"index": 1}), ({"id": "a", "index": 0}, {"id": "b", "index": 0})],
    ids=["no ids", "one index"],
)
def test_chat_keeps_apart_calls_that_a_server_marks_badly(executor, tmp_path, marks):
    function = {"name": "get_gpu_specs", "arguments": {}}
    deltas = [{"tool_calls": [{**mark, "function": function}]} for mark in marks]
    played = play(executor, tmp_path, Chat, [Stream(Chat.chunks(deltas, "stop")), SUBMIT])

    first, second, _ = played.of(ToolFinished)
    assert first.ok and second.ok and first.call_id != second.call_id


def test_responses_reads_a_reply_as_llama_cpp_ends_it(executor, tmp_path):
    response = {"status": "completed", "usage": {"input_tokens": 7, "output_tokens": 2}}
    stream = Stream(named([{"type": "response.completed", "response": response}]))
    options = {"max_output_tokens": 2}
    played = play(executor, tmp_path, Responses, [stream, SUBMIT], model=options)

    reply = played.of(ModelReplied)[0].reply
    assert (reply.stop, reply.usage) == ("cut_off", Usage(input_tokens=7, output_tokens=2))


def test_reasoning_can_be_off_and_the_body_extended(executor, tmp_path, wire):
    options = {"reasoning_effort": "off", "extra_body": {"top_k": 5}}
    (request,) = play(executor, tmp_path, wire, [SUBMIT], model=options).server.requests

    assert not {"reasoning", "reasoning_effort", "include", "thinking"} & set(request)
    assert (request["model"], request["top_k"]) == ("scripted", 5)


def test_a_server_of_ones_own_needs_no_key(executor, tmp_path, wire, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.delenv("ANTHROPIC_API_KEY")

    assert play(executor, tmp_path, wire, [SUBMIT]).ended.ending == "submitted"


def test_odd_text_reaches_the_log_whole_and_without_the_key(executor, tmp_path, wire):
    # The two halves of the emoji fall into separate deltas; the last half has no partner.
    text = "x" * 39 + "\ud83d\ude00 \ud83d \x00\u2028 " + KEY
    played = play(executor, tmp_path, wire, [Say(text=text), SUBMIT])

    assert played.of(ModelReplied)[0].reply.text == "x" * 39 + "😀 \ufffd \x00\u2028 [key]"
    assert played.ended.ending == "submitted" and KEY not in all_text(tmp_path)


def test_a_deployment_its_own_key_and_sampling_reach_the_server(
    executor, tmp_path, wire, monkeypatch
):
    monkeypatch.setenv("TEAM_KEY", "team-key-0123456789")
    model = {"key_variable": "TEAM_KEY", "deployment": "prod-1", "temperature": 0, "top_p": 0.9}
    server = play(executor, tmp_path, wire, [SUBMIT], model=model).server

    (request,) = server.requests
    assert (request["model"], request["temperature"], request["top_p"]) == ("prod-1", 0, 0.9)
    assert server.keys == {"team-key-0123456789"}


@pytest.mark.parametrize(
    ("api", "base", "path"),
    [
        (Responses, "/", "/openai/responses"),
        (Chat, "", "/openai/deployments/prod-1/chat/completions"),
        (Chat, "/openai/v1/", "/openai/v1/chat/completions"),
    ],
)
def test_azures_dated_apis_get_their_path_version_and_header(executor, tmp_path, api, base, path):
    with ModelServer(api, [LOOK, SUBMIT]) as server:
        server.path = f"{path}?api-version=2025-04-01-preview"
        url = server.url.removesuffix("/v1") + base
        azure = {"deployment": "prod-1", "api_version": "2025-04-01-preview"}
        model = server.config(base_url=url, key_variable="OPENAI_API_KEY", **azure)
        asyncio.run(run_problems(executor, [PROBLEM], Plan(model, tools="popcorn"), tmp_path))

    assert only_log(tmp_path)[-1].ending == "submitted" and server.headers["api-key"] == KEY
