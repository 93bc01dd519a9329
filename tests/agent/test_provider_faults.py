"""A provider's faults are retried within the deadlines, logged, and never the model's."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.episodes import PROBLEM, UNFINISHED, all_text, only_log, play
from support.model_server import KEY, ModelServer, Silence, Status, Stream
from support.model_wire import WIRES, Chat, call

from kettle.agent.model import Conversation, ProviderFault
from kettle.agent.plan import Plan
from kettle.agent.providers.table import check_model, open_model
from kettle.common.errors import UsageError
from kettle.records.events import Budget, ModelReplied, ProviderFailed, Reply
from kettle.report.site import write_report
from kettle.search.options import Search
from kettle.search.run import run_problems
from kettle.search.tally import RunWatcher

SUBMIT = call("submit_kernel", UNFINISHED)
IN_TURN = Search(concurrency=1)
LOOK = call("get_gpu_specs")


def writing(wire):
    return Stream(wire.stream(SUBMIT, 1)[:1], then="trickle", trickled=wire.token)


def idling(wire):
    """It writes one token, and then only keeps the stream alive."""
    return Stream([wire.stream(SUBMIT, 1)[0], wire.token], then="trickle", trickled=wire.keep_alive)


def faults(wire):
    half = wire.stream(SUBMIT, 1)[:3]
    return {
        "429": (Status(429), "answered 429: Scripted failure"),
        "502 page": (Status(502, "<html>Bad gateway</html>"), "Bad gateway"),
        "no final event": (Stream(half), "before the reply was complete"),
        "broken": (Stream(half, then="break"), "hung up"),
        "error event": (Stream([*half, *wire.stream_error]), "Overloaded"),
        "not JSON": (Stream(["event: message_start\ndata: {oops\n\n"]), "not this API"),
        "not UTF-8": (Stream([b"event: message_start\ndata: \xff\xfe\n\n"]), "not this API"),
        "no stream": (Status(200, '{"hello": 1}'), "before the reply was complete"),
    }


@pytest.mark.parametrize("name", faults(Chat))
def test_a_fault_is_logged_and_the_same_request_is_sent_again(executor, tmp_path, wire, name):
    fault, words = faults(wire)[name]
    played = play(executor, tmp_path, wire, [fault, call("get_gpu_specs")], budget={"max_turns": 1})

    (failed,) = played.of(ProviderFailed)
    assert words in failed.message and failed.retry_in_s > 0
    assert [event.turn for event in played.of(ModelReplied)] == [1]
    assert played.server.requests[0] == played.server.requests[1]


@pytest.mark.parametrize(
    "finish",
    [
        "error",
        "abort",
        "insufficient_system_resource",
        "network_error",
        "function_call_filter: MALFORMED_FUNCTION_CALL",
    ],
)
def test_a_reply_that_the_server_broke_off_is_not_graded(executor, tmp_path, finish):
    half = Stream(Chat.chunks([{"content": "```python\nimport to"}], finish))
    played = play(executor, tmp_path, Chat, [half], tools="one_shot", budget={"max_retries": 0})

    assert played.ended.ending == "provider_error" and finish in played.ended.message


@pytest.mark.parametrize("stall", [Silence(), Stream(then="trickle")], ids=["silence", "trickle"])
def test_a_stalled_request_ends_at_its_deadline(executor, tmp_path, wire, stall):
    budget = {"request_timeout_s": 0.5, "max_retries": 1}
    played = play(executor, tmp_path, wire, [stall, stall], budget=budget)

    first, last = played.of(ProviderFailed)
    assert 0.5 <= last.seconds < 1.5 and "request_timeout_s" in last.message
    assert first.retry_in_s > 0 and last.retry_in_s is None
    assert (played.ended.ending, played.ended.result) == ("provider_error", None)


@pytest.mark.parametrize(("last", "ending"), [(writing, "out_of_time"), (idling, "provider_error")])
def test_at_the_deadline_tokens_are_the_models_and_keep_alives_are_not(
    executor, tmp_path, wire, last, ending
):
    budget = {"episode_timeout_s": 1.5, "request_timeout_s": 1, "max_retries": 0}
    played = play(executor, tmp_path, wire, [last(wire)], budget=budget)

    assert played.ended.ending == ending
    assert bool(played.of(ProviderFailed)) == (ending == "provider_error")


@pytest.mark.parametrize(
    ("script", "ending"),
    [
        ([LOOK, Status(500), writing(Chat)], "provider_error"),
        ([LOOK, Silence()], "provider_error"),
        ([LOOK, idling(Chat)], "provider_error"),
        ([LOOK, writing(Chat)], "out_of_time"),
    ],
    ids=["failing", "gone silent", "kept alive", "writing"],
)
def test_the_episodes_deadline_cuts_a_request_short(executor, tmp_path, script, ending):
    played = play(executor, tmp_path, Chat, script, budget={"episode_timeout_s": 2})

    assert played.ended.ending == ending
    assert (played.ended.at - played.events[0].at).total_seconds() < 3


def test_time_that_the_provider_wasted_is_not_laid_on_the_model(executor, tmp_path):
    script = [Status(429, headers={"Retry-After": "1"}), LOOK, writing(Chat)]
    played = play(executor, tmp_path, Chat, script, budget={"episode_timeout_s": 2.5})

    assert played.ended.ending == "provider_error"


class HurriedLoop(asyncio.SelectorEventLoop, RunWatcher):
    """Its clock jumps over each wait for a retry."""

    skipped_s = 0

    def time(self):
        return super().time() + self.skipped_s

    def observe(self, _, event):
        if isinstance(event, ProviderFailed) and event.retry_in_s:
            self.call_soon(setattr, self, "skipped_s", self.skipped_s + event.retry_in_s)


def test_the_retries_outlast_a_rate_limits_minute(executor, tmp_path):
    script = [*[Status(429)] * Budget().max_retries, SUBMIT]
    with ModelServer(Chat, script) as server, asyncio.Runner(loop_factory=HurriedLoop) as runner:
        loop, plan = runner.get_loop(), Plan(server.config(), tools="popcorn")
        runner.run(run_problems(executor, [PROBLEM], plan, tmp_path, watcher=loop))

    assert loop.skipped_s > 75 and only_log(tmp_path)[-1].ending == "submitted"


def test_retry_after_is_obeyed(executor, tmp_path):
    played = play(executor, tmp_path, Chat, [Status(429, headers={"Retry-After": "1"}), SUBMIT])

    (failed,), (replied,) = played.of(ProviderFailed), played.of(ModelReplied)
    assert failed.retry_in_s == 1 and (replied.at - failed.at).total_seconds() >= 1


@pytest.mark.parametrize("wait", ["500", "Wed, 21 Oct 2099 07:28:00 GMT"])
def test_a_wait_past_the_deadline_is_not_begun(executor, tmp_path, wire, wait):
    script = [Status(429, headers={"Retry-After": wait})]
    played = play(executor, tmp_path, wire, script, budget={"episode_timeout_s": 400})

    assert played.ended.ending == "provider_error" and "asks for a wait" in played.ended.message


def test_a_server_that_has_gone_is_named(executor, tmp_path, wire):
    with ModelServer(wire, []) as server:
        plan = Plan(server.config(), tools="popcorn", budget=Budget(max_retries=0))
    (ended,) = asyncio.run(run_problems(executor, [PROBLEM], plan, tmp_path)).values()

    assert ended.ending == "provider_error"
    assert f"{server.url} could not be reached" in ended.message


@pytest.mark.parametrize(
    ("status", "message", "advice"),
    [
        (401, f"Incorrect API key provided: {KEY}", "got no key.*key_variable"),
        (404, "The model `scripted` does not exist", "the name in model,"),
        (400, "scripted is not a valid model ID", "the name in model,"),
        (429, "insufficient_quota", "Add credit"),
        (400, '"thinking.type.disabled" is not supported for this model', "reasoning_effort"),
        (400, "max_tokens is too large: 32000", "max_output_tokens"),
        (400, "smol does not support tools", 'tools="one_shot"'),
    ],
)
def test_a_wrong_setting_stops_the_run_at_once(executor, tmp_path, wire, status, message, advice):
    refusal = Status(status, json.dumps({"error": {"message": message}}))
    with ModelServer(wire, [refusal]) as server, pytest.raises(UsageError, match=advice) as raised:
        asyncio.run(
            run_problems(
                executor, [PROBLEM] * 3, Plan(server.config(), tools="popcorn"), tmp_path, IN_TURN
            )
        )

    assert len(server.requests) == 1 and only_log(tmp_path)[-1].ending == "provider_error"
    assert KEY not in str(raised.value) + all_text(tmp_path)


def test_a_check_finds_a_wrong_key_or_name_and_only_warns_of_a_passing_fault(wire):
    late_error = Stream([wire.stream(SUBMIT, 1)[0], *wire.stream_error])
    script = [writing(wire), late_error, Status(503), Status(401, f"Bad key {KEY}"), Status(404)]
    script.append(Status(400, wire.overflow))
    with ModelServer(wire, script) as server, asyncio.Runner() as runner:
        model = open_model(server.config(key_variable="OPENAI_API_KEY"))
        assert runner.run(check_model(model)) is None
        assert "Overloaded" in runner.run(check_model(model))
        assert "answered 503" in runner.run(check_model(model))
        for advice in ("_API_KEY", "the name in model,", "max_output_tokens"):
            with pytest.raises(UsageError, match=advice) as raised:
                runner.run(check_model(model))
            assert KEY not in str(raised.value)
        runner.run(model.aclose())


def test_a_key_that_the_provider_repeats_is_in_no_log_or_page(executor, tmp_path, wire):
    said = f"Your key is {KEY}, " * 3  # long enough for one to be split between two events
    script = [
        Status(500, said),
        call("submit_kernel", UNFINISHED + said, text=said, reasoning=said),
    ]
    played = play(executor, tmp_path, wire, script)
    write_report([tmp_path], tmp_path / "report")

    assert "[key]" in played.ended.solution and KEY not in all_text(tmp_path)


def test_another_refusal_ends_only_its_episode(executor, tmp_path):
    with ModelServer(Chat, [Status(400), SUBMIT]) as server:
        plan = Plan(server.config(), tools="popcorn")
        endings = asyncio.run(run_problems(executor, [PROBLEM] * 2, plan, tmp_path, IN_TURN))

    assert [ended.ending for ended in endings.values()] == ["provider_error", "submitted"]


def paths(value, above=()):
    yield above
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from paths(value[key], (*above, key))


def damage(data, lines):
    """One value anywhere in a sound stream is replaced."""
    index = data.draw(st.sampled_from([i for i, line in enumerate(lines) if "data: {" in line]))
    head, _, text = lines[index].partition("data: ")
    holder = root = [json.loads(text)]
    *above, last = data.draw(st.sampled_from(list(paths(root))[1:]))
    for key in above:
        holder = holder[key]
    holder[last] = data.draw(st.sampled_from([None, 5, "", "x", [], [5], {}, {"type": 5}]))
    return [*lines[:index], f"{head}data: {json.dumps(root[0])}\n\n", *lines[index + 1 :]]


@pytest.mark.parametrize("wire", WIRES, ids=lambda wire: wire.prefix)
def test_a_damaged_stream_gives_a_fault_or_a_reply_that_can_be_sent_back(executor, tmp_path, wire):
    started = play(executor, tmp_path, wire, [LOOK], budget={"max_turns": 1}).events[0]
    sound = wire.stream(call("static_check", "x = 1", text="Look.", reasoning="Hm."), 1)

    with ModelServer(wire, []) as server, asyncio.Runner() as runner:
        model = open_model(server.config())

        @settings(max_examples=200)
        @given(st.data())
        def check(data):
            server.script = [Stream(damage(data, sound))]
            try:
                reply = runner.run(model.reply(Conversation(started, (), 1)))
            except ProviderFault as fault:
                assert fault.kind == "transient"
            else:
                assert Reply.model_validate_json(reply.model_dump_json()) == reply
                step = ModelReplied(turn=1, seconds=0, reply=reply)
                assert json.dumps(model.request(Conversation(started, (step,), 2)))

        check()
        runner.run(model.aclose())
