import pytest
import torch
from torch.nn import functional

from kettle.wire.replies import Reach
from kettle.worker.reference.lineage import LineageMode


def trace(function, *inputs):
    mode = LineageMode()
    mode.follow(inputs)
    with mode:
        outputs = function(*inputs)
    return mode.origins(outputs), mode.reaches


def test_each_output_has_the_types_that_it_came_from():
    def function(x, half, cache, mean, variance):
        scale = x.abs().amax(1, keepdim=True)
        cache[:4] = x / scale
        functional.batch_norm(half.float(), mean, variance, training=True)
        return scale, cache, torch.zeros_like(half, dtype=x.dtype), mean, x * half[0, 0].item()

    x, cache = torch.randn(4, 8), torch.zeros(9, 8, dtype=torch.float8_e4m3fn)
    origins, _ = trace(function, x, x.half(), cache, torch.zeros(8), torch.ones(8))
    others = [set(origin.float_types) - {"float32"} for origin in origins]
    assert others == [set(), {"float8_e4m3fn"}, set(), {"float16"}, {"float16"}]


def test_a_python_number_is_not_taken_for_fp64():
    (origin,), _ = trace(
        lambda x: [torch.tensor(sum(x.exp().tolist()), dtype=torch.float64)], torch.randn(4)
    )
    assert "float32" in origin.float_types


@pytest.mark.parametrize(
    ("function", "jumps"),
    [
        (lambda x: x * (x > 0.3), True),
        (lambda x: x.floor() + 1, True),
        (lambda x: x.int().float(), True),
        (lambda x: x.gather(1, x.topk(2).indices), True),
        (lambda x: x.topk(2).values, False),
        (lambda x: x.masked_fill(x == 0, 1).relu().softmax(1), False),
    ],
)
def test_jumps_are_followed(function, jumps):
    (origin,), _ = trace(lambda x: [function(x)], torch.randn(4, 8))
    assert origin.jumps == jumps


@pytest.mark.parametrize(
    ("function", "reach"),
    [
        (lambda x: (x @ x.T / 2).softmax(1), Reach(maximum=True)),
        (lambda x: x.argmin(1), Reach(minimum=True)),
        (lambda x: x.topk(2, largest=False)[0], Reach(minimum=True)),
        (lambda x: x.aminmax()[0], Reach(maximum=True, minimum=True)),
        (lambda x: x.masked_fill(x > 0, -1e9).amax(1), Reach(maximum=True, fill=1e9)),
        (lambda x: x.masked_fill(x > 0, -torch.inf).amax(1), Reach(maximum=True)),
        (lambda x: functional.layer_norm(x, (8,)).softmax(1), Reach()),
        (lambda x: x.relu().amax(1), Reach()),
        (lambda x: x.clamp_min(0), Reach()),
    ],
)
def test_which_searches_an_input_reaches(function, reach):
    assert trace(lambda x: [function(x)], torch.linspace(-1, 1, 32).view(4, 8))[1] == [reach]
