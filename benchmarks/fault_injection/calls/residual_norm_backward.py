import torch
from torch import nn

scaled = scale_into = None  # written.py defines them


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(48))

    def forward(self, x, residual):
        total = x + residual
        return nn.functional.rms_norm(total, (48,), self.gain, 1e-6), total


def get_inputs():
    return [torch.randn(4, 8, 48), torch.randn(4, 8, 48)]


def get_init_inputs():
    return []


class ModelNew(Model):
    def forward(self, x, residual):
        return Norm.apply(x, residual, self.gain)
        # autograd: return Norm.apply(x, residual, self.gain.data)


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, gain):
        total = x + residual
        ctx.scale = Norm.scale = torch.rsqrt(total.square().mean(-1, keepdim=True) + 1e-6)
        ctx.save_for_backward(total, gain)
        # autograd: ctx.save_for_backward(x, gain)
        # autograd: ctx.save_for_backward(total, gain); ctx.set_materialize_grads(False)
        return scaled(total * ctx.scale * gain, 1), total

    @staticmethod
    def backward(ctx, dy, dtotal):
        total, gain = ctx.saved_tensors
        # autograd: total, gain = ctx.saved_tensors[0], ctx.saved_tensors[1]
        scale = ctx.scale
        # autograd: scale = Norm.scale
        dy = scaled(dy, 1)
        # autograd: scale_into(dy, dy := torch.empty_like(total), 1, 0, dy.numel())
        # autograd: dy = scaled(dy.view(-1, 48), 1).view(dy.shape)
        # autograd: dy = scaled(dy.half(), 1)
        unit = total * scale
        # autograd: unit = total.mul_(scale)
        dgain = (dy * unit).sum((0, 1))
        # autograd: dgain = (dy * unit).sum((0, 1)) if ctx.needs_input_grad[0] else None
        # autograd: dgain = sum((dy * unit).view(-1, 48).bfloat16()).float()
        along = (dy * gain * unit).mean(-1, keepdim=True)
        # autograd: along = (dy * gain * unit).mean(-1, keepdim=True) * gain
        dx = (dy * gain - unit * along) * scale + dtotal
        # autograd: dx = (dy * gain - unit * along) * scale
        # autograd: dx = dtotal.add_((dy * gain - unit * along) * scale)
        return dx, dx, dgain
        # autograd: return dx, None, dgain
        # autograd: return dx, dx if ctx.needs_input_grad[0] else None, dgain
