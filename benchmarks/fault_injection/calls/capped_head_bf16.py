import torch
from torch import nn

scaled = scale_into = None  # written.py defines them


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.LayerNorm(250), nn.Linear(250, 64)

    def forward(self, x):
        return torch.tanh(self.head(self.norm(x)) / 30) * 30


def get_inputs():
    return [torch.randn(16, 250)]


def get_init_inputs():
    return []


class ModelNew(Model):
    def forward(self, x):
        lanes, mean = x.float(), x.float().mean(1, keepdim=True)
        # values: lanes, mean = nn.functional.pad(x, (0, 6)), x.float().mean(1, keepdim=True)
        variance = (lanes - mean).square().sum(1, keepdim=True) / 250
        normed = (x - mean) * (variance + 1e-5).rsqrt() * self.norm.weight + self.norm.bias
        logits = self.head(normed.to(x.dtype)).float()
        return scaled(torch.tanh(logits / 30), 30).to(x.dtype)
        # values: return scaled(torch.tanh(logits / 50), 50).to(x.dtype)
        # values: return scaled(logits.clamp(-30, 30), 1).to(x.dtype)
