import torch
from torch import nn

scaled = scale_into = None  # written.py defines them


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(20, 64))

    def forward(self, tokens, logits, targets):
        return nn.functional.cross_entropy(logits + self.table[tokens], targets)


def get_inputs():
    targets = torch.randint(64, (24,)).masked_fill(torch.randperm(24) < 3, -100)
    return [torch.randint(20, (24,)), torch.randn(24, 64), targets]


def get_init_inputs():
    return []


class ModelNew(Model):
    def forward(self, tokens, logits, targets):
        return Loss.apply(tokens, logits, targets, self.table)


class Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tokens, logits, targets, table):
        ctx.save_for_backward(tokens, logits, targets, table)
        return nn.functional.cross_entropy(logits + table[tokens], targets)

    @staticmethod
    def backward(ctx, dloss):
        tokens, logits, targets, table = ctx.saved_tensors
        kept = (targets >= 0)[:, None]
        shares = (logits + table[tokens]).softmax(-1)
        # autograd: shares = (e := (logits + table[tokens]).exp()) / e.sum(-1, keepdim=True)
        dlogits = (shares - nn.functional.one_hot(targets.clamp_min(0), 64)) * kept
        # autograd: dlogits = shares - nn.functional.one_hot(targets.clamp_min(0), 64) * kept
        dlogits = scaled(dlogits * dloss / kept.sum(), 1)
        # autograd: dlogits = scaled(dlogits / kept.sum(), 1)
        # autograd: dlogits = scaled(dlogits * dloss / len(kept), 1)
        # autograd: scale_into(dlogits * dloss / kept.sum(), dlogits := logits.detach(), 1, 0, 1536)
        dtable = torch.zeros_like(table)
        # autograd: dtable = torch.empty_like(table)
        dtable.index_add_(0, tokens, dlogits)
        # autograd: dtable[tokens] = dlogits
        return None, dlogits, None, dtable
