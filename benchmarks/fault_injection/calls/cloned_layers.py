import copy

import torch
from torch import nn

scaled = scale_into = None  # written.py defines them


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(32, 32)
        self.register_buffer("key_scale", torch.tensor(1.0))
        self.register_buffer("correction", torch.zeros(32))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        layer = Layer()
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = (layer(x) * layer.key_scale + layer.correction) * 2
        return x


def get_inputs():
    return [torch.randn(8, 32)]


def get_init_inputs():
    return []


class ModelNew(Model):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            # state: x = self.layers[0](x)
            x = x * layer.key_scale
            # state: pass
            # state: x = x * self.layers[0].key_scale
            x = scaled(x + layer.correction, 2)
            # state: x = scaled(x, 2)
        return x
