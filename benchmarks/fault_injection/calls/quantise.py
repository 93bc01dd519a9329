import torch
from torch import nn

scaled = scale_into = None  # written.py defines them


class Model(nn.Module):
    def forward(self, x):
        scale = x.abs().amax(1, keepdim=True) / 448
        codes = (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return codes, scale


def get_inputs():
    return [torch.randn(32, 128)]


def get_init_inputs():
    return []


class ModelNew(Model):
    def forward(self, x):
        scale = scaled(x.abs().amax(1, keepdim=True), 1 / 448)
        # tolerances: scale = scaled(x.abs().amax(1, keepdim=True), 1 / 447)
        wide = (x / scale).clamp(-448, 448)
        bits = wide.view(torch.int32)
        # tolerances: bits = wide.view(torch.int32) & -(2**20)
        # tolerances: bits = (wide.view(torch.int32) + (wide < 0).int() * (2**20 - 1)) & -(2**20)
        return bits.view(torch.float32).to(torch.float8_e4m3fn), scale
