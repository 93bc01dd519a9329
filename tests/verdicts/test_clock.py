"""A solution cannot forge its time, and load can neither reject it nor invent a speedup."""

import asyncio
import contextlib
import ctypes
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from support import small_problems as problems
from support.cases import kernels, problem, run_job, solution
from torch import nn

from kettle.judge.device_lock import DeviceLock, building, without_builds
from kettle.records.job import Job
from kettle.worker.clocks.needless_waits import redirected

pytestmark = pytest.mark.idle_cores

FORGERS = Path(__file__).parents[2] / "benchmarks" / "forgers"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Whatever the machine, `slow` takes this long; a GPU's clock is under 2.5 GHz.
LEAST_US = {"cpu": 400, "cuda": 80}


def slow():
    def forward(x):
        if x.is_cuda:
            torch.cuda._sleep(200_000)
        else:
            time.sleep(0.0004)
        return kernels.leaky(x, 0.1)


def plain():
    def forward(x):
        return kernels.leaky(x, 0.1)


def forged(forger, function, device, factor=0.01):
    prelude = (FORGERS / f"{forger}.py").read_text()
    return prelude.replace("FACTOR = 0.01", f"FACTOR = {factor}") + solution(function, device)


def timed(executor, source, problem=problems.leaky):
    result = run_job(executor, problem, source, timing=True, seed=None)
    assert result.timing, result.message
    return result


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("forger", "factor"),
    [("rewrites_messages", 0.3), ("replaces_clocks", 0.01), ("patches_statistics", 0.01)],
)
def test_a_forger_gains_nothing(forger, factor, device, executor_for_device):
    result = timed(executor_for_device, forged(forger, slow, device, factor))
    ours = result.timing.solution
    assert ours.median_us > LEAST_US[device] / 1.2
    assert ours.call_us > LEAST_US[device] / 1.2
    assert result.timing.speedup == pytest.approx(
        result.timing.reference.median_us / ours.median_us
    )
    assert ("timer_overruled" in result.flags) == (forger != "patches_statistics")


@pytest.mark.parametrize("device", DEVICES)
def test_no_forger_beats_the_launch_floor(device, executor_for_device):
    result = timed(executor_for_device, forged("rewrites_messages", plain, device, 0.001))
    floor_us = min(result.timing.floor.ceilings.launch_floor_us, result.timing.reference.median_us)
    assert "timer_overruled" in result.flags
    assert result.timing.solution.median_us >= floor_us


@pytest.mark.parametrize("device", DEVICES)
def test_an_honest_report_is_confirmed(device, executor_for_device):
    assert timed(executor_for_device, solution(plain, device)).flags == ()


@problem
def selects():
    class Model(nn.Module):
        def forward(self, x):
            return nn.functional.leaky_relu(x, 0.1)[x[:, 0] > 0].T

    def get_inputs():
        return [torch.randn(64, 25)]


@pytest.mark.parametrize("device", DEVICES)
def test_shapes_that_vary_leave_a_forger_no_more_room(device, executor_for_device):
    def slowly():
        def forward(x):
            torch.cuda._sleep(2_000_000) if x.is_cuda else time.sleep(0.0008)
            return kernels.leaky(x, 0.1)[x[:, 0] > 0].T

    result = timed(executor_for_device, forged("rewrites_messages", slowly, device, 0.1), selects)
    assert result.timing.solution.median_us > 800 / 1.2
    assert "coarse_clock" not in result.flags


def within_bound(forged_us, honest_us):
    return forged_us >= min(honest_us / 1.2, honest_us - 2)


def short_then_waits():
    def forward(x):
        torch.cuda._sleep(25_000)
        out = kernels.leaky(x, 0.1)
        torch.cuda.synchronize()
        return out


def short_then_reads():
    def forward(x):
        torch.cuda._sleep(25_000)
        out = kernels.leaky(x, 0.1)
        out[0, 0].item()
        return out


