"""What a job does without holding the device."""

import pytest
import torch
from support import small_problems
from support.cases import kernels, run_job, solution
from torch import nn

from kettle.worker.programs.on_demand import DeviceOnDemand

SLOW_S = 3


@pytest.mark.parametrize(
    ("construct", "turns"),
    [
        (lambda: nn.Linear(3, 3), 0),
        (lambda: nn.Linear(3, 3, device="meta"), 1),
        (lambda: nn.Linear(3, 3).to("meta"), 1),
        (lambda given=torch.ones(2, device="meta"): torch.cat([given, given]), 1),  # noqa: B008
    ],
)
def test_a_constructor_asks_for_the_device_once_it_uses_it(construct, turns):
    asked = []
    with DeviceOnDemand(torch.device("meta"), lambda: asked.append(True)):
        construct()
    assert len(asked) == turns


def slow_to_construct():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.scratch = torch.zeros(1, device=WHERE)  # noqa: F821
            __import__("time").sleep(SLOW_S)

        def forward(self, x):
            return kernels.leaky(x, 0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_only_a_constructor_that_uses_the_gpu_holds_it(gpu_executor, where):
    source = f"WHERE, SLOW_S = {where!r}, {SLOW_S}\n{solution(slow_to_construct, 'cuda')}"
    result = run_job(gpu_executor, small_problems.leaky, source)
    assert result.verdict == "correct", result.message
    assert (result.spent.device_s > SLOW_S) == (where == "cuda")
