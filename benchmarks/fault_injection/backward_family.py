"""One correct backward kernel and its mutants. Forward is left to PyTorch."""

from dataclasses import dataclass
from pathlib import Path

import torch

from fault_injection.family import Family
from fault_injection.mutations import choose_faults

_HERE = Path(__file__).parent
_MODULE = """
class Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx, model, x, gain):
        ctx.save_for_backward(x, gain)
        return Model.forward(model, x)

    @staticmethod
    def backward(ctx, dy):
        x, gain = ctx.saved_tensors
        out = x.new_empty(ROWS, 2 * COLS)
        extension.run({variant}, x, dy.contiguous(), gain, out)
        return None, out[:, :COLS], out[:, COLS:].sum(0)


class ModelNew(Model):
    def forward(self, x):
        return Step.apply(self, x, self.gain)
"""


class _Gradients(torch.nn.Module):
    """What the kernel computes, for the oracle."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor, upstream: torch.Tensor) -> torch.Tensor:
        def row_losses(x_shift: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
            output = torch.func.functional_call(self.model, {"gain": gain}, (x + x_shift,))
            return (output * upstream).sum(1)

        # In forward mode: autograd's engine would start CUDA before the oracle forks.
        jacobians = torch.func.jacfwd(row_losses, (0, 1))(torch.zeros_like(x[0]), self.model.gain)
        return torch.cat(jacobians, dim=1)


@dataclass(frozen=True)
class BackwardFamily(Family):
    backward = True

    def instance(self) -> tuple[torch.nn.Module, list[torch.Tensor]]:
        model, (x,) = super().instance()
        return _Gradients(model), [x, torch.randn_like(x)]

    def _body(self, kernel: str) -> str:
        return f"{(_HERE / 'rows.inl').read_text()}{kernel}\nRUN_ROWS"

    def _module(self, variant: int) -> str:
        return _MODULE.format(variant=variant)


def make_backward_families(device: str, count: int, seed: int) -> list[Family]:
    paths = sorted((_HERE / "backward").glob("*.inl"))
    faults = choose_faults({path.stem: path.read_text() for path in paths}, count, seed)
    by_path = {path: tuple(f for f in faults if f.kernel == path.stem) for path in paths}
    return [BackwardFamily(path, own, device == "cuda") for path, own in by_path.items() if own]
