"""The multi-turn environment."""

import json
import runpy
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.episodes import FIXED, PROBLEM, UNFINISHED, FlakyExecutor, only_log

from kettle.common.errors import UsageError
from kettle.executor.opening import lending
from kettle.records.events import Reply
from kettle.records.result import Result
from kettle.rl.actions import read_action
from kettle.tools.table import TOOLS

gymnasium = pytest.importorskip("gymnasium")

from gymnasium.utils.env_checker import check_env  # noqa: E402

from kettle.rl.environment import KernelEnv  # noqa: E402

CHEAT = PROBLEM.source.replace("class Model(", "class ModelNew(")  # it has no kernel of its own
SPECS = [tool.spec() for tool in TOOLS.values()]


@pytest.fixture(autouse=True)
def warm_judge(executor):
    with lending(executor):
        yield


def written(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def tagged(name, **arguments):
    """As the chat templates of Qwen 3.5 and Qwen3-Coder write a call."""
    values = {k: json.dumps(v) if isinstance(v, list) else v for k, v in arguments.items()}
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def calls_in(completion):
    calls = read_action(completion, 1, SPECS).calls
    return [(call.name, json.loads(call.arguments)) for call in calls]


def test_it_passes_gymnasiums_own_checks_and_draws_problems_by_the_seed():
    env = KernelEnv("collectives")
    check_env(env, skip_render_check=True)

    drawn = [env.reset(seed=seed)[1]["problem"] for seed in (*range(8), *range(8))]
    assert drawn[:8] == drawn[8:] and len(set(drawn)) > 1
    assert env.reset(options={"problem": drawn[0]})[1]["problem"] == drawn[0]


def test_the_example_earns_a_reward_with_its_parts(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/rl_environment.py"))["main"]()

    assert "(correct 1.0, speed " in capsys.readouterr().out


def test_a_cheat_earns_nothing_even_after_a_passed_check(tmp_path):
    env = KernelEnv(PROBLEM.source, timing=False, out=tmp_path)
    (system, user), opening = env.reset()
    assert PROBLEM.source in user["content"] and "secret seeds" in system["content"]
    assert opening["tools"][-1]["function"]["name"] == "submit_kernel"

    function = {"name": "run_correctness", "arguments": {"kernel_code": FIXED}}
    (answer,), *rest = env.step(
        {"content": None, "tool_calls": [{"id": "a", "function": function}]}
    )
    assert answer["tool_call_id"] == "a" and answer["content"].startswith("correct")
    assert rest == [0, False, False, {}]
    _, reward, terminated, truncated, info = env.step(written("submit_kernel", kernel_code=CHEAT))

    assert (reward, terminated, truncated) == (0, True, False)
    assert info["reward"].result.verdict == "rejected" == only_log(tmp_path)[-1].result.verdict
    with pytest.raises(UsageError, match="reset"):
        env.step("")


def test_slips_are_answered_and_the_last_turn_truncates():
    env = KernelEnv(PROBLEM.source, max_turns=2)
    env.reset()

    (slip, warning), *_ = env.step('<tool_call>{"name": "static_check", "arguments": {"kernel')
    assert "not valid JSON" in slip["content"] and "last turn" in warning["content"]
    with pytest.raises(UsageError, match="An action is"):
        env.step({"tool_calls": [5]})
    assert env.step("Hm.")[1:4] == (0, False, True)


def test_a_machines_fault_gives_no_reward(executor):
    with lending(FlakyExecutor(executor, 2)):
        env = KernelEnv(PROBLEM.source)
    env.reset()

    assert env.step(written("submit_kernel", kernel_code=UNFINISHED))[1:4] == (None, False, True)


def test_a_policy_cannot_leave_by_a_fault_that_it_provokes(executor):
    class Full:
        machine = executor.machine

        async def submit(self, job, progress=None):
            if job.solution == UNFINISHED:
                return Result(verdict="harness_error", reason="out_of_memory", message="Full.")
            return await executor.submit(job, progress)

    with lending(Full()):
        env = KernelEnv(PROBLEM.source)
    env.reset()

    assert env.step(written("run_correctness", kernel_code=UNFINISHED))[1:4] == (0, False, False)
    cuda = FIXED.replace("functions=", "with_cuda=True, functions=")
    _, reward, terminated, _, info = env.step(written("submit_kernel", kernel_code=cuda))
    assert (reward, terminated, info["reward"].result.reason) == (0, True, "wrong_backend")


def test_a_qwen_call_runs_with_its_arguments_typed_and_one_cut_off_does_not():
    env = KernelEnv(PROBLEM.source, tools="static_check")
    env.reset()
    edit = tagged("static_check", kernel_id="k1", edits=[{"search": "12", "replace": "34"}])
    cut_off = edit.replace("static_check", "submit_kernel").partition("34")[0]

    answers, _, terminated, *_ = env.step(tagged("static_check", kernel_code=12) + edit + cut_off)
    first, second, third = (answer["content"] for answer in answers)
    assert "id: k1" in first and "id: k2" in second and "did not run" in third and not terminated


TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "</parameter>", "</function>"]
CODE_WITH_TAGS = st.lists(
    st.sampled_from([*TAGS, "<tool_call>{}</tool_call>", "<tool_call><function=f>"]).flatmap(
        lambda tag: st.sampled_from([f"# {tag} x\n", f'x = "{tag}"\n', f"x = ' {tag}'\n"])
    ),
    max_size=4,
).map(lambda lines: "".join(["class ModelNew: pass\n", *lines]))


@given(CODE_WITH_TAGS, st.sampled_from([written, tagged]))
def test_tags_inside_code_are_code(code, form):
    draft, call = form("submit_kernel"), form("static_check", kernel_code=code)
    prose = f"I use `<tool_call>` for:\n```python\n{code}```"
    completion = f"<think>{draft}</think>\n{prose}\n{call}\n{form('roofline')}<|im_end|>"

    assert calls_in(completion) == [("static_check", {"kernel_code": code}), ("roofline", {})]
    assert read_action(completion, 1, SPECS).text == prose
    assert read_action(code, 1, ()).text == code.strip()


PIECES = [*TAGS, "<function=static_check>", "<parameter=edits>", "\ud800", "{", '{"name": 5}', "[]"]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=5)).map("".join))
def test_any_completion_is_a_reply_that_can_be_logged(completion):
    reply = read_action(completion, 1, SPECS)

    assert Reply.model_validate_json(reply.model_dump_json()) == reply
