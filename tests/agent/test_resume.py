"""An episode goes on from any event of its log, and nothing is paid for twice."""

import asyncio
import contextlib

import pytest
from support.episodes import PROBLEM, UNFINISHED, FlakyExecutor
from support.model_server import ModelServer, Status
from support.model_wire import Chat, Say, call, edit, together

from kettle.agent.model import Halted
from kettle.agent.plan import Plan
from kettle.agent.providers.table import open_model
from kettle.common.errors import MachineError, UsageError
from kettle.records.events import Budget, EpisodeResumed, FeedbackSent, Prices, ToolFinished
from kettle.records.job_record import Spent
from kettle.runs.events_file import read_events
from kettle.search.models import play_episode

SUBMIT = call("submit_kernel", UNFINISHED)
LOOK = call("get_gpu_specs")
PRICES = Prices(input=1, output=1)


def go_on(executor, server, folder, gate=None, **budget):
    async def play():
        plan = Plan(server.config(prices=PRICES), budget=Budget(**budget))
        async with contextlib.aclosing(open_model(plan.model)) as model:
            return await play_episode(
                executor, model, plan, PROBLEM, folder / "events.jsonl", gate=gate
            )

    return asyncio.run(play())


def story(folder):
    """The events without what differs from one playing to the next."""
    return [
        event.model_dump(include={"type", "turn", "reply", "kernel_id", "ok", "restart"})
        | event.model_dump(include={"solution", "ending", "tokens", "cost_usd"})
        for event in read_events(folder / "events.jsonl")
        if not isinstance(event, EpisodeResumed)
    ]


def test_a_log_cut_after_any_event_leads_to_the_same_episode(executor, tmp_path, wire):
    script = [
        together(call("static_check", "x = 1"), edit("static_check", "k1", "1", "2")),
        Say(text="Hm.", reasoning="Hm?"),
        together(edit("static_check", "k2", "x = 2", UNFINISHED), LOOK),  # one call too many
        edit("submit_kernel", "k3"),
    ]
    with ModelServer(wire, script) as server:
        whole = go_on(executor, server, tmp_path / "whole", max_tool_calls=3)
        assert whole.solution == UNFINISHED and whole.tokens == 4200
        lines = (tmp_path / "whole/events.jsonl").read_bytes().splitlines(keepends=True)
        requests = list(server.requests)
        for kept in range(len(lines)):
            folder = tmp_path / str(kept)
            folder.mkdir()
            (folder / "events.jsonl").write_bytes(b"".join(lines[:kept]) + lines[kept][:-2])
            replies = sum(b'"type":"model_replied"' in line for line in lines[:kept])
            server.script, server.requests = script[replies:], requests[:replies]
            go_on(executor, server, folder, max_tool_calls=3)

            assert story(folder) == story(tmp_path / "whole"), kept
            assert len(server.requests) == len(requests)
            assert [kind[:2] for kind in wire.read(server.requests[-1])] == [
                kind[:2] for kind in wire.read(requests[-1])
            ]
            assert (folder / "solution.py").read_text() == UNFINISHED


def test_a_finished_episode_is_left_alone(executor, tmp_path):
    with ModelServer(Chat, [SUBMIT]) as server:
        ended = go_on(executor, server, tmp_path)
        log = (tmp_path / "events.jsonl").read_bytes()

        assert go_on(executor, server, tmp_path) == ended
    assert (tmp_path / "events.jsonl").read_bytes() == log and len(server.requests) == 1


def test_faults_of_the_provider_and_the_machine_are_taken_back(executor, tmp_path):
    with ModelServer(Chat, [LOOK, Status(500), Status(500), SUBMIT]) as server:
        first = go_on(executor, server, tmp_path, max_retries=0)
        second = go_on(FlakyExecutor(executor, 2), server, tmp_path, max_retries=1)
        third = go_on(executor, server, tmp_path)

    assert [each.ending for each in (first, second, third)] == [
        "provider_error",
        "machine_error",
        "submitted",
    ]
    assert third.result.verdict == "compile_error" and len(server.requests) == 4


def test_time_already_worked_still_counts(executor, tmp_path):
    with ModelServer(Chat, [LOOK, Status(400)]) as server:
        go_on(executor, server, tmp_path)
        started, reply, *_ = read_events(tmp_path / "events.jsonl")
        slow = reply.model_copy(update={"seconds": started.budget.episode_timeout_s})
        text = "".join(f"{event.model_dump_json()}\n" for event in (started, slow))
        (tmp_path / "events.jsonl").write_text(text)

        assert go_on(executor, server, tmp_path).ending == "out_of_time"


def test_a_gates_halt_leaves_the_episode_resumable(executor, tmp_path):
    async def one_request():
        if server.requests:
            raise Halted("The cap is reached.")

    with ModelServer(Chat, [LOOK, SUBMIT]) as server:
        halted = go_on(executor, server, tmp_path, one_request)
        assert (halted.ending, halted.message) == ("interrupted", "The cap is reached.")
        assert go_on(executor, server, tmp_path).ending == "submitted"


def test_waiting_at_a_gate_or_for_a_judge_is_not_the_episodes_time(executor, tmp_path):
    async def slow_gate():
        await asyncio.sleep(0.5)

    class Crowded:
        machine = executor.machine

        async def submit(self, job, progress=None):
            await asyncio.sleep(0.5)
            outcome = await executor.submit(job, progress)
            return outcome.model_copy(update={"spent": Spent(queue_s=600)})

    with ModelServer(Chat, [call("compile_kernel", UNFINISHED), SUBMIT]) as server:
        go_on(Crowded(), server, tmp_path, slow_gate, max_turns=3, episode_timeout_s=100.45)

    events = read_events(tmp_path / "events.jsonl")
    (note,) = [event for event in events if isinstance(event, FeedbackSent)]
    assert f"and {int(100.45 - events[1].seconds)} seconds" in note.text
    assert isinstance(events[2], ToolFinished) and events[2].seconds >= 0.5
    assert (events[1].at - events[0].at).total_seconds() - events[1].seconds >= 0.5


def test_another_kind_of_device_is_refused(executor, tmp_path):
    with ModelServer(Chat, [Status(400)]) as server:
        go_on(executor, server, tmp_path)
        log, name = tmp_path / "events.jsonl", asyncio.run(executor.machine()).device.name
        log.write_text(log.read_text().replace(name, "Imaginary 9"))

        with pytest.raises(UsageError, match="began on Imaginary 9"):
            go_on(executor, server, tmp_path)


def test_a_disk_that_fills_in_the_middle_of_a_line_loses_only_that_line(executor, tmp_path):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    async def filling():
        size = (tmp_path / "events.jsonl").stat().st_size
        resource.setrlimit(resource.RLIMIT_FSIZE, (size + 50, before[1]))

    with ModelServer(Chat, [SUBMIT, SUBMIT]) as server:
        try:
            with pytest.raises(MachineError, match="Cannot write"):
                go_on(executor, server, tmp_path, filling)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

        assert go_on(executor, server, tmp_path).ending == "submitted"
    assert len(story(tmp_path)) == 4
