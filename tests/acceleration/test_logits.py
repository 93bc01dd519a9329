"""Logits that wait for their loss behave as the real ones do."""

import copy
import pickle
import weakref

import pytest
import torch
from support.small_models import language_model, tokens, train
from torch import nn
from torch.nn import functional

from kettle.acceleration.runtime.logits import defer
from kettle.acceleration.survey.heads import find_heads, linear_then_loss
from kettle.acceleration.usage import Usage

LABELS = torch.tensor([[1, 6, -100, 3], [0, 2, 5, 4]])


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def plain(logits, labels=LABELS, **options):
    return functional.cross_entropy(logits.float().view(-1, 7), labels.reshape(-1), **options)


def written_after_a_copy(logits):
    copied = logits[:, 1:].contiguous()
    logits.mul_(3)
    return plain(copied, LABELS[:, 1:]) + plain(logits)


def hooked_after_the_loss(logits):
    capped = torch.tanh(logits / 2) * 2
    loss = plain(capped, reduction="sum")
    capped.register_hook(lambda grad: grad.clamp(min=0))
    loss *= 3
    return loss


def outcome(loss_of, *, lazily, autocast=False):
    torch.manual_seed(0)
    layer, x, events = nn.Linear(5, 7), torch.randn(2, 4, 5, requires_grad=True), []

    def fused(*arguments):
        events.append("fused")
        return linear_then_loss(*arguments)

    with torch.autocast("cpu", enabled=autocast):
        logits = defer(layer, x, fused, lambda: events.append("read")) if lazily else layer(x)
        loss = loss_of(logits)
    loss.backward()
    return (loss, x.grad, layer.weight.grad, layer.bias.grad), events, logits, layer


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("loss_of", "events"),
    [
        (plain, ["fused"]),
        (lambda y: plain(y, LABELS.abs() % 7, reduction="sum", ignore_index=2), ["fused"]),
        (lambda y: plain(y[..., :-1, :].contiguous(), LABELS[:, 1:]), ["fused"]),
        (lambda y: nn.CrossEntropyLoss()(y.flatten(0, 1), LABELS.view(len(y) * 4)), ["fused"]),
        (lambda y: plain(y, torch.full_like(LABELS, -100)), ["fused"]),
        (lambda y: plain(torch.tanh(y / 0.5) * 0.5), ["fused"]),
        (lambda y: plain(torch.tanh(y / 0.5) * 2), ["read"]),
        (lambda y: plain(y / 2), ["read"]),
        (lambda y: plain(y) + y.square().mean(), ["fused", "read"]),
        (lambda y: plain(y, label_smoothing=0.1), ["read"]),
        (lambda y: plain(y, weight=torch.arange(7.0)), ["read"]),
        (lambda y: plain(y, reduction="none").sum(), ["read"]),
        (lambda y: plain(y.half()), ["read"]),
        (lambda y: plain(y[..., :7]), ["read"]),
        (lambda y: functional.cross_entropy(y.mT, LABELS), ["read"]),
        (lambda y: plain(Doubled.apply(y)) + y.mean(), ["read"]),
        (lambda y: plain(Doubled.apply([y.mul_(3), y][1])), ["read"]),
        (lambda y: torch.compile(plain, backend="eager")(y), ["fused"]),
        (written_after_a_copy, ["read"]),
        (hooked_after_the_loss, ["fused", "read"]),
    ],
)
def test_the_loss_and_gradients_are_those_of_real_logits(loss_of, events, autocast):
    found, happened, *_ = outcome(loss_of, lazily=True, autocast=autocast)
    wanted, *_ = outcome(loss_of, lazily=False, autocast=autocast)

    tolerance = 2e-2 if autocast else 1e-6
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance, equal_nan=True)
    assert happened == events


@pytest.mark.parametrize(
    "read",
    [
        lambda y: y.argmax(-1),
        lambda y: y.detach().numpy(),
        lambda y: y.tolist(),
        lambda y: torch.cat([y, y]),
        lambda y: pickle.loads(pickle.dumps(y.detach())),
        lambda y: copy.deepcopy(y.data),
        lambda y: torch.inference_mode()(lambda: y[0] + 1)(),
    ],
)
def test_a_later_read_gets_the_logits_from_before_the_optimisers_step(read):
    _, events, logits, layer = outcome(plain, lazily=True)
    wanted = read(outcome(plain, lazily=False)[2])
    layer.weight.data += 1

    assert (logits.shape, logits.requires_grad, events) == ((2, 4, 7), True, ["fused"])
    torch.testing.assert_close(read(logits), wanted)


def test_logits_retain_their_gradient_when_asked_after_the_loss():
    def loss_of(logits):
        loss = plain(logits)
        logits.retain_grad()
        return loss + logits.square().mean()

    found, wanted = (outcome(loss_of, lazily=lazily)[2].grad for lazily in (True, False))

    torch.testing.assert_close(found, wanted)


def test_a_loss_keeps_no_copy_of_the_weight():
    copies = []

    def fused(x, weight, *rest):
        copies.append(weakref.ref(weight))
        return linear_then_loss(x, weight.clone(), *rest)

    loss = plain(defer(nn.Linear(5, 7), torch.ones(2, 4, 5), fused, pytest.fail))

    assert loss.requires_grad and [each() for each in copies] == [None]


def test_a_layer_is_fused_only_if_use_never_reads_its_logits():
    def reading(model):
        logits, _ = model(tokens(), labels=tokens())
        return logits.argmax(-1)

    (unread,), (read,) = (find_heads(Usage(language_model(), u), {50}) for u in (train, reading))

    assert unread.variants and not unread.left_out
    assert not read.variants and "reads its logits" in read.left_out
