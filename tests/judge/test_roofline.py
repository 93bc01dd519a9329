"""Floors, further baselines, energy, and where a job's time went."""

import asyncio

import pytest
import torch
from support import small_problems
from support.cases import kernels, problem, run_job, solution
from torch import nn
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count

from kettle.judge.timing.energy import steady_watts
from kettle.records.job import Job, Settings
from kettle.worker.reference.problem import _SurveyMode

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@problem
def product():
    SIZES = {"tiny": {"N": 2}, "square": {"N": 1024}}  # noqa: F841
    N = 2

    class Model(nn.Module):
        def forward(self, a, b):
            return a @ b

    def get_inputs():
        return [torch.randn(N, N), torch.randn(N, N)]


def honest():
    def forward(x):
        return kernels.leaky(x, 0.1)


def ten_times_the_work():
    def forward(x):
        return [kernels.leaky(x, 0.1) for _ in range(10)][-1]


@pytest.mark.parametrize("device", DEVICES)
def test_each_of_the_three_floors_can_bind(device, executor_for_device):
    def floor(problem, *sizes):
        return run_job(executor_for_device, problem, "", "roofline", sizes=sizes).floor

    tiny, square = floor(product, "tiny"), floor(product, "square")
    stream = floor(small_problems.large_leaky)
    assert (tiny.binds, square.binds, stream.binds) == ("launch", "compute", "memory")
    assert (square.operations, square.least_bytes) == (2 * 1024**3, 3 * 4 * 1024**2)
    assert tiny.ceilings == stream.ceilings  # measured once
    assert stream.time_us == pytest.approx(8 * 1200 * 4096 / stream.ceilings.dram_gb_s / 1e3)


@pytest.mark.parametrize("device", DEVICES)
def test_a_timed_result_has_its_score_and_the_starting_kernels_time(device, executor_for_device):
    job = Job(
        task="evaluate",
        problem=small_problems.leaky,
        solution=solution(honest, device),
        start=solution(ten_times_the_work, device),
        settings=Settings(energy=True),
    )
    result = asyncio.run(executor_for_device.submit(job))
    timing = result.timing
    assert timing.sol == pytest.approx(timing.floor.time_us / timing.solution.median_us)
    assert timing.start.speedup > 2
    assert result.inputs == (("float32[64, 250]",),)
    assert 0 < result.spent.device_s < result.seconds + 1
    if device == "cuda":
        assert 0 < result.energy.solution_mj < 100
    else:
        assert result.energy is None and "energy_not_measured" in result.flags


def fails_at_import():
    raise ValueError


def fails_while_it_is_timed():
    calls = []

    def forward(x):
        calls.append(None)
        assert len(calls) < 5
        return kernels.leaky(x, 0.1)


def waits_for_the_device():
    def forward(x):
        return kernels.leaky(x, 0.1 + 0 * x.sum().item())


def dies_in_the_further_samples():
    def forward(x):
        if any(frame.name == "time_calls" for frame in __import__("traceback").extract_stack()):
            __import__("os").abort()
        return kernels.leaky(x, 0.1)


@pytest.mark.parametrize(
    ("start", "device"),
    [
        (fails_at_import, "cpu"),
        (fails_while_it_is_timed, "cpu"),
        pytest.param(waits_for_the_device, "cuda", marks=pytest.mark.gpu),
        pytest.param(dies_in_the_further_samples, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_starting_kernel_that_cannot_be_timed_changes_nothing(start, device, executor_for_device):
    ours, theirs = solution(honest, device), solution(start, device)
    job = Job(task="evaluate", problem=small_problems.leaky, solution=ours, start=theirs)
    result = asyncio.run(executor_for_device.submit(job))
    assert result.verdict == "correct" and result.timing.start is None
    assert result.flags == ("start_baseline_failed",)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(5, 7), (3, 4, 5)),
        (nn.Conv2d(4, 6, 3, stride=2, groups=2), (2, 4, 9, 9)),
        (nn.ConvTranspose1d(4, 6, 3, stride=2), (2, 4, 9)),
        (lambda x: x @ x.mT, (3, 4, 5)),
    ],
)
def test_operations_are_counted_as_pytorch_counts_them(layer, shape):
    with torch.no_grad():
        with _SurveyMode() as ours:
            layer(torch.randn(shape))
        with FlopCounterMode(display=False) as theirs:
            layer(torch.randn(shape))
    assert ours.operations == theirs.get_total_flops() > 0


@pytest.mark.parametrize(
    "layer",
    [
        nn.Linear(9, 7),
        nn.Conv1d(4, 6, 3, stride=2, groups=2),
        nn.ConvTranspose1d(4, 6, 3, stride=2),
    ],
)
def test_each_gradient_costs_as_much_as_the_forward_pass(layer):
    with torch.enable_grad():
        with _SurveyMode() as forward:
            loss = layer(torch.randn(2, 4, 9, requires_grad=True)).sum()
        with _SurveyMode() as backward:
            loss.backward()
    assert backward.operations == 2 * forward.operations > 0


def test_the_backward_pass_of_attention_is_counted_as_pytorch_counts_it():
    query, key = torch.randn(2, 3, 16, 8, requires_grad=True), torch.randn(2, 3, 32, 8)
    with torch.enable_grad():
        loss = nn.functional.scaled_dot_product_attention(query, key, key).sum()
    with _SurveyMode() as mode:
        loss.backward()
    assert mode.operations == sdpa_backward_flop_count(
        query.shape, query.shape, key.shape, key.shape
    )


def test_causal_attention_counts_half():
    query = torch.randn(2, 3, 16, 8)
    with _SurveyMode() as mode:
        nn.functional.scaled_dot_product_attention(query, query, query, is_causal=True)
    assert mode.operations == 2 * (2 * 3 * 16 * 16 // 2) * (8 + 8)


def test_power_is_read_between_moves_of_the_counter_once_it_is_steady():
    idle = [(second / 10, 7_000 * second) for second in range(5)]
    busy = [(0.5 + second / 10, 28_000 + 30_000 * second) for second in range(11)]
    assert steady_watts(idle + busy, until=1.53) == pytest.approx(300)
    assert steady_watts(idle, until=1.53) is None
