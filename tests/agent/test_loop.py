"""Whatever a model does, it gets a sensible next step, and the episode ends."""

import asyncio

import pytest
from support.episodes import FIXED, PROBLEM, UNFINISHED, FlakyExecutor, only_log, play
from support.model_server import ModelServer, Silence, Status
from support.model_wire import Chat, Messages, Say, call, together

from kettle.agent.plan import Plan
from kettle.common.errors import UsageError
from kettle.records.events import EpisodeStarted, FeedbackSent, ModelReplied, ToolFinished
from kettle.records.job_record import Failure
from kettle.records.result import failed_outcome
from kettle.search.run import run_problems

SUBMIT = call("submit_kernel", UNFINISHED)
LOOK = call("get_gpu_specs")
ENDLESS = "import time\n\ntime.sleep(600)\n"


def test_each_bad_call_in_a_turn_is_answered(executor, tmp_path, wire):
    calls = (
        ("make_it_fast", {}),
        ("profile_kernel", {"kernel_code": UNFINISHED}),
        ("submit_kernel", '{"kernel_code": "x'),
        ("submit_kernel", {"code": UNFINISHED}),
        ("get_gpu_specs", ""),
    )
    played = play(executor, tmp_path, wire, [Say(calls=calls), SUBMIT])

    _, unknown, not_offered, not_json, misnamed, specs = played.server.told()
    assert "no tool 'make_it_fast'" in unknown and "compile_kernel" in unknown
    assert "no tool 'profile_kernel'" in not_offered
    assert "not valid JSON" in not_json and "`code` is not a known name" in misnamed
    assert played.events[0].machine.device.name in specs
    assert played.ended.ending == "submitted"


def test_a_failed_submission_is_final(executor, tmp_path):
    played = play(executor, tmp_path, Chat, [together(SUBMIT, LOOK)])

    assert [tool.name for tool in played.of(ToolFinished)] == ["submit_kernel"]
    assert (played.ended.result.verdict, played.ended.solution) == ("compile_error", UNFINISHED)


def test_a_model_that_calls_nothing_is_reminded_and_then_let_go(executor, tmp_path, wire):
    script = [Say(text="Done!"), LOOK, Say(), Say(text=" ", reasoning="Hm."), Say(text="Done!")]
    played = play(executor, tmp_path, wire, script)

    assert "called no tool" in played.server.told(1)[-1]
    assert played.ended.ending == "gave_up" and len(played.of(ModelReplied)) == 5


def test_a_reply_that_is_cut_off_is_told_so(executor, tmp_path, wire):
    in_thought = Say(reasoning="Let me think about", stop="cut_off")
    in_call = Say(calls=(("submit_kernel", '{"kernel_code": "import to'),), stop="cut_off")
    played = play(executor, tmp_path, wire, [in_thought, in_call, SUBMIT])

    assert "cut off" in played.server.told(1)[-1] and "cut off" in played.server.told(2)[-1]
    assert played.ended.solution == UNFINISHED


def test_a_refusal_ends_the_episode(executor, tmp_path, wire):
    assert play(executor, tmp_path, wire, [Say(stop="refused")]).ended.ending == "gave_up"


def test_a_full_context_restarts_from_the_latest_kernel(executor, tmp_path, wire):
    script = [call("compile_kernel", UNFINISHED), LOOK, Status(400, wire.overflow), SUBMIT]
    played = play(executor, tmp_path, wire, script)

    compiled, looked, _ = played.of(ToolFinished)
    told = "\n".join(played.server.told())
    assert PROBLEM.source in told and UNFINISHED in told and compiled.text in told
    assert looked.text not in told
    assert played.ended.ending == "submitted"


def test_a_reply_that_fills_the_context_restarts_too(executor, tmp_path):
    played = play(executor, tmp_path, Messages, [LOOK, Say(text="a", stop="context_full"), SUBMIT])

    assert len(played.server.requests[-1]["messages"]) == 1
    assert played.ended.ending == "submitted"


def test_a_context_that_stays_full_ends_the_episode(executor, tmp_path):
    played = play(executor, tmp_path, Chat, [LOOK, *[Status(400, Chat.overflow)] * 2])

    assert (played.ended.ending, len(played.server.requests)) == ("out_of_context", 3)


def test_a_task_that_does_not_fit_stops_the_run_and_is_not_the_models_failure(executor, tmp_path):
    with pytest.raises(UsageError, match=r"8192 tokens.*longer context.*leave out masked_sum"):
        play(executor, tmp_path, Chat, [Status(400, Chat.overflow)])

    assert only_log(tmp_path)[-1].ending == "provider_error"


