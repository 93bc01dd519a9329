"""Exporting episodes as chat-format JSONL and as ATIF."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.episodes import UNFINISHED, play
from support.model_server import KEY, Status
from support.model_wire import Chat, Say, call, together

from kettle.common.errors import UsageError
from kettle.rl.trajectories.export import export_trajectories

FIXTURES = Path(__file__).parents[1] / "fixtures"
LOOK = call("get_gpu_specs", reasoning="What is there?")


@pytest.fixture(autouse=True)
def dummy_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def exported(out):
    lines = [json.loads(line) for line in (out / "chat.jsonl").read_text().splitlines()]
    return lines, [json.loads(path.read_text()) for path in sorted(out.glob("atif/*"))]


@pytest.mark.parametrize(("version", "flags"), [(1, ["--arguments-as-text"]), (2, [])])
def test_the_command_gives_the_stored_sample(tmp_path, version, flags):
    command = [sys.executable, "-m", "kettle", "trajectories", FIXTURES / "run_v1", *flags]
    command += ["--only-correct", "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)

    assert done.returncode == 0 and "1 episode " in done.stdout, done.stderr
    chat, atif = exported(tmp_path)
    assert chat == exported(FIXTURES / f"trajectories_v{version}")[0]
    assert atif == exported(FIXTURES / "trajectories_v1")[1]


def test_each_chat_is_what_the_model_was_sent_and_then_its_reply(executor, tmp_path):
    broken = Say(calls=(("static_check", "{oops"),))
    submit = together(call("submit_kernel", UNFINISHED), LOOK)
    script = [LOOK, broken, Status(400, Chat.overflow), submit]
    requests = play(executor, tmp_path / "run", Chat, script).server.requests
    export_trajectories([tmp_path / "run"], tmp_path / "out", arguments_as_text=True)
    export_trajectories([tmp_path / "run"], tmp_path / "objects")

    lines, _ = exported(tmp_path / "objects")
    calls = [c for line in lines for m in line["messages"] for c in m.get("tool_calls", ())]
    assert [c["function"]["arguments"] for c in calls] == [{}, {}, {"kernel_code": UNFINISHED}]
    (before, after), (document,) = exported(tmp_path / "out")
    assert (before["messages"], before["tools"]) == (requests[2]["messages"], requests[2]["tools"])
    *sent, reply, answer = after["messages"]
    assert sent == requests[3]["messages"]
    assert [each["id"] for each in reply["tool_calls"]] == [answer["tool_call_id"]]
    assert after["metadata"]["reward"]["total"] == 0

    steps = document["steps"]
    assert [step["source"] for step in steps] == [
        "system",
        "user",
        "agent",
        "agent",
        "user",
        "agent",
    ]
    assert steps[3]["tool_calls"][0]["extra"] == {"written_arguments": "{oops"}
    assert document["final_metrics"]["total_prompt_tokens"] == 3000
    assert export_trajectories([tmp_path / "run"], tmp_path / "passed", only_correct=True) == 0


def test_a_providers_fault_has_no_reward(executor, tmp_path):
    play(executor, tmp_path / "run", Chat, [LOOK, Status(400)])
    export_trajectories([tmp_path / "run"], tmp_path / "out")

    (line,), _ = exported(tmp_path / "out")
    assert line["metadata"]["reward"]["total"] is None


def test_namesakes_stay_apart_a_damaged_log_is_named_and_nothing_is_written_over(tmp_path):
    runs = [shutil.copytree(FIXTURES / "run_v1", tmp_path / name / "run") for name in "abc"]
    next(runs[2].rglob("events.jsonl")).write_text("junk\n")

    with pytest.warns(UserWarning, match="line 1"):
        assert export_trajectories([*runs, runs[0]], tmp_path / "out") == 2
    assert len(exported(tmp_path / "out")[1]) == 2
    with pytest.raises(UsageError, match="already holds"):
        export_trajectories(runs, tmp_path / "out")
    with pytest.raises(UsageError, match="not a run folder"):
        export_trajectories([tmp_path / "a"], tmp_path / "other")
