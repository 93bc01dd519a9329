"""The Python interface, from a script, async code and a notebook."""

import asyncio
import inspect
import os
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel
from packaging.requirements import Requirement
from support import episodes
from support import small_problems as problems
from support.cases import kernels, solution
from support.model_server import ModelServer, Silence
from support.model_wire import Chat, Say

import kettle
from kettle.agent.plan import Plan
from kettle.common import extras
from kettle.records.job import Settings
from kettle.records.options import declared
from kettle.runs.events_file import read_events
from kettle.runs.folder import RunFolder

GRADING = (
    "precision size baseline timing classic strict energy seed world_size timeout limits "
    "require_sandbox"
)
EPISODE = "base_url backend tools start_from max_turns max_tool_calls hide_speedup prompts"
SURFACE = {
    "evaluate": "problem solution device readable progress settings",
    "evaluate_many": "problem solutions device readable progress settings",
    "optimize": "problem model model_options budget out device readable progress settings",
    "new": "path module args kwargs examples fixed overwrite device readable",
    "export": "run problem out overwrite format device readable progress settings",
    "survey": "model use progress",
    "accelerate": "model use out llm budget model_options timing readable progress",
    "apply": "model folder",
    "Episode": "ending message folder report result solution best",
}
OTHER_NAMES = """
    evaluate_async evaluate_many_async optimize_async KettleError Result Reward RewardFunction
    KernelEnv
"""


def honest():
    def forward(x):
        return kernels.leaky(x, 0.1)


def test_the_public_surface():
    assert sorted(kettle.__all__) == sorted([*SURFACE, *OTHER_NAMES.split()])
    for name, parameters in SURFACE.items():
        assert list(inspect.signature(getattr(kettle, name)).parameters) == parameters.split()
    assert set(declared(Settings)) >= set(GRADING.split())
    assert set(declared(Plan)) >= {*GRADING.split(), *EPISODE.split()}


def test_every_name_imports_without_torch_and_a_missing_extra_names_its_command():
    code = (
        "import sys; sys.modules['gymnasium'] = None\n"
        "from importlib import metadata; installed = metadata.distributions\n"
        "metadata.distributions = lambda name='': installed(name=name.replace('gymnasium', '?'))\n"
        "from kettle import *\n"
        "assert 'torch' not in sys.modules\n"
        "KernelEnv('core')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.stderr.endswith("-m pip install 'gymnasium>=1.0'\n"), done.stderr


def test_the_extras_are_those_of_the_package(monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    declared = {
        name: sorted(need.partition(";")[0] for need in needs)
        for name, needs in project["optional-dependencies"].items()
        if name not in ("all", "dev")
    }
    for name, needs in declared.items():
        asked = shlex.split(extras.install_command(name))[4:]
        assert set(map(Requirement, asked)) == set(map(Requirement, needs))
    for oldest, found in (("2", True), ("999", False)):
        needs = [f"pydantic>={oldest}; extra == 'rl'"]
        monkeypatch.setattr(extras.metadata, "requires", lambda _, needs=needs: needs)
        assert extras.has_extra("rl") == found


def test_evaluate_takes_paths_or_text_and_works_in_an_event_loop(tmp_path):
    (path := tmp_path / "solution.py").write_text(solution(honest))
    steps, quick = [], {"device": "cpu", "timing": False}

    async def program():
        blocking = kettle.evaluate(problems.relu.source, path, **quick)
        job = kettle.evaluate_async(
            problems.leaky.source, path.read_text(), seed=7, progress=steps.append, **quick
        )
        task, ticks = asyncio.ensure_future(job), 0
        while not task.done():
            await asyncio.sleep(0.001)
            ticks += 1
        return blocking, task.result(), ticks

    wrong, right, ticks = asyncio.run(program())
    assert (wrong.verdict, right.verdict, right.environment.seed) == ("incorrect", "correct", 7)
    assert ticks > 1 and steps


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({"precision": "int4"}, "'int4' for precision"),
        ({"sizes": "large"}, "Unknown setting 'sizes'.* size,"),
        ({"timeout": 0}, "0 for timeout"),
        ({"limits": {"run_s": 0}}, "0 for run_s"),
        ({"limits": [1]}, "NAME=VALUE"),
        ({"limits": 1}, "takes a dict"),
        ({"size": 1}, "size: it takes a name"),
        ({"device": 0}, "cuda:N"),
        ({"readable": 1}, "A path is"),
        ({"device": "tpu"}, "cuda:N"),
        ({"readable": "no/such/folder"}, "does not exist"),
        ({"problem": object()}, "kettle.new makes"),
        ({"solution": "missing.py"}, "Cannot read"),
    ],
)
def test_bad_arguments_are_named(arguments, says):
    with pytest.raises(kettle.KettleError, match=says):
        kettle.evaluate(**{"problem": problems.leaky.source, "solution": "pass\n"} | arguments)


