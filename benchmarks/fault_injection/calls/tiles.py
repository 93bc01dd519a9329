import torch
from torch import nn

scaled = scale_into = None  # written.py defines them


class Model(nn.Module):
    def forward(self, x):
        return x * 3 + x.sum(0)


def get_inputs():
    return [torch.randn(15, 67)]


def get_init_inputs():
    return []


class ModelNew(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("start", torch.zeros(67), persistent=False)
        # memory: self.register_buffer("start", torch.empty(67), persistent=False)

    def forward(self, x):
        work, out, count = torch.empty_like(x), torch.empty_like(x), x.numel()
        scale_into(x, work, 3, 0, count)
        # memory: scale_into(x, work, 3, 0, count + 1)
        scale_into(work + x.sum(0) + self.start, out, 1, 0, count)
        # memory: scale_into(work + x.sum(0) + self.start, out, 1, 0, count + 3)
        # memory: scale_into(work + x.sum(0) + self.start, out, 1, -1, count)
        return out
