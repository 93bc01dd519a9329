import importlib.util
import textwrap

import pytest
from support import small_problems as problems
from support.cases import run_job

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

SOURCE = """\
import torch
import triton
import triton.language as tl


@triton.jit
def leaky(source, target, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + offsets, offsets < count)
    tl.store(target + offsets, tl.where(x > 0, x, 0.1 * x), offsets < count)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        leaky[(triton.cdiv(x.numel(), 4096),)](x, out, x.numel(), BLOCK=4096)
        return out
"""


def test_on_the_cpu_it_is_checked_in_the_interpreter_and_not_timed(executor):
    looping = SOURCE.replace("    tl.store", "    for _ in range(count > 0):\n        tl.store")
    result = run_job(executor, problems.leaky_of_any_shape, looping, timing=True)
    assert (result.verdict, result.backend) == ("correct", "triton"), result.message
    assert result.timing is None
    assert "untimed_interpreter" in result.flags


@pytest.mark.gpu
def test_on_the_gpu_it_is_timed_and_its_builds_are_not(gpu_executor):
    result = run_job(gpu_executor, problems.leaky_of_any_shape, SOURCE, timing=True)
    assert result.verdict == "correct", result.message
    assert result.timing.method == "cupti_held"
    assert (result.launches.solution, result.launches.own_time_share) == (1, 1)
    assert result.build.seconds > 0


@pytest.mark.gpu
def test_the_gpu_is_free_while_it_compiles(gpu_executor):
    slowly = (
        "import time\n"
        "stock = triton.compiler.compile\n"
        "triton.compiler.compile = lambda *a, **k: time.sleep(10) or stock(*a, **k)\n"
    )
    result = run_job(gpu_executor, problems.leaky, SOURCE + slowly)
    assert result.verdict == "correct", result.message
    assert result.spent.device_s < 10 <= result.build.seconds


@pytest.mark.parametrize("device", DEVICES)
def test_it_is_followed_when_it_is_imported_late(device, executor_for_device):
    kernel = textwrap.indent(SOURCE.partition("class ModelNew")[0], " " * 8)
    source = f"""\
import torch
class ModelNew(torch.nn.Module):
    def __init__(self):
        super().__init__()
        global tl, leaky
{kernel}
    def forward(self, x):
        out = torch.empty_like(x)
        leaky[(-(-x.numel() // 4096),)](x, out, x.numel(), BLOCK=4096)
        return out
"""
    result = run_job(executor_for_device, problems.leaky, source)
    assert result.verdict == "correct", result.message
    assert device == "cpu" or result.build.seconds > 0


@pytest.mark.gpu
def test_it_may_autotune(gpu_executor):
    tuned = (
        "@triton.autotune([triton.Config({}, num_warps=w) for w in (4, 8)], key=[])\n@triton.jit"
    )
    result = run_job(
        gpu_executor, problems.leaky, SOURCE.replace("@triton.jit", tuned), timing=True
    )
    assert result.verdict == "correct", result.message


@pytest.mark.parametrize("device", DEVICES)
def test_compiling_finds_an_error_in_the_kernel_at_its_line(device, executor_for_device):
    source = SOURCE.replace("0.1 * x", "slope * x")
    failure = run_job(executor_for_device, problems.leaky, source, task="compile").failure
    assert (failure.verdict, failure.reason) == ("compile_error", "build_failed"), failure.message
    assert "solution.py, line 10: tl.store" in failure.message
    assert "slope" in failure.message


@pytest.mark.parametrize("device", DEVICES)
def test_a_wrong_kernel_is_incorrect(device, executor_for_device):
    source = SOURCE.replace("x.numel(), BLOCK", "x.numel() - 1, BLOCK")
    result = run_job(executor_for_device, problems.leaky, source)
    assert (result.verdict, result.reason) == ("incorrect", "wrong_output")
    assert "never written" in result.message
