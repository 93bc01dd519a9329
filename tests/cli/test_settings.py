"""Each setting is declared once. These fail when a view lacks one, or has one out of its scope."""

import inspect
import re
import subprocess
import sys

import pytest
import typer
from pydantic import ValidationError
from typer.testing import CliRunner

import kettle
from kettle.agent.model import ModelConfig
from kettle.agent.plan import Plan, make_plan
from kettle.cli.app import build_app
from kettle.cli.options import as_flag
from kettle.cli.settings import with_settings
from kettle.common.errors import UsageError
from kettle.records.events import Budget, ModelOptions
from kettle.records.job import Placement, Settings
from kettle.records.options import declared
from kettle.search.options import Search
from kettle.serve.http.api import EvaluationRequest
from kettle.sweep.config import ModelEntry, ProblemsEntry, SweepConfig

COMMANDS = typer.main.get_command(build_app()).commands


def offered(command):
    return {each.name for each in COMMANDS[command].params if not each.hidden}


def plan_of(*arguments):
    plans, app = [], typer.Typer()
    app.command()(with_settings(lambda plan: plans.append(plan)))
    CliRunner().invoke(app, arguments, catch_exceptions=False)
    return plans[0]


@pytest.mark.parametrize("record", [Settings, Placement, Budget, ModelOptions, ModelConfig])
def test_every_field_is_declared(record):
    assert {each.path[0] for each in declared(record).values()} == set(record.model_fields)


def test_no_two_settings_share_a_keyword():
    parts = [Settings, Budget, ModelConfig]
    keywords = [key for record in [*parts, Placement] for key in declared(record)]
    keywords += [key for key, each in declared(Plan).items() if len(each.path) == 1]
    assert len(keywords) == len(set(keywords))


def test_the_commands_offer_the_settings():
    for command in ("eval", "compile", "run", "problems", "sweep", "regrade", "mcp", "serve"):
        assert offered(command) >= {*declared(Settings), "device", "readable"}
    assert offered("run") >= set(declared(Plan))
    assert offered("serve") >= set(declared(Placement))
    assert "precision" in offered("lint")


def test_roofline_still_takes_but_does_not_offer_what_it_has_no_use_for():
    unused = {each.name for each in COMMANDS["roofline"].params} - offered("roofline")
    assert unused >= {"baseline", "classic", "strict", "timing", "energy"}


def test_a_sweep_has_a_key_for_each_setting():
    tables = {"settings": Settings, "budget": Budget, "model": ModelEntry, "start": ProblemsEntry}
    for keyword, setting in declared(Plan).items():
        keys = tables.get(setting.path[0], SweepConfig).model_fields
        assert {keyword, f"{keyword}s", *setting.path[1:2]} & set(keys), keyword
    assert set(declared(Placement)) <= set(SweepConfig.model_fields)


def test_python_takes_the_settings_and_names_them_for_a_wrong_one():
    for call, owners in (
        (lambda: kettle.evaluate("core/softmax", "", wrong=1), [Settings]),
        (lambda: kettle.RewardFunction(wrong=1), [Settings]),
        (lambda: kettle.optimize("core/softmax", model="shipped", wrong=1), [Plan, Search]),
    ):
        names = [name for owner in owners for name in declared(owner)]
        with pytest.raises(UsageError, match=f"Choose from: {', '.join(names)}.$"):
            call()
    for entry in (kettle.evaluate, kettle.optimize, kettle.RewardFunction, kettle.new):
        assert {"device", "readable"} <= set(inspect.signature(entry).parameters)


def test_http_takes_the_settings_in_its_scope_and_no_others():
    in_scope = {each.path[0] for each in declared(Settings).values() if each.option.http}
    assert set(EvaluationRequest.model_fields) == in_scope | {"problem", "solution", "timeout_s"}
    for name in ("readable", "limits", "require_sandbox", "world_size", "device"):
        with pytest.raises(ValidationError, match="extra_forbidden"):
            EvaluationRequest(problem="", solution="", **{name: None})


def test_flags_and_keywords_make_the_same_plan(tmp_path):
    start = tmp_path / "start.py"
    start.write_text("```python\nclass ModelNew: ...\n```\n")
    flags = (
        "--model shipped --size a,b --no-timing --timeout 5 --limit build_s=9 --limit processes=7 "
        "--max-cost 2 --prices input=1,output=2 --no-fallback --tools single --top-p 0.5"
    )
    plan = plan_of(*flags.split(), "--extra-body", '{"k": 1}', "--start-from", str(start))

    assert plan == make_plan(
        {"model": "shipped", "size": ["a", "b"], "timing": False, "timeout": 5, "top_p": 0.5}
        | {"limits": {"build_s": 9, "processes": 7}, "max_cost_usd": 2, "fallback": False}
        | {"prices": {"input": 1, "output": 2}, "tools": ["single"], "extra_body": {"k": 1}}
        | {"start_from": start.read_text()}
    )
    assert (plan.settings.limits.run_s, plan.settings.limits.processes) == (5, 7)
    assert plan.start.source.strip() == "class ModelNew: ..."
    assert plan.budget.model_fields_set == {"max_cost_usd"}


def test_given_settings_replace_stored_ones_even_with_a_default():
    stored = Settings(precision="bf16", strict=True, limits={"build_s": 9})
    given = plan_of("--model", "shipped", "--precision", "fp32", "--timeout", "5").settings
    assert stored.updated(given) == Settings(strict=True, limits={"build_s": 9, "run_s": 5})


def test_a_flag_leaves_out_the_unit():
    assert as_flag("request_timeout_s") == "--request-timeout"
    assert as_flag("device", "cpu") == "--device cpu"


def test_the_list_of_commands_loads_no_record():
    command = [sys.executable, "-X", "importtime", "-m", "kettle", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert "Grade one solution" in done.stdout
    assert "typer" in done.stderr and "pydantic" not in done.stderr


@pytest.mark.parametrize("name", ["evaluate", "optimize", "RewardFunction", "KernelEnv"])
def test_help_lists_the_keywords_that_are_taken(name):
    function = getattr(kettle, name)
    arguments = {"evaluate": ("", ""), "RewardFunction": ()}.get(name, ("collectives/mean",))
    with pytest.raises(UsageError, match="Unknown setting") as refusal:
        function(*arguments, **{"model": "shipped"} if name == "optimize" else {}, zzz=1)

    taken = str(refusal.value).partition("Choose from: ")[2].rstrip(".").split(", ")
    assert re.findall(r"(?m)^ +(\w+): ", function.__doc__) == taken
