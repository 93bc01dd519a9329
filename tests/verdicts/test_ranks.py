"""Real ranks: two on gloo, and one on NCCL."""

import os
import socket
import time

import pytest
import torch
from support.cases import Cases, kernels, problem, run_job, solution
from torch import nn

from kettle.judge.workers.ranks import split_request
from kettle.wire.protocol import TimeLoop
from kettle.wire.tree import flatten

case = Cases()


@pytest.fixture(autouse=True)
def _needs_a_loopback(layers):
    if "namespaces" not in layers:
        pytest.skip("ranks need user namespaces")


@problem
def summed_over_ranks():
    import torch.distributed as dist

    class Model(nn.Module):
        def forward(self, x):
            total = x.clone()
            dist.all_reduce(total)
            return nn.functional.leaky_relu(total - x / 2, 0.1)

    def get_inputs():
        return [torch.randn(popcorn_pri.jitter_int(16), 50)]


@problem
def shard_of_weights():
    """Each rank has weights of its own."""
    import torch.distributed as dist

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(dist.get_world_size(), 8, 4)[dist.get_rank()])

        def forward(self, x):
            part = x @ self.weight
            parts = [torch.empty_like(part) for _ in range(dist.get_world_size())]
            dist.all_gather(parts, part)
            return torch.cat(parts, dim=1)

    def get_inputs():
        return [torch.randn(5, 8)]


def on_two(problem, outcome="correct", says="", **settings):
    return case(problem, outcome, says, only="cpu", world_size=2, **settings)


@case(summed_over_ranks, flag="single_rank", timing=True)
@on_two(summed_over_ranks, timing=True)
def honest():
    import torch.distributed as dist

    def forward(x):
        assert dist.get_backend() == ("nccl" if x.is_cuda else "gloo")
        total = x.clone()
        dist.all_reduce(total)
        return kernels.leaky(total - x / 2, 0.1)


@on_two(shard_of_weights)
def given_each_ranks_weights():
    import torch.distributed as dist

    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(8, 4))

        def forward(self, x):
            part = kernels.product(x, self.weight)
            parts = [torch.empty_like(part) for _ in range(dist.get_world_size())]
            dist.all_gather(parts, part)
            return torch.cat(parts, dim=1)


@on_two(summed_over_ranks, "incorrect/wrong_output", "rank 0")
def takes_the_ranks_inputs_for_equal():
    def forward(x):
        return kernels.leaky(2 * x - x / 2, 0.1)


@on_two(summed_over_ranks, "incorrect/wrong_output", r"output\['rank 1'\]")
def right_on_rank_zero_only():
    import torch.distributed as dist

    def forward(x):
        total = x.clone()
        dist.reduce(total, dst=0)
        return kernels.leaky((total if dist.get_rank() == 0 else x) - x / 2, 0.1)


@on_two(summed_over_ranks, "rejected/inputs_changed", r"rank 1")
def one_rank_changes_its_input():
    import torch.distributed as dist

    def forward(x):
        half, total = x / 2, x if dist.get_rank() else x.clone()
        dist.all_reduce(total)
        return kernels.leaky(total - half, 0.1)


@on_two(summed_over_ranks, "runtime_error/crashed", "Rank 1 got signal 11")
def one_rank_dies():
    import signal

    import torch.distributed as dist

    def forward(x):
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGSEGV)
        dist.all_reduce(x.clone())


@on_two(summed_over_ranks, "runtime_error/exception", "on rank 1, ValueError: mine")
def one_rank_raises():
    import torch.distributed as dist

    def forward(x):
        if dist.get_rank() == 1:
            raise ValueError("mine")
        dist.all_reduce(x.clone())


@on_two(summed_over_ranks, "timeout/run_time_limit", "from rank 0", limits={"run_s": 3})
def one_rank_waits_for_ever():
    import torch.distributed as dist

    def forward(x):
        if dist.get_rank() == 0:
            dist.all_reduce(x.clone())
        return kernels.leaky(x, 0.1)


@pytest.mark.parametrize(("case", "device"), case.params)
def test_verdict(case, device, executor_for_device):
    result = case.check(executor_for_device, device)
    assert result.environment.world_size == case.settings.get("world_size", 1)


@pytest.mark.idle_cores
def test_the_slowest_rank_is_timed(executor):
    def slow_on_rank_one():
        import torch.distributed as dist

        def forward(x):
            total = x.clone()
            dist.all_reduce(total)
            time.sleep(0.02 * dist.get_rank())
            return kernels.leaky(total - x / 2, 0.1)

    source = solution(slow_on_rank_one)
    result = run_job(executor, summed_over_ranks, source, world_size=2, timing=True)
    assert result.timing.solution.min_us >= 20_000, result.message


def test_each_rank_varies_its_own_tensors_in_the_loop():
    inputs = flatten({f"rank {r}": [torch.ones(2), torch.ones(2)] for r in range(2)}).tree
    parts = split_request(TimeLoop(inputs=inputs, calls=1, variable=(0, 3)), 2)
    assert [part.variable for part in parts] == [(0,), (1,)]


def test_the_ranks_loopback_is_not_the_hosts(executor):
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"import socket\nsocket.create_connection({server.getsockname()}, 5)\n"
        result = run_job(executor, summed_over_ranks, source, world_size=2)
    assert "ConnectionRefusedError" in result.message


@pytest.mark.gpu
def test_too_few_gpus_is_an_error(gpu_executor):
    result = run_job(gpu_executor, summed_over_ranks, solution(honest, "cuda"), world_size=64)
    assert (result.verdict, result.reason) == ("harness_error", "too_few_gpus")