def test_the_model_is_warned_before_its_turns_run_out(executor, tmp_path):
    played = play(executor, tmp_path, Chat, [LOOK] * 4, budget={"max_turns": 4})

    early, last = played.of(FeedbackSent)
    assert (early.turn, last.turn) == (2, 3) and "2 turns" in early.text
    assert "last turn" in played.server.told()[-1]
    assert (played.ended.ending, played.ended.result) == ("out_of_turns", None)


@pytest.mark.parametrize(("last", "ending"), [(SUBMIT, "submitted"), (LOOK, "out_of_tool_calls")])
def test_only_submitting_is_left_once_the_calls_are_spent(executor, tmp_path, last, ending):
    script = [together(LOOK, LOOK), last]
    played = play(executor, tmp_path, Chat, script, budget={"max_tool_calls": 1})

    *_, refused, warning = played.server.told()
    assert "Not run" in refused and "No tool calls are left" in warning
    assert played.ended.ending == ending


@pytest.mark.parametrize(("after", "ending"), [(SUBMIT, "submitted"), (LOOK, "out_of_time")])
def test_the_deadline_stops_a_tool_but_no_submission(executor, tmp_path, after, ending):
    script = [together(call("compile_kernel", ENDLESS), after)]
    played = play(executor, tmp_path, Chat, script, budget={"episode_timeout_s": 2})

    stopped = played.of(ToolFinished)[0]
    assert "time ran out" in stopped.text and stopped.outcome is None
    assert played.ended.ending == ending


def test_the_deadline_stops_no_tool_that_waits_for_a_judge(executor, tmp_path):
    class Crowded:
        machine = executor.machine

        async def submit(self, job, progress=None):
            await asyncio.sleep(1.2 * (job.task == "compile"))
            failure = Failure(verdict="compile_error", reason="syntax_error", message="No.")
            return failed_outcome(job.task, failure).after_waiting(600)

    script = [call("compile_kernel", UNFINISHED), SUBMIT]
    played = play(Crowded(), tmp_path, Chat, script, budget={"episode_timeout_s": 1})

    assert played.of(ToolFinished)[0].outcome and played.ended.ending == "submitted"


def test_a_broken_problem_ends_the_episode_with_no_blame(executor, tmp_path):
    broken = PROBLEM.model_copy(update={"source": PROBLEM.source + "\nundefined_name\n"})
    script = [call("run_correctness", PROBLEM.source.replace("Model", "ModelNew"))]
    played = play(executor, tmp_path, Chat, script, problem=broken)

    assert (played.ended.ending, played.ended.result.verdict) == ("problem_error", "problem_error")
    assert "undefined_name" in played.ended.message


def test_cuda_code_in_a_task_for_the_cpu_is_the_models_fault(executor, tmp_path):
    cuda = FIXED.replace("CPP, functions", 'CPP, cuda_sources="__global__ void k() {}", functions')
    script = [call("compile_kernel", cuda), call("submit_kernel", cuda)]
    played = play(executor, tmp_path, Chat, script)

    told = played.server.told()[-1]
    assert "NVIDIA GPU" in told and "not the solution's fault" not in told
    assert (played.ended.ending, played.ended.result.reason) == ("submitted", "wrong_backend")


def test_a_bug_in_a_tool_ends_only_its_episode(executor, tmp_path, monkeypatch):
    monkeypatch.setattr("kettle.tools.static_check.check", lambda *_: 1 / 0)
    ended = play(executor, tmp_path, Chat, [call("static_check", FIXED)]).ended

    assert ended.ending == "machine_error" and "ZeroDivisionError" in ended.message


@pytest.mark.parametrize(("failures", "ending"), [(1, "submitted"), (2, "machine_error")])
def test_a_machines_fault_is_tried_once_more(executor, tmp_path, failures, ending):
    played = play(FlakyExecutor(executor, failures), tmp_path, Chat, [SUBMIT])

    assert (played.ended.ending, played.ended.solution) == (ending, UNFINISHED)


def test_events_are_on_disk_at_once_and_cancelling_is_logged(executor, tmp_path):
    async def cancel_in_turn_two(server):
        plan = Plan(server.config(), tools="popcorn")
        task = asyncio.create_task(run_problems(executor, [PROBLEM], plan, tmp_path))
        async with asyncio.timeout(120):
            while len(server.requests) < 2:
                await asyncio.sleep(0.01)
        assert list(map(type, only_log(tmp_path))) == [EpisodeStarted, ModelReplied, ToolFinished]
        task.cancel()
        await task

    with ModelServer(Chat, [LOOK, Silence()]) as server, pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel_in_turn_two(server))

    assert only_log(tmp_path)[-1].ending == "interrupted"
