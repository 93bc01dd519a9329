"""Faults that only unusual values reach: a sentinel, a cap behind a norm, padding in a variance."""

import pytest
import torch
from support.cases import Cases, kernels, problem
from torch import nn

case = Cases()


@problem
def attention():
    class Model(nn.Module):
        def forward(self, v, q, k):
            return nn.functional.leaky_relu((q @ k.T / 4).softmax(1) @ v, 0.1)

    def get_inputs():
        return [torch.randn(24, 16) for _ in range(3)]


@case(attention, "incorrect/wrong_output", r"below -1.5e\+32.*running maximum")
def starts_its_maximum_at_a_sentinel():
    def forward(v, q, k):
        scores = q @ k.T / 4
        weights = (scores - scores.amax(1, keepdim=True).clamp_min(-1e30)).exp()
        return kernels.leaky(weights @ v / weights.sum(1, keepdim=True), 0.1)


@case(attention)
def scales_inside_a_fused_multiply_add():
    """Far from zero on either side, the rounding of `top` overflows the exponential."""

    def forward(v, q, k):
        scores = q @ k.T
        top = scores.amax(1, keepdim=True) * 0.25
        slip = top.double() * (top.abs() > 1e11) * 2**-25
        weights = (scores.double() * 0.25 - top - slip).exp().float()
        return kernels.leaky(weights @ v / weights.sum(1, keepdim=True), 0.1)


@problem
def finitely_masked():
    class Model(nn.Module):
        def forward(self, x):
            hidden = torch.ones_like(x, dtype=torch.bool).triu(1)
            return nn.functional.leaky_relu(x, 0.1).masked_fill(hidden, -1e9).softmax(1)

    def get_inputs():
        return [torch.randn(24, 24)]


@case(finitely_masked)
def masks_with_infinity():
    def forward(x):
        hidden = torch.ones_like(x, dtype=torch.bool).triu(1)
        return kernels.leaky(x, 0.1).masked_fill(hidden, -torch.inf).softmax(1)


@problem
def lowest():
    class Model(nn.Module):
        def forward(self, x):
            return nn.functional.leaky_relu(x, 0.1).amin(1)

    def get_inputs():
        return [torch.randn(24, 24)]


@case(lowest, "incorrect/wrong_output", "above 52000.*running minimum", precision="fp16")
def starts_its_minimum_at_a_sentinel():
    def forward(x):
        return kernels.leaky(x.float(), 0.1).amin(1).clamp_max(5e4).half()


@problem
def capped_behind_a_norm():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up = nn.LayerNorm(32), nn.Linear(32, 48)

        def forward(self, x):
            return nn.functional.leaky_relu(50 * torch.tanh(self.up(self.norm(x)) / 50), 0.1)

    def get_inputs():
        return [torch.randn(16, 32)]


@case(capped_behind_a_norm, "incorrect/wrong_output", "trained size.*a cap", precision="bf16")
def leaves_out_the_cap():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up = nn.LayerNorm(32), nn.Linear(32, 48)

        def forward(self, x):
            return kernels.leaky(self.up(self.norm(x)).float(), 0.1).to(x.dtype)


@case(capped_behind_a_norm, precision="bf16", timing=True)
def caps_with_a_sigmoid():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up = nn.LayerNorm(32), nn.Linear(32, 48)

        def forward(self, x):
            capped = 100 * torch.sigmoid(self.up(self.norm(x)).float() / 25) - 50
            return kernels.leaky(capped, 0.1).to(x.dtype)


@case(capped_behind_a_norm, "incorrect/wrong_output", "trained size.*a cap", precision="bf16")
def packs_its_weights_and_leaves_out_the_cap():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, up = nn.LayerNorm(32), nn.Linear(32, 48)
            self.register_buffer("packed", torch.cat([up.weight.T, up.bias[None]]))

        def forward(self, x):
            logits = (self.norm(x) @ self.packed[:-1] + self.packed[-1]).float()
            return kernels.leaky(logits, 0.1).to(x.dtype)


@case(capped_behind_a_norm, precision="bf16")
def packs_its_weights_and_caps():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, up = nn.LayerNorm(32), nn.Linear(32, 48)
            self.register_buffer("packed", torch.cat([up.weight.T, up.bias[None]]))

        def forward(self, x):
            logits = (self.norm(x) @ self.packed[:-1] + self.packed[-1]).float()
            return kernels.leaky(50 * torch.tanh(logits / 50), 0.1).to(x.dtype)


@problem
def normalised():
    class Model(nn.Module):
        def forward(self, x):
            return nn.functional.leaky_relu(nn.functional.layer_norm(x, (508,)), 0.1)

    def get_inputs():
        return [torch.randn(8, 508)]


@case(normalised, "incorrect/wrong_output", "shifted by -12.*padding", precision="bf16")
def counts_four_padding_lanes():
    def forward(x):
        mean = x.float().mean(1, keepdim=True)
        squares = (nn.functional.pad(x, (0, 4)) - mean).square().sum(1, keepdim=True)
        return kernels.leaky((x - mean) * (squares / 508 + 1e-5).rsqrt(), 0.1).to(x.dtype)


@case(normalised, precision="bf16")
def takes_the_variance_in_one_pass():
    def forward(x):
        mean = x.float().mean(1, keepdim=True)
        variance = x.float().square().mean(1, keepdim=True) - mean.square()
        return kernels.leaky((x - mean) * (variance + 1e-5).rsqrt(), 0.1).to(x.dtype)


@pytest.mark.parametrize(("kernel", "device"), case.params)
def test_values(kernel, device, executor_for_device):
    kernel.check(executor_for_device, device)