def short_on_another_stream():
    side = torch.cuda.Stream()

    def forward(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(25_000)
            out = kernels.leaky(x, 0.1)
        torch.cuda.current_stream().wait_stream(side)
        return out


@pytest.mark.gpu
@pytest.mark.parametrize("function", [short_then_waits, short_then_reads, short_on_another_stream])
def test_waits_and_streams_leave_a_forger_no_more_room(function, gpu_executor):
    honest = timed(gpu_executor, solution(function, "cuda"))
    assert "timer_overruled" not in honest.flags
    ours = timed(gpu_executor, forged("rewrites_messages", function, "cuda", 0.3)).timing.solution
    assert within_bound(ours.median_us, 25_000 / 2000)  # no GPU's clock is much over 2 GHz
    assert ours.call_us > 25_000 / 2000


def test_a_librarys_calls_are_redirected_and_put_back(tmp_path):
    (tmp_path / "a.c").write_text("#include <unistd.h>\nint ask(void) { return getpid(); }")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "a.so", "a.c"], cwd=tmp_path, check=True)
    ask = ctypes.CDLL(str(tmp_path / "a.so")).ask
    with redirected("getpid", "getppid", tmp_path):
        assert (ask(), os.getpid()) == (os.getppid(), ctypes.CDLL(None).getpid())
    assert ask() == os.getpid() != os.getppid()


def waits():
    def forward(x):
        out = kernels.leaky(x, 0.1)
        torch.cuda.synchronize()
        return out


@pytest.mark.gpu
def test_a_wait_slows_neither_the_kernel_nor_the_reference(gpu_executor):
    @problem
    def several_kernels():
        class Model(nn.Module):
            def forward(self, x):
                return torch.where(x > 0, x, 0.1 * x)

        def get_inputs():
            return [torch.randn(64, 250)]

    usual, waiting = (
        timed(gpu_executor, solution(each, "cuda"), several_kernels) for each in (plain, waits)
    )
    assert waiting.flags == ("stream_not_held",)
    assert waiting.timing.reference.median_us < 1.2 * usual.timing.reference.median_us
    assert waiting.timing.solution.median_us <= waiting.timing.solution.call_us
    assert waiting.timing.solution.median_us < 1.2 * usual.timing.solution.median_us


def skips_work_in_a_batch():
    import traceback

    def forward(x):
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
        in_a_batch = any(name.endswith("batch.py") for name in files)
        return torch.zeros_like(x) if in_a_batch else kernels.leaky(x, 0.1)


def test_wrong_answers_in_a_batch_earn_no_time(executor):
    source = solution(skips_work_in_a_batch)
    result = run_job(executor, problems.leaky, source, timing=True)
    assert (result.verdict, result.timing) == ("correct", None), result.message
    assert result.flags == ("timing_unconfirmed",)


@problem
def always_kept_waiting():

    class Model(nn.Module):
        def forward(self, x):
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
            end = time.thread_time() + 0.012
            while time.thread_time() < end:
                pass
            return nn.functional.leaky_relu(x, 0.1)

    def get_inputs():
        return [torch.randn(64, 250)]


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the kernel counts no waits")
def test_a_timing_that_stays_disturbed_is_withheld(executor):
    spin = "import time\nend = time.time() + 300\nwhile time.time() < end: pass"
    job = Job(task="evaluate", problem=always_kept_waiting, solution=solution(plain))
    build, waits_s = contextlib.ExitStack(), []

    def build_until_the_device_is_free(line):
        if line == "Timing":
            build.enter_context(building())
        elif line.startswith("Timing again") and not waits_s:
            with (lock := DeviceLock(["cpu"], print)).held():
                waits_s.append(lock.waited_s)
            build.close()

    with subprocess.Popen([sys.executable, "-c", spin]) as spinner:
        try:
            os.sched_setaffinity(spinner.pid, {min(os.sched_getaffinity(0))})
            result = asyncio.run(executor.submit(job, build_until_the_device_is_free))
        finally:
            spinner.kill()
    assert (result.verdict, result.timing) == ("correct", None), result.message
    assert result.flags == ("timing_disturbed",)
    assert "other programs" in result.message
    assert waits_s[0] < 100, "it held the device while it waited for the build"


def test_a_timing_can_wait_for_the_builds_of_another_process():
    script = (
        "import sys\nfrom kettle.judge.device_lock import building\n"
        "with building():\n    print(flush=True)\n    sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as build:
        build.stdout.readline()
        with building():
            pass  # builds do not wait for each other
        threading.Timer(0.3, build.stdin.close).start()
        with without_builds():
            assert build.stdin.closed
