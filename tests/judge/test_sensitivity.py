"""How far the reference's outputs move under noise, without a judge."""

import contextlib

import torch

from kettle.judge.correctness.compare import Expected, min_tolerances
from kettle.wire.tree import flatten
from kettle.worker.reference.truth import sensitivities_of


def passes(function, x, answer):
    def run(mode):
        with mode or contextlib.nullcontext():
            return flatten([function(x)])

    (moved,) = sensitivities_of(run, 1, "fp32", thorough=False)
    tolerances = min_tolerances([str(x.dtype).removeprefix("torch.")], "fp32")
    expected = Expected(function(x), function(x.double()), tolerances)
    return expected.accepts(expected.measure(answer, moved))


def noise(count):
    return torch.randn(count, generator=torch.Generator().manual_seed(0))


def test_a_fast_tanh_passes_where_a_norm_multiplies_its_error():
    def normalised_mish(x, error=0):
        tanh = torch.nn.functional.softplus(x).tanh()
        return torch.nn.functional.layer_norm(x * tanh * (1 + error), x.shape)

    x = noise(4096) / 6 - 1.19  # round the minimum, where the function is flat
    wave = (x * 1e4).sin()
    assert passes(normalised_mish, x, normalised_mish(x, 1e-5 * wave))
    assert not passes(normalised_mish, x, normalised_mish(x, 2e-4 * wave))


def test_a_tanh_alone_keeps_its_tolerance():
    x = noise(4096)
    assert passes(torch.tanh, x, x.tanh() * (1 + 0.9e-4))
    assert not passes(torch.tanh, x, x.tanh() * (1 + 1.1e-4))


def test_neighbouring_large_logits_may_swap_in_half_precision():
    def softmax(x):
        return (x * 1).softmax(0)

    x = torch.tensor([16000, 16064, 9000], dtype=torch.bfloat16)
    first, _, last = torch.eye(3, dtype=torch.bfloat16)
    assert passes(softmax, x, first)
    assert not passes(softmax, x, last)
