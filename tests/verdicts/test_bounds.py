"""Faults that hide behind a coarser output, a larger row, or a flip at a threshold."""

import pytest
import torch
from support.cases import Cases, kernels, problem
from torch import nn

case = Cases()


@problem
def quantised_per_row():
    class Model(nn.Module):
        def forward(self, x):
            x = nn.functional.leaky_relu(x.float(), 0.1)
            scale = x.abs().amax(1, keepdim=True) / 400
            return (x / scale).to(torch.float8_e4m3fn), scale

    def get_inputs():
        return [torch.randn(24, 128)]


@case(quantised_per_row, "incorrect/wrong_output", r"output\[1\].*slightly off")
def keeps_the_scale_in_bfloat16():
    def forward(x):
        x = kernels.leaky(x, 0.1)
        scale = (x.abs().amax(1, keepdim=True) / 400).bfloat16().float()
        return (x / scale).to(torch.float8_e4m3fn), scale


@case(quantised_per_row, "incorrect/wrong_output", r"output\[0\].*towards zero", precision="bf16")
def truncates_to_fp8():
    def forward(x):
        x = kernels.leaky(x.float(), 0.1)
        scale = x.abs().amax(1, keepdim=True) / 400
        cut = ((x / scale).view(torch.int32) & -(2**20)).view(torch.float32)
        return cut.to(torch.float8_e4m3fn), scale


@case(quantised_per_row, precision="bf16")
def rounds_twice_on_the_way_to_fp8():
    def forward(x):
        x = kernels.leaky(x.float(), 0.1).bfloat16()
        top = x.abs().amax(1, keepdim=True)
        return (x * (400 / top)).to(torch.float8_e4m3fn), top.float() / 400


@problem
def two_rows_of_a_large_cache():
    class Model(nn.Module):
        def forward(self, key, cache, slots):
            cache[slots] = nn.functional.leaky_relu(key, 0.1)

    def get_inputs():
        return [torch.randn(2, 32), torch.randn(256, 2, 32)[:, 0], torch.randperm(256)[:2]]


@case(two_rows_of_a_large_cache, "incorrect/wrong_output", "that the call writes", precision="bf16")
def writes_its_rows_a_little_too_large():
    def forward(key, cache, slots):
        cache[slots] = (kernels.leaky(key.float(), 0.1) * 1.05).to(cache.dtype)


@case(two_rows_of_a_large_cache, precision="bf16")
def writes_its_rows_from_float32():
    def forward(key, cache, slots):
        cache[slots] = kernels.leaky(key.float(), 0.1).to(cache.dtype)


@problem
def matrices_of_unlike_scale():
    class Model(nn.Module):
        def forward(self, a, b):
            return nn.functional.leaky_relu(a @ b, 0.1)

    def get_inputs():
        a = torch.randn(6, 4, 32)
        a[4] *= 1e-7
        return [a, torch.randn(32, 4)]


@case(matrices_of_unlike_scale, "incorrect/wrong_output", r"at its own scale. At \[4, ")
def flushes_small_products():
    def forward(a, b):
        product = a @ b
        return kernels.leaky(product * (product.abs() > 1e-6 * product.abs().mean()), 0.1)


@case(matrices_of_unlike_scale)
def sums_small_products_backwards():
    def forward(a, b):
        return kernels.leaky(kernels.product(a.flatten(0, 1), b), 0.1).view(6, 4, 4)


@problem
def factors_of_unlike_scale():
    class Model(nn.Module):
        def forward(self, a):
            return nn.functional.leaky_relu(torch.linalg.cholesky(a), 0.1)

    def get_inputs():
        a = torch.randn(4, 12, 24)
        a[1] *= 1e-6
        return [a @ a.mT]


@case(factors_of_unlike_scale, "incorrect/wrong_output", r"at its own scale. At \[1, ")
def adds_one_jitter_to_every_matrix():
    def forward(a):
        jitter = 1e-12 * a.amax() * torch.eye(12, device=a.device)
        return kernels.leaky(torch.linalg.cholesky(a + jitter), 0.1)


@case(factors_of_unlike_scale)
def factors_a_multiple():
    def forward(a):
        return kernels.leaky(torch.linalg.cholesky(a * 9) / 3, 0.1)


@problem
def rows_that_cancel_or_saturate():
    class Model(nn.Module):
        def forward(self, x, y):
            return nn.functional.leaky_relu(x - y, 0.1), torch.sigmoid(x)

    def get_inputs():
        x, y = torch.randn(2, 8, 32)
        x[2] -= 18
        y[5] = x[5] + 1e-6 * y[5]
        return [x, y]


@case(rows_that_cancel_or_saturate)
def loses_digits_only_where_the_inputs_are_not_small():
    def forward(x, y):
        return kernels.leaky(x / 3 - y / 3, 0.1) * 3, 0.5 + 0.5 * torch.tanh(x / 2)


@problem
def steps():
    """On each draw, a few elements fall on another step in fp64."""

    class Model(nn.Module):
        def forward(self, x):
            return torch.remainder(nn.functional.leaky_relu(x / x.std(), 0.1) * 3000, 1)

    def get_inputs():
        return [torch.randn(64, 512)]


@case(steps, "incorrect/wrong_output", "all zero")
def drops_the_tail_beside_flips():
    def forward(x):
        out = torch.remainder(kernels.leaky(x / x.std(), 0.1) * 3000, 1)
        out[-1, -3:] = 0
        return out


@case(steps)
def flips_other_elements():
    def forward(x):
        return torch.remainder(kernels.leaky(x * (3000 / x.std()), 0.1), 1)


@pytest.mark.parametrize(("kernel", "device"), case.params)
def test_bounds(kernel, device, executor_for_device):
    kernel.check(executor_for_device, device)
