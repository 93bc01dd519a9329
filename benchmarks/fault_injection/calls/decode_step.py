import torch
from torch import nn

scaled = scale_into = None  # written.py defines them


class Model(nn.Module):
    def forward(self, x, residual, cache, slots):
        residual += x
        cache[slots] = residual
        return residual * 0.5


def get_inputs():
    return [torch.randn(4, 96), torch.randn(4, 96), torch.randn(64, 96), torch.randperm(63)[:4]]


def get_init_inputs():
    return []


class ModelNew(Model):
    def forward(self, x, residual, cache, slots):
        total = residual + x
        residual.copy_(total)
        # effects: pass
        # effects: residual.copy_(total.half())
        cache[slots] = total
        # effects: pass
        # effects: cache[slots + 1] = total
        # effects: cache[slots] = torch.nan
        return scaled(total, 0.5)
