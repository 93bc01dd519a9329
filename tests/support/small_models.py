"""A small language model in plain PyTorch, written as such models usually are."""

import functools

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDTH, CLASSES = 32, 50


def logged(forward):
    @functools.wraps(forward)
    def wrapper(self, *args, **kwargs):
        self.log.append("called")
        return forward(self, *args, **kwargs)

    return wrapper


def rotate_half(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


def turn(q, k, cos, sin):
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


def next_token_loss(logits, labels):
    shifted = functional.pad(labels, (0, 1), value=-100)[..., 1:]
    return functional.cross_entropy(logits.float().view(-1, CLASSES), shifted.reshape(-1))


class Norm(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = 1e-5

    def forward(self, x):
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * wide.to(x.dtype)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, 48), nn.Linear(WIDTH, 48)
        self.down, self.act = nn.Linear(48, WIDTH), nn.SiLU()
        self.log = []

    @logged
    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, *, angles, cache=None):
        q, k, v = (each(x).unflatten(-1, (2, -1)).transpose(1, 2) for each in self.qkv)
        q, k = turn(q, k, *angles)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return mixed.transpose(1, 2).flatten(2), cache


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.attention, self.second, self.mlp = Norm(), Attention(), Norm(), Mlp()

    def forward(self, x, angles, cache):
        mixed, _ = self.attention(self.first(x), angles=angles, cache=cache)
        x = x + mixed
        residual = x
        x = self.second(x)
        return residual + self.mlp(x)


class Cache:
    pass


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(CLASSES, WIDTH), nn.Dropout(0.1)
        self.blocks, self.norm = nn.ModuleList([Block(), Block()]), Norm()
        self.head = nn.Linear(WIDTH, CLASSES, bias=False)
        self.head.weight = self.embedding.weight
        self.checkpointing = None

    def forward(self, ids, labels=None):
        x = self.dropout(self.embedding(ids))
        steps = torch.arange(ids.shape[1], device=ids.device)[None, :, None]
        angles = (steps * 0.5 ** torch.arange(WIDTH // 4, device=ids.device)).tile(2)
        angles = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for block in self.blocks:
            if self.checkpointing:
                x = checkpoint(block, x, angles, Cache(), **self.checkpointing)
            else:
                x = block(x, angles, Cache())
        logits = self.head(self.norm(x))
        return logits, None if labels is None else next_token_loss(logits, labels)


def language_model():
    torch.manual_seed(0)
    model = LanguageModel()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def tokens(batch=3, length=12):
    return torch.randint(CLASSES, (batch, length), generator=torch.Generator().manual_seed(1))


def train(model, ids=None):
    """The loss and the gradients of one step, under the same dropout each time."""
    ids = (tokens() if ids is None else ids).to(next(model.parameters()).device)
    torch.manual_seed(2)
    _, loss = model(ids, labels=ids)
    loss.backward()
    return loss.detach(), [each.grad for each in model.parameters()]
