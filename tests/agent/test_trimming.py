"""Old tool output in a long conversation."""

import asyncio
import contextlib
from itertools import pairwise

from support.episodes import PROBLEM, play
from support.model_server import ModelServer, Status
from support.model_wire import Chat, call
from support.paper_judge import WRONG_ANSWER, PaperJudge

from kettle.agent.plan import Plan
from kettle.agent.providers.table import open_model
from kettle.records.events import Budget, ContextTrimmed, FeedbackSent
from kettle.report.site import write_report
from kettle.search.models import play_episode

LONG = "It is off by one. " * 20  # a trim saves about 50 tokens of each
CHECKS = [call("run_correctness", f"x = {n}") for n in range(9)]
SUBMIT = call("submit_kernel", "x = 9")


class Wordy(PaperJudge):
    async def submit(self, job, progress=None):
        return WRONG_ANSWER.model_copy(update={"message": LONG})


def test_trims_are_rare_and_between_them_each_request_extends_the_last(tmp_path, wire):
    budget = {"context_tokens": 1100, "max_turns": 20}
    played = play(Wordy(), tmp_path, wire, [*CHECKS, SUBMIT], budget=budget)

    assert [(e.turn, e.before_turn) for e in played.of(ContextTrimmed)] == [(5, 4), (8, 7)]
    sent = [played.server.told(n) for n in range(10)]
    assert [n for n, (a, b) in enumerate(pairwise(sent), 1) if b[: len(a)] != a] == [5, 8]
    assert [LONG in text for text in sent[-1][-9:]] == [False] * 6 + [True] * 3
    assert sent[-1][-9].startswith("incorrect") and sent[-1][-9].endswith("Kernel id: k1")
    write_report([tmp_path], tmp_path / "report")
    assert any("before turn 7" in page.read_text() for page in tmp_path.rglob("*.html"))


def test_an_overflow_trims_first_and_restarts_only_if_that_is_not_enough(tmp_path):
    full = Status(400, Chat.overflow)
    played = play(Wordy(), tmp_path, Chat, [*CHECKS[:5], full, full, SUBMIT])

    assert [LONG in text for text in played.server.told(6)[1:]] == [False] * 4 + [True]
    assert len(played.of(ContextTrimmed)) == 1 and played.of(FeedbackSent)[0].restart
    assert played.ended.ending == "submitted"


def test_a_log_cut_after_any_event_sends_the_same_history(tmp_path):
    script = [*CHECKS[:6], SUBMIT]

    async def go_on(server, path):
        plan = Plan(server.config(), tools="popcorn", budget=Budget(context_tokens=1100))
        async with contextlib.aclosing(open_model(plan.model)) as model:
            await play_episode(Wordy(), model, plan, PROBLEM, path)

    with ModelServer(Chat, script) as server:
        asyncio.run(go_on(server, tmp_path / "whole"))
        lines, requests = (tmp_path / "whole").read_text().splitlines(True), list(server.requests)
        assert "old output trimmed" in str(requests[-1])
        for kept in range(1, len(lines)):
            (path := tmp_path / str(kept)).write_text("".join(lines[:kept]))
            replies = sum('"type":"model_replied"' in line for line in lines[:kept])
            server.script, server.requests = script[replies:], requests[:replies]
            asyncio.run(go_on(server, path))
            assert server.requests == requests
