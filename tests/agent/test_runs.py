"""Run folders, the checks before a run, and the two models that are no language model."""

import asyncio
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.episodes import FIXED, PROBLEM, UNFINISHED, all_text, only_log, play
from support.model_server import KEY, ModelServer
from support.model_wire import Chat, Responses, Say, call

from kettle.agent.model import ModelConfig
from kettle.agent.plan import Plan, resolve
from kettle.common.errors import MachineError, UsageError
from kettle.problems.catalog import find_problems
from kettle.records.events import Budget, ModelReplied, ToolFinished
from kettle.records.job import Settings
from kettle.runs.folder import RunFolder
from kettle.runs.run_file import Run
from kettle.search.run import run_problems

SUBMIT = call("submit_kernel", UNFINISHED)


def run(executor, folder, plan, problems=(PROBLEM,)):
    return asyncio.run(run_problems(executor, problems, plan, folder))


def tool_names(events):
    return [event.name for event in events if isinstance(event, ToolFinished)]


def test_a_run_records_its_settings_and_keeps_namesakes_apart(executor, tmp_path):
    with ModelServer(Chat, [SUBMIT] * 2) as server:
        plan = Plan(server.config(), tools="single", settings=Settings(precision="tf32"))
        endings = run(executor, tmp_path, plan, [PROBLEM] * 2)

    assert list(endings) == ["masked_sum", "masked_sum-2"]
    assert {log.parent.name for log in RunFolder(tmp_path).logs()} == set(endings)
    recorded = Run.model_validate_json((tmp_path / "run.json").read_text())
    assert (recorded.backend, recorded.tools) == ("cpp", ("submit_kernel",))
    assert recorded.settings.precision == "tf32" and server.url not in all_text(tmp_path)


def test_a_run_that_cannot_be_resumed_is_never_written_over(executor, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "run_v1", tmp_path, dirs_exist_ok=True)
    before = all_text(tmp_path)

    with pytest.raises(UsageError, match="never writes over a run"):
        play(executor, tmp_path, Chat, [SUBMIT])
    assert all_text(tmp_path) == before


def test_a_file_is_no_run_folder(executor, tmp_path):
    (tmp_path / "file").touch()

    with pytest.raises(UsageError, match="Cannot use the run folder"):
        play(executor, tmp_path / "file", Chat, [])


def test_any_problem_name_gives_a_safe_new_folder(tmp_path):
    (tmp_path / "episodes").mkdir()

    @settings(max_examples=100)
    @given(st.text() | st.sampled_from(["..", "../../x", "/", "-rf", "a" * 5000]))
    def check(name):
        before = set((tmp_path / "episodes").iterdir())
        folder = tmp_path / "episodes" / RunFolder(tmp_path).new_episode(name)
        assert set((tmp_path / "episodes").iterdir()) - before == {folder}
        assert re.fullmatch(r"\w[\w-]{0,110}", folder.name, re.ASCII)

    check()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"spec": "gpt-9"}, "is not a model"),
        ({"spec": "openai/"}, "is not a model"),
        ({"spec": "replay/absent.jsonl"}, "Cannot read absent.jsonl"),
        ({"spec": "shipped"}, "built-in problems only"),
        ({"backend": "cuda"}, "needs an NVIDIA GPU"),
        ({"settings": Settings(sizes=("huge",))}, "no size 'huge'"),
        ({"tools": "compile"}, "no tool or tool set 'compile'"),
        ({"base_url": "127.0.0.1"}, "must be a URL"),
        ({"extra_body": {"api_key": KEY}}, "holds the key"),
        ({"key_variable": "ABSENT_KEY"}, "ABSENT_KEY is not set"),
        ({"key_variable": KEY}, "and not the key"),
        ({"budget": Budget(max_cost_usd=1)}, "needs the prices"),
    ],
)
def test_a_plan_that_cannot_work_costs_nothing(executor, tmp_path, changes, words):
    model = {name: value for name, value in changes.items() if name in ModelConfig.model_fields}
    plan = {name: value for name, value in changes.items() if name not in model}
    with ModelServer(Chat, []) as server, pytest.raises(UsageError, match=words):
        run(executor, tmp_path, Plan(server.config(**model), **plan))

    assert not server.requests and not list(tmp_path.iterdir())


