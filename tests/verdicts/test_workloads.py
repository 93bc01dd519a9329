"""Several sizes in one evaluation, and what each view makes of them."""

import math

import pytest
from support.cases import kernels, problem, run_job, solution
from support.event_logs import correct
from torch import nn

from kettle.problems.workloads import size_names
from kettle.records.job import Problem
from kettle.records.result import Result, WorkloadResult
from kettle.rl.reward import reward_of
from kettle.tools.evaluate import describe_result

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@problem
def LEAKY():
    import torch

    ROWS, WIDTH = 4, 8
    SIZES = {"tall": {"ROWS": 32}, "wide": {"WIDTH": 24}, "plain": {}}  # noqa: F841

    class Model(nn.Module):
        def forward(self, x):
            return nn.functional.leaky_relu(x, 0.1)

    def get_inputs():
        return [torch.randn(ROWS, WIDTH)]


def honest():
    def forward(x):
        return kernels.leaky(x, 0.1)


def wrong_when_wide():
    def forward(x):
        return kernels.leaky(x, 0.1 if x.shape[1] == 8 else 0.2)


@pytest.mark.parametrize("device", DEVICES)
def test_each_size_is_checked_and_timed(device, executor_for_device):
    settings = {"sizes": ("tall", "wide"), "timed": "all", "timing": True}
    result = run_job(executor_for_device, LEAKY, solution(honest, device), **settings)

    assert result.verdict == "correct", result.message
    assert [(w.name, w.verdict) for w in result.workloads] == [
        ("tall", "correct"),
        ("wide", "correct"),
    ]
    assert result.inputs == (("float32[32, 8]",), ("float32[4, 24]",))  # no global is left over
    if result.lacks_quiet_timing:
        pytest.skip(result.message)
    tall, wide = (each.timing for each in result.workloads)
    assert result.timing == wide
    assert result.speedup_geomean == pytest.approx(math.sqrt(tall.speedup * wide.speedup))


def test_a_failure_names_its_size(executor):
    result = run_job(executor, LEAKY, solution(wrong_when_wide), sizes=("all",))

    assert result.message.startswith("At size wide: ")
    assert [each.verdict for each in result.workloads] == ["correct", "incorrect", None]
    assert result.environment.sizes == ("tall", "wide", "plain")


@pytest.mark.parametrize(
    ("sizes", "names"),
    [("{'a': {}, 'b': {}}", ("a", "b")), ("{'a': {}, 'all': {}}", ("all",)), ("{}", ())],
)
def test_all_is_every_size_unless_one_has_that_name(sizes, names):
    assert size_names(Problem(name="p", source=f"SIZES = {sizes}"), ["all"]) == names


def test_a_win_and_a_loss_both_show_and_the_mean_counts():
    win, loss = correct(125.0, interval=(7.9, 8.1)), correct(2000.0, interval=(0.49, 0.51))
    rows = [
        WorkloadResult(name=name, verdict="correct", timing=each.timing)
        for name, each in (("small", win), ("large", loss))
    ]
    result = Result.model_validate(dict(loss) | {"workloads": rows})

    assert reward_of(result).speed == pytest.approx(math.log2(1 + 2))
    headline, small, large = describe_result(result).splitlines()[2:5]
    assert "geometric mean of 2 sizes: 2.0" in headline
    assert "small: 8.0" in small and "faster" in small
    assert "large: 0.5" in large and "slower" in large
    assert "×" not in describe_result(result, hide_speedup=True)
