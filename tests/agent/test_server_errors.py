"""Each server's own errors and waits, on loopback."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.model_requests import STARTED, fault_of
from support.model_server import ModelServer, Status, Stream, refusal
from support.model_wire import Chat, Responses, named

from kettle.agent.model import Conversation, ProviderFault
from kettle.agent.providers.table import open_model


def test_azures_rate_limit_inside_a_stream_keeps_its_reason_and_its_wait():
    error = {"type": "too_many_requests", "code": "rate_limit_exceeded", "message": "Slow down."}
    events = [
        {"type": "response.created", "response": {}},
        {"type": "response.failed", "response": {"status": "failed", "error": None}},
        {"type": "error", "error": error},
    ]
    fault = fault_of(Responses, [Stream(named(events), headers={"Retry-After": "53"})])

    assert (fault.kind, fault.retry_after_s) == ("transient", 53) and "Slow down" in str(fault)


def gemini(status, message, *details):
    error = {"code": status, "message": message, "status": "SOME_STATUS", "details": details}
    return Status(status, json.dumps([{"error": error}]))


def quota(name):
    violation = {"violations": [{"quotaId": f"GenerateRequests{name}PerProjectPerModel"}]}
    message = "You exceeded your current quota, please check your plan and billing details."
    return gemini(429, message, violation, {"retryDelay": "53s"})


def openrouter(status, raw):
    metadata = {"raw": raw, "provider_name": "Upstream"}
    return refusal(status, "Provider returned error", code=status, metadata=metadata)


def in_stream(message, **fields):
    return Stream([f"data: {json.dumps({'error': {'message': message, **fields}})}\n\n"])


TOO_MANY = "The input token count (9) exceeds the maximum number of tokens allowed (8)."
TOO_LARGE = "Request too large for gpt in organization o on tokens per min (TPM): Limit 30000."
NO_PARSER = '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
EXTRA = {"detail": [{"loc": ["body", "top_k"], "msg": "Extra inputs are not permitted"}]}
ERRORS = {
    "OpenAI, no credit": (
        refusal(429, "None left.", type="insufficient_quota", code="credit_balance_exhausted"),
        "setup",
        "None left (credit_balance_exhausted, insufficient_quota). Add credit",
    ),
    "OpenAI, spend limit": (in_stream("No.", code="project_spend_limit_exceeded"), "setup", "Add"),
    "OpenAI, too large": (refusal(429, TOO_LARGE), "setup", "Raise its rate limit"),
    "OpenAI, too large, late": (in_stream(TOO_LARGE, code="rate_limit_exceeded"), "setup", "Raise"),
    "OpenAI, filter": (in_stream("Flagged.", code="invalid_prompt"), "rejected", "Flagged"),
    "OpenAI, no switch": (
        refusal(400, "Unsupported value: 'none' is not supported.", param="reasoning.effort"),
        "setup",
        "reasoning_effort",
    ),
    "Anthropic, spend limit": (
        refusal(400, "You have reached your specified workspace API usage limits."),
        "setup",
        "spending limit",
    ),
    "Anthropic, overloaded": (refusal(529, "Overloaded"), "transient", "Overloaded"),
    "DeepSeek, no credit": (refusal(402, "Insufficient Balance"), "setup", "Add credit"),
    "Gemini, context": (gemini(400, TOO_MANY), "context_full", f"400: {TOO_MANY[:-1]}"),
    "Gemini, key": (gemini(400, "API key not valid."), "setup", "key_variable"),
    "Gemini, minute": (quota("PerMinute"), "transient", "a wait of 53 s"),
    "Gemini, day": (quota("PerDay"), "setup", "tomorrow"),
    "OpenRouter, context": (
        openrouter(400, json.dumps({"error": {"message": "prompt is too long: 9 > 8"}})),
        "context_full",
        "Upstream said: prompt is too long",
    ),
    "OpenRouter, busy": (openrouter(429, "Limited upstream."), "transient", "Limited upstream"),
    "OpenRouter, filter": (refusal(403, "m requires moderation on A."), "rejected", "moderation"),
    "OpenRouter, tools": (
        refusal(404, "No endpoints found that support tool use."),
        "setup",
        "one_",
    ),
    "OpenRouter, no credit, late": (in_stream("Top up.", code=402), "setup", "Add credit"),
    "vLLM, tools": (refusal(400, NO_PARSER, code=400), "setup", "one_shot"),
    "vLLM, engine": (in_stream("The engine died.", code=400), "transient", "engine died"),
    "SGLang, context": (
        Status(400, '{"object": "error", "message": "Input exceeds the maximum allowed length"}'),
        "context_full",
        "400: Input exceeds",
    ),
    "llama.cpp, tools": (refusal(500, "tools param requires --jinja flag"), "setup", "one_shot"),
    "llama.cpp, loading": (refusal(503, "Loading model"), "transient", "Loading"),
    "Mistral, field": (refusal(422, EXTRA), "rejected", "top_k"),
}


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_is_sorted_and_keeps_the_servers_reason(name):
    step, kind, words = ERRORS[name]
    fault = fault_of(Chat, [step])

    assert fault.kind == kind and words in str(fault)


@pytest.mark.parametrize(
    ("step", "wait_s"),
    [
        (Status(429, headers={"retry-after-ms": "1500", "retry-after": "2"}), 1.5),
        (Status(429, headers={"retry-after": "nan"}), None),
        (refusal(429, "Rate limit reached. Please try again in 1m2.5s. Visit us."), 62.5),
        (refusal(429, "Rate limit reached. Please try again in 250ms."), 0.25),
        (refusal(429, "Over the token rate limit. Please retry after 45 seconds."), 45),
        (refusal(429, "Please retry after 2 minutes."), 120),
        (refusal(429, "Please try again in 1.2.3"), None),
    ],
)
def test_the_servers_wait_is_read_wherever_it_stands(step, wait_s):
    assert fault_of(Chat, [step]).retry_after_s == wait_s


FIELDS = "error message code type metadata raw details violations quotaId retryDelay"
BODIES = st.recursive(
    st.none() | st.integers(0, 1000) | st.sampled_from(["", "{", "{a}", "[1]", "retry in 9", "é"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(FIELDS.split()), inner, max_size=3).map(
            lambda fields: {"message": "No."} | fields
        )
    ),
)


def test_any_error_body_gives_a_fault():
    with ModelServer(Chat, []) as server, asyncio.Runner() as runner:
        model = open_model(server.config())

        @settings(max_examples=100)
        @given(st.sampled_from([400, 429, 500]), BODIES)
        def check(status, body):
            server.script = [Status(status, json.dumps(body))]
            with pytest.raises(ProviderFault, match=f"answered {status}"):
                runner.run(model.reply(Conversation(STARTED, (), 1)))

        check()
        runner.run(model.aclose())
