"""Fallbacks, one-shot replies, starting kernels, and caps on tokens and cost."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.episodes import FIXED, SLOW, UNFINISHED, WRONG, play
from support.model_server import Status, Stream
from support.model_wire import Chat, Messages, Say, call, edit, together

from kettle.agent.code_block import fenced, find_solution
from kettle.common.errors import UsageError
from kettle.records.events import FeedbackSent, ModelReplied, Prices, StartingPoint, ToolFinished
from kettle.records.job import Settings
from kettle.runs.totals import totals

SUBMIT = call("submit_kernel", UNFINISHED)
LOOK = call("get_gpu_specs")
CHECK = call("run_correctness", FIXED)
UNTIMED = Settings(timing=False)
PRICES = Prices(input=2, cached_input=0.5, cache_write=3, output=10)


def test_the_fastest_kernel_that_passed_a_check_is_the_fallback(executor, tmp_path):
    script = [together(CHECK, call("run_correctness", SLOW), call("run_correctness", WRONG))]
    played = play(executor, tmp_path, Chat, script, budget={"max_turns": 1})

    ended = played.ended
    assert (ended.ending, ended.fallback, ended.solution) == ("out_of_turns", True, FIXED)
    assert ended.result.timing and (tmp_path / "episodes/masked_sum/solution.py").exists()


@pytest.mark.parametrize(
    ("last", "fallback", "expected"),
    [
        (SUBMIT, True, ("submitted", True, FIXED)),
        (SUBMIT, False, ("submitted", False, UNFINISHED)),
        (edit("submit_kernel", "k1"), True, ("submitted", False, FIXED)),
        (Status(400), True, ("provider_error", True, FIXED)),
    ],
    ids=["failed", "turned off", "passed", "provider"],
)
def test_a_fallback_stands_in_only_for_a_missing_pass(executor, tmp_path, last, fallback, expected):
    ended = play(executor, tmp_path, Chat, [CHECK, last], fallback=fallback, settings=UNTIMED).ended

    assert (ended.ending, ended.fallback, ended.solution) == expected
    assert (ended.verdict_or_ending == "correct") == (ended.ending == "submitted" and fallback)


def test_one_shot_offers_no_tools_and_grades_the_code_block(executor, tmp_path, wire):
    script = [Say(text=f"Like `this`:\n```python\n{FIXED}```\nDone.")]
    played = play(executor, tmp_path, wire, script, tools="one_shot", settings=UNTIMED)

    (request,) = played.server.requests
    assert "tools" not in request and "submit_kernel" not in str(request)
    assert (played.ended.result.verdict, played.ended.solution) == ("correct", FIXED)
    assert totals(played.events).device_s > 0


def test_a_one_shot_reply_with_no_code_is_not_asked_again(executor, tmp_path):
    ended = play(executor, tmp_path, Chat, [Say(text="I cannot.")], tools="one_shot").ended

    assert (ended.ending, ended.result) == ("gave_up", None)


@pytest.mark.parametrize(
    ("reply", "solution"),
    [
        (f"<think>{fenced(WRONG)}</think>{fenced(FIXED)}", FIXED),
        (f"{fenced(WRONG)}\nNo:\n{fenced(FIXED)}\nRun:\n```sh\npython x.py\n```", FIXED),
        (fenced(FIXED).replace("\n", "\r\n"), FIXED),
        (FIXED, FIXED),
        (f"<think>\n{fenced(WRONG)}", None),
        ("```python\n```", None),
    ],
    ids=["thoughts", "drafts", "CRLF", "bare", "unfinished thoughts", "empty"],
)
def test_the_solution_in_a_reply_is_its_last(reply, solution):
    assert find_solution(reply) == solution


@given(st.text(st.characters(categories=["L", "Zs"], include_characters=".\n"), max_size=40))
def test_prose_around_a_code_block_changes_nothing(prose):
    assert find_solution(f"{prose}\n{fenced(FIXED)}\n{prose}") == FIXED


def test_a_starting_kernel_can_be_edited_and_is_a_baseline_that_can_be_hidden(executor, tmp_path):
    script = [edit("submit_kernel", "start", "        sum(range(200_000))\n")]
    start = StartingPoint(source=SLOW)
    played = play(executor, tmp_path, Chat, script, start=start, hide_speedup=True)

    assert played.ended.solution == FIXED and played.ended.result.timing.start.speedup > 1
    told = played.of(ToolFinished)[0].text
    assert "median" in told and "×" not in told


@pytest.mark.parametrize(
    ("cap", "ending"),
    [({"max_tokens": 3000}, "out_of_tokens"), ({"max_cost_usd": 0.004}, "out_of_money")],
)
def test_a_cap_is_announced_and_then_ends_the_episode(executor, tmp_path, cap, ending):
    played = play(executor, tmp_path, Chat, [LOOK] * 9, budget=cap, model={"prices": PRICES})

    assert (played.ended.ending, len(played.server.requests)) == (ending, 3)
    assert "last turn" in played.of(FeedbackSent)[-1].text
    assert (played.ended.tokens, played.ended.cost_usd) == (3150, pytest.approx(0.0048))


def test_a_submission_past_the_cap_is_graded_and_cache_writes_have_their_price(executor, tmp_path):
    budget = {"max_tokens": 1}
    played = play(executor, tmp_path, Messages, [SUBMIT], budget=budget, model={"prices": PRICES})

    assert played.ended.ending == "submitted"
    expected = (100 * 2 + 300 * 3 + 600 * 0.5 + 50 * 10) / 1e6
    assert played.of(ModelReplied)[0].cost_usd == pytest.approx(expected)


def test_a_cap_that_the_server_gives_no_counts_for_stops_the_run(executor, tmp_path):
    uncounted = Stream(Chat.chunks([{"content": "Hm."}], "stop"))

    with pytest.raises(UsageError, match="counts no tokens"):
        play(executor, tmp_path, Chat, [uncounted], budget={"max_tokens": 9000})
