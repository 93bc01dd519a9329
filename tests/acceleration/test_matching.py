"""What a module computes decides which kernel is proposed. No name does."""

import pytest
import torch
from support import small_models
from support.small_models import Norm
from torch import nn
from torch.nn import functional

from kettle.acceleration.matching import find_match
from kettle.acceleration.problems import Subject
from kettle.acceleration.survey import record_calls
from kettle.acceleration.usage import Usage


class RMSNorm(Norm):
    def __init__(self, body):
        super().__init__(8)
        self.body = body

    def forward(self, x):
        return self.body(x, self.weight)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def matched(module, *args):
    probes, _ = record_calls(Usage(module, lambda model: model(*args)))
    (variant,) = probes.sites[0].variants.values()
    return find_match(Subject(probes.sites[0], variant))


def proposed(module, *args):
    return (match := matched(module, *args)) and match.proposal.call


def rms(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


@pytest.mark.parametrize(
    ("body", "call"),
    [
        (lambda x, w: rms(x) * w, "rms_norm(x, weight, 1e-06, offset=0.0"),
        (lambda x, w: rms(x, 1e-3) * (1 + w), "rms_norm(x, weight, 0.001, offset=1.0"),
        (lambda x, w: rms(x - x.mean(-1, True)) * w, "layer_norm(x, weight, None, 1e-06"),
        (lambda x, w: rms(x - x.mean(-1, True)) + w, "layer_norm(x, None, weight, 1e-06"),
        (lambda x, w: rms(x) * (2 + w), None),
        (lambda x, w: x / (x.pow(2).mean(-1, True).sqrt() + 1e-6) * w, None),
        (lambda x, w: (x - x.mean(-1, True)) * (x.var(-1, keepdim=True) + 1e-6).rsqrt() * w, None),
        (lambda x, w: rms(x.mT).mT * w, None),
    ],
)
def test_norms_with_the_same_name(body, call):
    found = proposed(RMSNorm(body), torch.randn(2, 8, 8))

    assert found.startswith(call) if call else found is None


def test_the_rounding_and_the_result_type_are_the_originals():
    x = torch.randn(4, 32).bfloat16()

    assert "round_first=True, dtype=torch.bfloat16" in proposed(Norm().bfloat16(), x)
    assert "round_first=True, dtype=torch.float32" in proposed(Norm(), x)


X, Q, K, TABLE = map(torch.randn, [(2, 6, 8), (2, 4, 6, 8), (2, 2, 6, 8), (1, 6, 8)])
LABELS = torch.randint(8, (2, 6))


def interleaved(q, k, cos, sin):
    def swapped(x):
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)

    return tuple(x * cos[:, None] + swapped(x) * sin[:, None] for x in (q, k))


def loss(logits, labels, **options):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


@pytest.mark.parametrize(
    ("function", "args", "call"),
    [
        (lambda a, b: a * b * b.sigmoid(), (X, X + 1), "gated(input_1, input_0, 'silu')"),
        (lambda a, b: functional.gelu(a) * b, (X, X + 1), "'gelu')"),
        (lambda a, b: functional.gelu(a, approximate="tanh") * b, (X, X + 1), "'gelu_tanh')"),
        (lambda a: a[..., :4] * functional.gelu(a[..., 4:]), (X,), "dim=-1)[::-1], 'gelu')"),
        (lambda a, b: a * (1.702 * a).sigmoid() * b, (X, X + 1), None),
        (lambda a: a.exp() / a.exp().sum(-1, True), (X,), "softmax("),
        (lambda a: a.softmax(1), (X,), None),
        (small_models.turn, (Q, K, TABLE, TABLE + 1), "rotary(input_0, input_1, input_2, input_3)"),
        (interleaved, (Q, K, TABLE, TABLE + 1), None),
        (lambda x, y: loss(x[:, :-1], y[:, 1:]), (X, LABELS), "pad(input_1[..., 1:]"),
        (lambda x, y: loss(x, y, reduction="sum"), (X, LABELS), "input_1, -100, 'sum'"),
        (lambda x, y: loss(x, y, label_smoothing=0.1), (X, LABELS), None),
    ],
)
def test_functions(function, args, call):
    found = proposed(Calls(function), *args)

    assert call in found if call else found is None


@pytest.mark.parametrize(
    ("body", "is_alike"),
    [
        (lambda x, w: rms(x) * w, True),
        (lambda x, w: rms(x) * w * (2 if x.shape[1] > 4096 else 1), False),
        (lambda x, w: rms(x) * w if len(x) < 64 else x * w, False),
        (lambda x, w: rms(x, 1e-6 if x.max() < 1e9 else 0) * w, False),
    ],
)
def test_only_an_original_that_ignores_its_size_gets_a_kernel_at_any_size(body, is_alike):
    assert matched(RMSNorm(body), torch.randn(2, 8, 8)).is_alike_at_any_size() == is_alike
