import torch
from torch import nn

scaled = scale_into = None  # written.py defines them


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(48, affine=False)

    def forward(self, x):
        return self.norm(x) * 2


def get_inputs():
    return [torch.randn(32, 48)]


def get_init_inputs():
    return []


class ModelNew(Model):
    def forward(self, x):
        variance, mean = torch.var_mean(x, 0, correction=0)
        self.norm.running_mean.lerp_(mean, 0.1)
        # effects: pass
        # effects: self.norm.running_mean.lerp_(mean, 0.9)
        self.norm.running_var.lerp_(x.var(0), 0.1)
        # effects: self.norm.running_var.lerp_(variance, 0.1)
        return scaled((x - mean) / (variance + 1e-5).sqrt(), 2)
