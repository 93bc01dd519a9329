import torch
from torch import nn

scaled = scale_into = None  # written.py defines them


class Model(nn.Module):
    def forward(self, gate, up, bias):
        return gate * 2 + up + bias


def get_inputs():
    return [*torch.randn(16, 128).chunk(2, dim=1), torch.randn(64, 16).T]


def get_init_inputs():
    return []


class ModelNew(Model):
    def forward(self, gate, up, bias):
        out = torch.empty(gate.shape, device=gate.device)
        scale_into(gate.contiguous(), out, 2, 0, out.numel())
        # layout: scale_into(gate, out, 2, 0, out.numel())
        out += up
        # layout: out += up.as_strided(up.shape, up.stride(), 0)
        return out + bias
        # layout: return out + bias.as_strided(bias.shape, (64, 1))
