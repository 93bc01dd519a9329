"""Small problems, each with one property that a weak test would miss."""

import torch
from support.cases import problem
from torch import nn


@problem
def leaky():
    """Its own inputs are all positive, like many of KernelBench's."""

    class Model(nn.Module):
        def forward(self, x):
            return nn.functional.leaky_relu(x, 0.1)

    def get_inputs():
        return [torch.rand(64, 250)]


@problem
def leaky_of_any_shape():
    class Model(nn.Module):
        def forward(self, x):
            return nn.functional.leaky_relu(x, 0.1)

    def get_inputs():
        return [torch.randn(popcorn_pri.jitter_int(64), popcorn_pri.jitter_int(250))]


@problem
def leaky_in_place():
    class Model(nn.Module):
        def forward(self, x):
            return nn.functional.leaky_relu_(x, 0.1).view(-1)

    def get_inputs():
        return [torch.randn(64, 250)]


@problem
def large_leaky():
    class Model(nn.Module):
        def forward(self, x):
            return nn.functional.leaky_relu(x, 0.1)

    def get_inputs():
        return [torch.randn(1200, 4096)]


@problem
def relu():
    class Model(nn.Module):
        def forward(self, x):
            return torch.relu(x)

    def get_inputs():
        return [torch.randn(64, 250)]


@problem
def matmul():
    class Model(nn.Module):
        def forward(self, a, b):
            return a @ b

    def get_inputs():
        return [torch.rand(64, 4096), torch.rand(4096, 64)]


@problem
def softmax():
    """Every output is below KernelBench's absolute tolerance."""

    class Model(nn.Module):
        def forward(self, x):
            return torch.softmax(x, dim=1)

    def get_inputs():
        return [torch.rand(4, 20_000)]


@problem
def row_sum():
    class Model(nn.Module):
        def forward(self, x):
            return x.sum(dim=1)

    def get_inputs():
        return [torch.randn(64, 1000)]


@problem
def argmax():
    class Model(nn.Module):
        def forward(self, x):
            return x.argmax(dim=1)

    def get_inputs():
        return [torch.randn(200, 50)]


@problem
def layer_norm():
    """Its parameters start as a scale of 1 and a bias of 0."""

    class Model(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.norm = nn.LayerNorm(width)

        def forward(self, x):
            return self.norm(x)

    def get_inputs():
        return [torch.randn(32, 64)]

    def get_init_inputs():
        return [64]


@problem
def two_layers():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(48, 48)
            self.second = nn.Linear(48, 48)

        def forward(self, x):
            return self.second(torch.relu(self.first(x)))

    def get_inputs():
        return [torch.randn(32, 48)]


@problem
def convolution():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(8, 16, 3)
            self.norm = nn.BatchNorm2d(16)

        def forward(self, x):
            return torch.relu(self.norm(self.conv(x)))

    def get_inputs():
        return [torch.randn(4, 8, 16, 16)]


@problem
def with_dropout():
    class Model(nn.Module):
        def forward(self, x):
            return nn.functional.dropout(torch.relu(x), 0.5, self.training)

    def get_inputs():
        return [torch.randn(64, 250)]


@problem
def with_noise():
    class Model(nn.Module):
        def forward(self, x):
            return torch.relu(x + torch.randn_like(x))

    def get_inputs():
        return [torch.randn(64, 250)]


@problem
def with_state():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(16, 50))

        def forward(self, x):
            self.total += torch.tanh(x)
            return torch.relu(self.total)

    def get_inputs():
        return [torch.randn(16, 50)]


@problem
def threshold():
    """Each row sums to 0.3 but for rounding, so any other order of summing flips outputs."""

    FIXED_INPUTS = (0,)  # noqa: F841

    class Model(nn.Module):
        def forward(self, x):
            total = x.sum(dim=1)
            return torch.where(total > 0.3, x[:, 0], x[:, 1]), total > 0.3

    def get_inputs():
        x = torch.rand(20_000, 16)
        x[:40] *= 0.3 / x[:40].sum(dim=1, keepdim=True)
        return [x]


@problem
def masked_scores():
    class Model(nn.Module):
        def forward(self, x, keep):
            return torch.relu(x).masked_fill(keep == 0, -1e9)

    def get_inputs():
        return [torch.randn(64, 250), torch.randint(0, 2, (64, 250)).float()]


@problem
def with_infinities():
    class Model(nn.Module):
        def forward(self, x):
            return torch.log(torch.relu(x))

    def get_inputs():
        return [torch.randn(64, 250)]


@problem
def counting():
    """Its state is a plain attribute, and it overflows on scaled inputs."""

    class Model(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return torch.relu(x.exp() * self.calls)

    def get_inputs():
        return [torch.randn(16, 50)]


@problem
def total():
    class Model(nn.Module):
        def forward(self, x):
            return x.sum()

    def get_inputs():
        return [torch.randn(64, 64)]


@problem
def lazy_linear():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.LazyLinear(8)

        def forward(self, x):
            return torch.relu(self.linear(x))

    def get_inputs():
        return [torch.randn(16, 50)]


@problem
def filled_with_the_lowest():
    import numpy

    class Model(nn.Module):
        def forward(self, x, columns):
            out = torch.relu(x)
            out[:, :columns] = torch.finfo(x.dtype).min
            return out

    def get_inputs():
        return [torch.randn(16, 50), numpy.int64(5)]


@problem
def updating_its_input():
    class Model(nn.Module):
        def forward(self, x, seen):
            seen += x
            return torch.relu(x)

    def get_inputs():
        return [torch.randn(16, 50), torch.randn(16, 50)]


@problem
def two_norms():
    """Both start with the same scale and the same bias."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.LayerNorm(64), nn.LayerNorm(64)

        def forward(self, x):
            return self.second(torch.relu(self.first(x)))

    def get_inputs():
        return [torch.randn(32, 64)]


@problem
def frozen_batch_norm():
    """Its statistics start as a mean of 0 and a variance of 1."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(64)
            self.eval()

        def forward(self, x):
            return self.norm(x)

    def get_inputs():
        return [torch.randn(32, 64)]


@problem
def zeroed_bias():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(48, 48)
            self.linear.bias.data.zero_()

        def forward(self, x):
            return self.linear(x)

    def get_inputs():
        return [torch.randn(32, 48)]


@problem
def large_lookup():
    """Most of its work is on indices, and they are too many to be drawn cheaply."""

    class Model(nn.Module):
        def forward(self, x, indices):
            return torch.relu(x) * indices.sum(dim=1).float()

    def get_inputs():
        return [torch.randn(64), torch.randint(0, 9, (64, 33_000))]


@problem
def awkward_to_copy():
    """It holds a module, and takes a dictionary with integer keys."""

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.functions = nn.functional

        def forward(self, by_layer):
            return self.functions.relu(by_layer[3])

    def get_inputs():
        return [{3: torch.randn(16, 50)}]


@problem
def argmax_of_long_rows():
    class Model(nn.Module):
        def forward(self, x):
            return x.argmax(dim=1)

    def get_inputs():
        return [torch.randn(16, 20_000)]


@problem
def with_a_layout_copy():
    class Model(nn.Module):
        def forward(self, x):
            return torch.relu(x[:, :50].reshape(-1))

    def get_inputs():
        return [torch.randn(16, 64)]
