import asyncio
import itertools
import re
from pathlib import Path
from typing import get_args

import pytest
from support.episodes import PROBLEM, UNFINISHED, play
from support.model_wire import Chat, Say, call

from kettle.agent.prompts import Prompts
from kettle.backends.table import BACKENDS
from kettle.common.errors import UsageError
from kettle.records.device import Device, Machine
from kettle.records.events import Budget, StartingPoint
from kettle.records.job import Job, Precision, Problem, Settings
from kettle.runs.folder import RunFolder
from kettle.tools.table import TOOL_SETS, TOOLS, select_tools

GAP = Problem(
    name="gap",
    source="""\
import torch

class Model(torch.nn.Module):
    def forward(self, a, b):
        return (a - b) ** 2

def get_inputs():
    return [torch.randn(7, 300), torch.randn(7, 300)]

def get_init_inputs():
    return []
""",
)


def opening(backend, kind, tools="default", problem=GAP, start=None, **settings):
    device = Device(kind=kind, name="Imaginary 9", memory_bytes=2**30)
    machine = Machine(device=device, versions={}, sandbox=())
    return Prompts().opening(
        problem, backend, machine, Settings(**settings), select_tools(tools), Budget(), start
    )


def prompt(*choices, **settings):
    return opening(*choices, **settings)[0]


def grade_example(executor, backend, kind, backward=False):
    text = prompt(backend, kind, backward=backward)
    assert ("upstream gradient" in text) == backward
    (example,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    settings = Settings(timing=False, backward=backward, strict=True)
    job = Job(task="evaluate", problem=GAP, solution=example, settings=settings)
    return asyncio.run(executor.submit(job))


def test_every_prompt_states_the_contract_and_names_only_offered_tools():
    choices = BACKENDS, ("cpu", "cuda"), [*TOOL_SETS, "one_shot"], get_args(Precision)
    for backend, kind, tools, precision in itertools.product(*choices):
        text = prompt(backend, kind, tools, precision=precision)
        assert f"The contract is {precision}." in text
        assert "Imaginary 9" in text and "secret seeds" in text
        assert {name for name in TOOLS if name in text} <= set(select_tools(tools))


def test_the_prompt_promises_a_timing_only_where_there_is_one():
    assert "device time" in prompt("triton", "cuda") and "wall-clock" in prompt("cpp", "cpu")
    assert "speedup" not in prompt("triton", "cpu") + prompt("cpp", "cpu", timing=False)


def test_the_task_shows_each_size_and_takes_the_source_as_text():
    source = "{{ not_a_variable }} <b>&"
    problem = PROBLEM.model_copy(update={"source": source, "sized_sources": {"xl": "N = 99"}})
    _, text = opening("cpp", "cpu", problem=problem, sizes=("small", "xl"))

    assert source in text and 'SIZES["small"]' in text and "N = 99" in text
    assert 'Speed counts at the size "xl"' in text


@pytest.mark.parametrize("backend", ["cpp", "triton"])
@pytest.mark.parametrize("backward", [False, True])
def test_the_example_is_correct(executor, backend, backward):
    if backend == "triton" and "triton" not in asyncio.run(executor.machine()).versions:
        pytest.skip("Triton is not installed")
    result = grade_example(executor, backend, "cpu", backward)

    assert result.verdict == "correct", result.message


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize("backward", [False, True])
def test_the_example_is_correct_on_a_gpu(gpu_executor, backend, backward):
    result = grade_example(gpu_executor, backend, "cuda", backward)

    assert result.verdict == "correct", result.message


def test_a_starting_kernel_is_shown_whole_and_a_source_gpu_makes_it_a_port():
    source = 'DOC = """\n```\n"""\n'
    _, plain = opening("cuda", "cuda", start=StartingPoint(source=source))
    _, port = opening("cuda", "cuda", "one_shot", start=StartingPoint(source=source, gpu="Old 7"))

    assert f"````python\n{source}````" in plain and "`start`" in plain and "Port" not in plain
    assert "Old 7" in port and "Port it to this device, Imaginary 9" in port
    assert "kernel_id" not in port


def test_ranks_are_stated_only_where_there_are_several():
    assert "4 ranks" in prompt("cuda", "cuda", world_size=4) and "rank" not in prompt("cpp", "cpu")


def test_a_replaced_template_is_sent_and_the_others_stay(executor, tmp_path):
    (tmp_path / "task.md.jinja").write_text("\ufeffSpeed up {{ problem.name }} in {{ backend }}.")
    script = [call("submit_kernel", UNFINISHED)]
    played = play(executor, tmp_path / "run", Chat, script, prompts=tmp_path)

    assert played.server.told() == ["Speed up masked_sum in cpp."]
    assert "secret seeds" in played.events[0].system_prompt


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("task.md.jinja", "{{ problme }}", "'problme' is undefined"),
        ("system.md.jinja", "\n{% if %}", "system.md.jinja, line 2"),
        ("feedback.md.jinja", "{% if kind == 'no_call' %}Call.{% endif %}", "gives no text"),
        ("sytem.md.jinja", "Hello", "sytem.md.jinja, which is not a template"),
        ("notes.txt", "Hello", "holds no template"),
    ],
)
def test_a_bad_template_is_refused_before_any_work(executor, tmp_path, name, text, words):
    (tmp_path / name).write_text(text)

    with pytest.raises(UsageError, match=words):
        play(executor, tmp_path / "run", Chat, [], prompts=tmp_path)
    assert not (tmp_path / "run").exists()


def test_advice_fits_the_backend_and_the_card_and_comes_only_with_the_benchmark():
    ((_, log),) = RunFolder(Path(__file__).parents[1] / "fixtures" / "run_v1_gpu").episodes()

    def on_hopper(backend, tools):
        machine, names = log.started.machine, select_tools(tools)
        return Prompts().opening(GAP, backend, machine, Settings(), names, Budget())[0]

    assert "sm_90a" in on_hopper("cuda", "default") and "Per SM" in on_hopper("cuda", "default")
    assert "sm_90a" not in on_hopper("triton", "default") + prompt("cuda", "cuda")
    assert "tl.dot" in on_hopper("triton", "default") and "omp simd" in prompt("cpp", "cpu")
    assert "Per SM" not in on_hopper("cuda", "popcorn")
    for tools in ("popcorn", "popcorn_all", "single", "one_shot"):
        assert "Advice" not in on_hopper("cuda", tools)


@pytest.mark.parametrize("hide_speedup", [False, True])
def test_the_task_has_what_was_measured(executor, tmp_path, hide_speedup):
    source = GAP.source.replace("torch.randn(7, 300)]", "torch.randn(N, 7).T]").replace("300", "N")
    sizes = "N = 3\nSIZES = {'small': {'N': 5}, 'large': {'N': 300}}\n"
    settings = Settings(sizes=("large",) if hide_speedup else ("small", "large"))
    plan = {"tools": "default", "settings": settings, "hide_speedup": hide_speedup}
    problem = GAP.model_copy(update={"source": sizes + source})
    played = play(
        executor, tmp_path, Chat, [Say(stop="refused", text="No.")], problem=problem, **plan
    )

    measured = played.server.told(0)[0].partition("## Measured")[2]
    assert "inputs[0]: float32[7, 300], contiguous" in measured
    assert "inputs[1]: float32[7, 300], strides [1, 7], offset 0" in measured
    assert measured.count("The floor for") == len(settings.sizes) and "aten::sub" in measured
    assert (
        ("float32[7, 5]" in measured) == ("Eager PyTorch takes" in measured) == (not hide_speedup)
    )