def test_an_unknown_keyword_is_refused_whatever_its_value():
    with pytest.raises(kettle.KettleError, match="Unknown setting 'max_turn'"):
        kettle.optimize("collectives/mean", model="shipped", max_turn=None)


def test_optimize_returns_the_kernel_and_writes_a_report(tmp_path):
    episode = kettle.optimize("collectives/masked_sum", model="shipped", device="cpu", out=tmp_path)
    assert (episode.verdict, episode.ending, episode.folder) == ("correct", "submitted", tmp_path)
    assert "class ModelNew" in episode.solution and episode.report.is_file()


def test_optimize_passes_its_settings_on_and_logs_a_cancellation(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy")

    async def program(server):
        task = asyncio.ensure_future(
            kettle.optimize_async(
                episodes.PROBLEM.source,
                model=server.spec,
                base_url=server.url,
                model_options={"temperature": 0.25},
                tools=["compile_kernel", "submit_kernel"],
                max_turns=5,
                budget={"max_tool_calls": 4},
                precision="bf16",
                device="cpu",
                out=tmp_path,
            )
        )
        while len(server.requests) < 2 and not task.done():
            await asyncio.sleep(0.01)
        task.cancel()
        await task

    script = [Say(text="Let me think."), Silence()]
    with ModelServer(Chat(), script) as server, pytest.raises(asyncio.CancelledError):
        asyncio.run(program(server))
    started, *_, ended = read_events(*RunFolder(tmp_path).logs())
    assert (started.budget.max_turns, started.budget.max_tool_calls) == (5, 4)
    assert (started.settings.precision, len(started.tools)) == ("bf16", 2)
    assert (server.requests[0]["temperature"], ended.ending) == (0.25, "interrupted")


def test_python_exits_without_waiting_for_a_judge():
    code = (
        "import kettle, threading\n"
        "heard, endless = threading.Event(), 'import time\\ntime.sleep(3000)'\n"
        "given = dict(device='cpu', timing=False, timeout=3000, progress=lambda _: heard.set())\n"
        "grade = lambda: kettle.evaluate('core/softmax', endless, **given)\n"
        "threading.Thread(target=grade, daemon=True).start()\n"
        "assert heard.wait(200)"
    )
    subprocess.run([sys.executable, "-c", code], timeout=300, check=True)


CELLS = [
    "import dataclasses, torch, kettle\nfrom torch import nn",
    "@dataclasses.dataclass\nclass Options:\n    slope: float",
    "class Leaky(nn.Module):\n    def forward(self, x):\n        return x  # replaced below",
    "%time 1\nclass Leaky(nn.Module):\n    options = Options(0.1)\n\n"
    "    def forward(self, x):\n        return nn.functional.leaky_relu(x, self.options.slope)",
    "problem = kettle.new('leaky.py', Leaky(), torch.randn(4, 64), device='cpu')",
    f"source = {solution(honest)!r}\n"
    "result = await kettle.evaluate_async(problem, source, device='cpu', timing=False)\n"
    "assert result.verdict == 'correct', result.message",
]


@pytest.mark.slow
def test_a_notebook_grades_a_class_from_its_own_cells(tmp_path):
    homes = {name: str(tmp_path) for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR")}
    manager, client = start_new_kernel(300, cwd=str(tmp_path), env=os.environ | homes)
    try:
        for cell in CELLS:
            reply = client.execute(cell, reply=True, timeout=500)["content"]
            assert reply["status"] == "ok", reply.get("evalue")
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
