"""`show_compiled_reference`, and the compiled baselines' times in the prompt."""

import asyncio

import pytest
from support import small_problems
from support.paper_judge import PaperJudge

from kettle.agent.briefing import Briefings
from kettle.agent.model import ModelConfig
from kettle.agent.plan import Plan
from kettle.executor.grader import Grader
from kettle.problems.catalog import find_problem
from kettle.records.job import Settings
from kettle.tools.table import call_tool, select_tools
from kettle.tools.workbench import Workbench

TOOL = "show_compiled_reference"
# What Inductor does, without its half a minute of compiling.
GENERATED = '''
class async_compile:
    cpp_pybinding = staticmethod(lambda types, source: lambda x: __import__("time").sleep(0.002))
cpp_fused_0 = async_compile.cpp_pybinding(["float*"], r"""extern "C" void kernel(float* x) {}""")
def call(args):
    (x,) = args
    args.clear()
    cpp_fused_0(x)
    cpp_fused_0(x)
    del x
'''
OWN_COMPILER = f"""
def compile(model, mode):
    from torch._inductor.codecache import PyCodeCache
    graph = PyCodeCache.load({GENERATED!r})
    return lambda x: graph.call([x]) or model(x)
torch.compile = compile
"""


def shown(executor, problem, **bench):
    bench = Workbench(Grader(executor), problem, bench.pop("settings", Settings()), **bench)
    return asyncio.run(call_tool(bench, TOOL, {}))


def leaky_with(more):
    return small_problems.leaky.model_copy(update={"source": small_problems.leaky.source + more})


def test_each_kernel_has_its_source_and_the_time_of_all_its_runs(executor):
    result = shown(executor, leaky_with(OWN_COMPILER))

    (kernel,) = result.outcome.kernels
    assert result.ok and kernel.time_us >= 4000 and result.outcome.time_us >= 4000
    assert 'cpp_fused_0:\nextern "C" void kernel' in result.text
    assert "x, = args\n    cpp_fused_0(x)\n    cpp_fused_0(x)\n\n" in result.text


def test_a_reference_that_does_not_compile_is_no_fault_of_the_problem(executor):
    result = shown(executor, leaky_with("\ntorch.compile = lambda model, mode: 1 / 0\n"))
    assert not result.ok and not result.outcome.failure and "ZeroDivisionError" in result.text


def test_it_is_neither_offered_nor_run_where_the_speedup_is_hidden():
    assert TOOL in select_tools("all") and TOOL not in select_tools("all", hide_speedup=True)
    result = shown(judge := PaperJudge(), small_problems.leaky, hide_speedup=True)
    assert not result.ok and not judge.others


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inductors_own_code_is_shown_from_its_cache_too_and_timed_in_the_prompt(
    executor_for_device, device
):
    softmax, settings = find_problem("core/softmax"), Settings(baselines=("eager", "compile"))
    for _ in range(2):
        result = shown(executor_for_device, softmax, settings=settings)
        slowest = result.outcome.kernels[0]
        assert ("@triton.jit" if device == "cuda" else 'extern "C"') in slowest.source
        assert slowest.time_us and ("num_warps" in slowest.config) == (device == "cuda")
        assert slowest.name in result.outcome.call
    plan = Plan(ModelConfig(spec="mcp"), settings=settings)
    briefing = asyncio.run(Briefings().of(softmax, plan, executor_for_device, None))
    assert "Under torch.compile, the reference takes" in briefing
