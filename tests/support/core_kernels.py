"""The functions of the `core` solutions, and the same maths in PyTorch's operators."""

import functools

import torch
from support.shipped import import_file
from torch.nn import functional

from kettle.problems.catalog import SUITE

FUNCTIONS = {
    "rms_norm": "rms_norm",
    "layer_norm": "layer_norm",
    "swiglu_gate": "gated",
    "rotary_embedding": "rotary",
    "softmax": "softmax",
    "cross_entropy": "cross_entropy",
    "linear_cross_entropy": "linear_cross_entropy",
}


@functools.cache
def solution_file(name, backend):
    return import_file(SUITE / "core" / "solutions" / f"{name}.{backend}.py")


def kernel(name, backend):
    return getattr(solution_file(name, backend), FUNCTIONS[name])


def rms_norm(x, weight, eps, offset=0.0, round_first=False, residual=None, dtype=None):
    total = x if residual is None else x + residual
    out = total * (total.square().mean(-1, keepdim=True) + eps).rsqrt()
    out = out if weight is None else out * (offset + weight)
    return out if residual is None else (out, total)


def layer_norm(x, weight, bias, eps, residual=None, dtype=None):
    total = x if residual is None else x + residual
    out = rms_norm(total - total.mean(-1, keepdim=True), weight, eps)
    out = out if bias is None else out + bias
    return out if residual is None else (out, total)


def gated(gate, up, activation="silu"):
    approximate = "tanh" if activation == "gelu_tanh" else "none"
    gelu = functools.partial(functional.gelu, approximate=approximate)
    out = functional.silu(gate) if activation == "silu" else gelu(gate)
    return out if up is None else out * up


def rotary(q, k, cos, sin):
    if cos.shape[-1] < q.shape[-1]:
        cos, sin = torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)

    def turned(x):
        first, second = x.chunk(2, -1)
        return x * cos.unsqueeze(-3) + torch.cat([-second, first], -1) * sin.unsqueeze(-3)

    return turned(q), None if k is None else turned(k)


def softmax(x, dtype=None):
    return x.softmax(-1)


def cross_entropy(logits, targets, ignore_index=-100, reduction="mean", dtype=None, softcap=None):
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    flat = logits.reshape(-1, logits.shape[-1]), targets.flatten()
    loss = functional.cross_entropy(*flat, ignore_index=ignore_index, reduction=reduction)
    return loss.view(targets.shape) if reduction == "none" else loss


def linear_cross_entropy(x, weight, targets, bias=None, **options):
    return cross_entropy(functional.linear(x, weight, bias), targets, **options)


def reference(name):
    return globals()[FUNCTIONS[name]]


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def differentiate(function, arguments, upstream=None, cast=lambda tensor: tensor):
    """The outputs, the gradient of each float argument, and the upstream gradients used."""
    leaves = {k: cast(v).detach().requires_grad_() for k, v in arguments.items() if is_float(v)}
    outputs = function(**arguments | leaves)
    outputs = [o for o in (outputs if isinstance(outputs, tuple) else [outputs]) if o is not None]
    if upstream is None:  # with the axes in the opposite order in memory
        drawn = [o.new_empty(o.shape[::-1]).normal_() for o in outputs]
        upstream = [grad.permute(list(range(grad.dim()))[::-1]) for grad in drawn]
    before = [grad.clone() for grad in upstream]
    grads = torch.autograd.grad(outputs, list(leaves.values()), [cast(g) for g in upstream])
    assert all(map(torch.equal, upstream, before))
    return outputs, list(grads), upstream


def assert_near(found, truth, bound, what=""):
    """As the judge measures it: each error against the element's size plus the tensor's."""
    assert found.shape == truth.shape, what
    if truth.numel():
        size = float(truth.detach().nan_to_num(0, 0, 0).square().mean().sqrt())
        options = {"rtol": bound, "atol": bound * size, "msg": lambda text: f"{what}: {text}"}
        torch.testing.assert_close(found.double(), truth, equal_nan=True, **options)


def assert_right(name, function, arguments):
    """Outputs and gradients against float64, with and without autograd; no input may change."""
    floats = {key: value.clone() for key, value in arguments.items() if is_float(value)}
    bounds = {torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
    bound = max(bounds[value.dtype] for value in floats.values())
    outputs, grads, upstream = differentiate(function, arguments)
    truths, true_grads, _ = differentiate(reference(name), arguments, upstream, torch.Tensor.double)
    described = {k: (v.shape, v.dtype) if torch.is_tensor(v) else v for k, v in arguments.items()}
    labels = ["output"] * len(outputs) + [f"gradient of {key}" for key in floats]
    for label, found, truth in zip(labels, outputs + grads, truths + true_grads, strict=True):
        assert_near(found, truth, bound, f"{label} for {described}")
    plain = function(**arguments)
    first = plain[0] if isinstance(plain, tuple) else plain
    assert first.dtype == outputs[0].dtype and not first.requires_grad
    assert_near(first, truths[0], bound, f"output without autograd for {described}")
    assert all(torch.equal(value, arguments[key]) for key, value in floats.items())
    return outputs
