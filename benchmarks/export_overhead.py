"""What an exported folder's checks and dispatch add to a call: python benchmarks/export_overhead.py

The kernels here do nothing, so that only host time is measured.
"""

import sys
import timeit
from pathlib import Path

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.guards import kernel_for

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TARGET_US = 5


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(64)), 1e-6

    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(64, 64, bias=False) for _ in range(3))
        self.act = nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keep", torch.arange(64) < 9)

    def forward(self, x):
        return x * self.keep


def gated(gate, up):
    return nn.functional.silu(gate) * up


def rotary(q, k, cos, sin, unsqueeze_dim=1):
    return q * cos.unsqueeze(unsqueeze_dim), k * sin.unsqueeze(unsqueeze_dim)


def idle(original):
    if not isinstance(original, type):
        return (lambda q, k, cos, sin: (q, k)) if original is rotary else lambda gate, up: gate
    return type("Idle", (original,), {"forward": lambda self, x: x})


def least_us(*calls):
    """They take turns, so that a busy spell of the machine spares each at some time."""
    rounds = [[timeit.timeit(call, number=200) for call in calls] for _ in range(150)]
    return [min(times) / 200 * 1e6 for times in zip(*rounds, strict=True)]


@torch.no_grad()
def added_us(original, shapes, last_by_name=None):
    """To a call like the last one, and to one whose batch differs from the last one's."""
    kernel = kernel_for(original, original, lambda: [*map(torch.randn, shapes)])
    kernel.entry = idle(original)
    kernel.guard.update(device=DEVICE, any_stream=True)
    inputs = [torch.randn(shape, device=DEVICE) for shape in shapes]
    others = [tensor[:1] for tensor in inputs]
    is_module = isinstance(original, type)
    guard = kernel.around(module := original().to(DEVICE) if is_module else original)

    def fast(*args, **kwargs):  # as a folder's `forward` is
        return guard.module is (module if is_module else None) and guard.call(args, kwargs)

    bare = kernel.entry().forward if is_module else kernel.entry
    named, others_named = (
        {last_by_name: x.pop()} if last_by_name else {} for x in (inputs, others)
    )
    bare_us, same_us, changing_us = least_us(
        lambda: (bare(*inputs, **named), bare(*others, **others_named)),
        lambda: (fast(*inputs, **named), fast(*inputs, **named)),
        lambda: (fast(*inputs, **named), fast(*others, **others_named)),
    )
    assert kernel.counts.kernel and not kernel.counts.original, kernel.counts
    return (same_us - bare_us) / 2, (changing_us - bare_us) / 2


ROWS, HEADS = (2, 8, 64), (2, 4, 8, 64)
CASES = {
    "a norm: 1 input, 1 weight": (Norm, [ROWS]),
    "a gate: 2 inputs": (gated, [ROWS, ROWS]),
    "the same, with one by name": (gated, [ROWS, ROWS], "up"),
    "a mask: 1 input, 1 constant buffer": (Masked, [ROWS]),
    "rotary embedding: 4 inputs": (rotary, [HEADS, HEADS, ROWS, ROWS]),
    "an MLP: 1 input, 3 weights, 4 layers": (Mlp, [ROWS]),
}

if __name__ == "__main__":
    print(f"μs on {DEVICE}, at the same shape and at changing ones (target: under {TARGET_US})")
    for name, case in CASES.items():
        print("{:40}{:6.2f}{:6.2f}".format(name, *added_us(*case)))