def test_a_required_sandbox_that_the_host_lacks_costs_nothing(executor):
    machine = asyncio.run(executor.machine()).model_copy(update={"sandbox_missing": ("seccomp",)})
    plan = Plan(ModelConfig(spec="chat/a"), settings=Settings(require_sandbox=True))

    with pytest.raises(MachineError, match="lacks seccomp"):
        resolve(plan, machine, [PROBLEM])


def test_shipped_takes_the_tuned_solution_through_the_tools(executor, tmp_path):
    problems = find_problems("collectives/masked_sum")
    (ended,) = run(
        executor, tmp_path, Plan(ModelConfig(spec="shipped"), tools="all"), problems
    ).values()

    events = only_log(tmp_path)
    assert tool_names(events) == [tool.name for tool in events[0].tools]
    assert all(event.ok for event in events if isinstance(event, ToolFinished))
    assert "No language model" in events[1].reply.text and events[1].reply.usage is None
    assert ended.result.verdict == "correct"


@pytest.mark.parametrize(
    ("kind", "names", "backend"),
    [
        ("cpu", ["core/rms_norm"], "cpp"),
        ("cuda", ["collectives/mean"], "cuda"),
        ("cuda", ["collectives/mean", "core/rms_norm"], "triton"),
    ],
)
def test_shipped_chooses_a_backend_that_it_has_solutions_in(executor, kind, names, backend):
    machine = asyncio.run(executor.machine())
    device = machine.device.model_copy(update={"kind": kind})
    versions = machine.versions | {"triton": "3.6"}
    machine = machine.model_copy(update={"device": device, "versions": versions})
    problems = [problem for name in names for problem in find_problems(name)]

    assert resolve(Plan(ModelConfig(spec="shipped")), machine, problems).backend == backend


def test_shipped_submits_within_a_small_budget(executor, tmp_path):
    plan = Plan(
        ModelConfig(spec="shipped"), budget=Budget(max_turns=2), settings=Settings(timing=False)
    )
    run(executor, tmp_path, plan, find_problems("collectives/masked_sum"))

    assert tool_names(only_log(tmp_path)) == ["get_gpu_specs", "submit_kernel"]


def test_a_replay_runs_the_recorded_calls_for_real(executor, tmp_path):
    script = [call("profile_kernel", FIXED), Say(text="Hm."), call("submit_kernel", FIXED)]
    first = play(executor, tmp_path / "first", Responses, script, tools="all")
    (log,) = RunFolder(first.folder).logs()
    # The same calls on a problem whose answer differs.
    other = PROBLEM.model_copy(update={"source": PROBLEM.source.replace("x * mask", "x * ~mask")})
    (ended,) = run(
        executor, tmp_path / "again", Plan(ModelConfig(spec=f"replay/{log}")), [other]
    ).values()

    events = only_log(tmp_path / "again")
    assert tool_names(events) == ["profile_kernel", "submit_kernel"] and events[2].ok
    assert (first.ended.result.verdict, ended.result.verdict) == ("correct", "incorrect")
    assert all(event.reply.usage is None for event in events if isinstance(event, ModelReplied))


def test_a_replay_ends_with_its_recording(executor, tmp_path):
    play(executor, tmp_path / "first", Chat, [call("get_gpu_specs")], budget={"max_turns": 1})
    (log,) = RunFolder(tmp_path / "first").logs()
    plan = Plan(ModelConfig(spec=f"replay/{log}"), budget=Budget(max_turns=5))
    (ended,) = run(executor, tmp_path / "again", plan).values()

    assert ended.ending == "gave_up" and "recording ends" in ended.message
