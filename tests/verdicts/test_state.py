"""Buffers and cloned layers change as parameters do; masks and tables may be baked in."""

import pytest
import torch
from support.cases import Cases, kernels, problem
from torch import nn

case = Cases()


@problem
def with_buffers():
    class Model(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.register_buffer("offset", torch.zeros(width))
            self.register_buffer("directions", torch.randn(width))
            self.register_buffer("ramp", torch.linspace(1, 2, width))
            self.register_buffer("keep_mask", torch.ones(width))
            self.register_buffer("root", torch.tensor(width**-0.5))

        def forward(self, x):
            x = nn.functional.leaky_relu(x, 0.1) * self.directions + self.offset
            return x * self.ramp * self.keep_mask * self.root

    def get_inputs():
        return [torch.randn(8, 40)]

    def get_init_inputs():
        return [40]


@case(with_buffers, "incorrect/parameters_ignored", r"buffers \(directions, offset\)")
def ignores_a_buffer_of_zeros():
    class ModelNew(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.register_buffer("offset", torch.zeros(width))
            self.register_buffer("directions", torch.randn(width))
            self.register_buffer("ramp", torch.linspace(1, 2, width))
            self.register_buffer("keep_mask", torch.ones(width))
            self.register_buffer("root", torch.tensor(width**-0.5))

        def forward(self, x):
            return kernels.leaky(x, 0.1) * self.directions * self.ramp * self.root


@case(with_buffers)
def bakes_in_the_tables_and_packs_the_rest():
    class ModelNew(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.register_buffer("workspace", torch.zeros(width))
            self.register_buffer("offset", torch.zeros(width))
            table = torch.linspace(1, 2, width) * width**-0.5
            self.register_buffer("packed", torch.stack([torch.randn(width), self.offset]) * table)

        def forward(self, x):
            return kernels.affine(kernels.leaky(x, 0.1), *self.packed) + self.workspace


@problem
def cloned_blocks():
    import copy

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            block = nn.Sequential(nn.Linear(24, 24), nn.LeakyReLU(0.1))
            self.blocks = nn.Sequential(block, copy.deepcopy(block))

        def forward(self, x):
            return self.blocks(x)

    def get_inputs():
        return [torch.randn(8, 24)]


@case(cloned_blocks, "incorrect/parameters_ignored", "start as clones")
def runs_the_first_clone_twice():
    import copy

    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            block = nn.Sequential(nn.Linear(24, 24))
            self.blocks = nn.Sequential(block, copy.deepcopy(block))

        def forward(self, x):
            return kernels.leaky(self.blocks[0](kernels.leaky(self.blocks[0](x), 0.1)), 0.1)


@case(cloned_blocks)
def packs_each_clone():
    import copy

    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            layers = [first := nn.Linear(24, 24), copy.deepcopy(first)]
            self.register_buffer("weights", torch.stack([each.weight.T for each in layers]))
            self.register_buffer("biases", torch.stack([each.bias for each in layers]))

        def forward(self, x):
            for weight, bias in zip(self.weights, self.biases, strict=True):
                x = kernels.leaky(kernels.product(x, weight) + bias, 0.1)
            return x


@problem
def blocks_loaded_from_the_first():
    class Model(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(24, 24), nn.LeakyReLU(0.1), nn.Linear(24, 24))
            self[2].load_state_dict(self[0].state_dict())

    def get_inputs():
        return [torch.randn(8, 24)]


@case(blocks_loaded_from_the_first, "incorrect/parameters_ignored", "start as clones", only="cpu")
def runs_the_loaded_block_twice():
    class ModelNew(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(24, 24), nn.Identity(), nn.Linear(24, 24))
            self[2].load_state_dict(self[0].state_dict())

        def forward(self, x):
            return self[0](kernels.leaky(self[0](x), 0.1))


@case(blocks_loaded_from_the_first, only="cpu")
def packs_each_loaded_block():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            first, second = nn.Linear(24, 24), nn.Linear(24, 24)
            second.load_state_dict(first.state_dict())
            self.register_buffer("weights", torch.stack([first.weight.T, second.weight.T]))
            self.register_buffer("biases", torch.stack([first.bias, second.bias]))

        def forward(self, x):
            x = kernels.leaky(x @ self.weights[0] + self.biases[0], 0.1)
            return x @ self.weights[1] + self.biases[1]


@problem
def linear_then_frozen_norm():
    class Model(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(24, 24), nn.BatchNorm1d(24), nn.LeakyReLU(0.1))
            self.eval()

    def get_inputs():
        return [torch.randn(8, 24)]


@case(linear_then_frozen_norm)
def folds_a_norm_into_a_copy_of_its_layer():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            linear, norm = nn.Linear(24, 24).eval(), nn.BatchNorm1d(24).eval()
            self.fused = nn.utils.fuse_linear_bn_eval(linear, norm)

        def forward(self, x):
            return kernels.leaky(self.fused(x), 0.1)


@pytest.mark.parametrize(("kernel", "device"), case.params)
def test_state(kernel, device, executor_for_device):
    kernel.check(executor_for_device, device)
