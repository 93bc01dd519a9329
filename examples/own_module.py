"""From a module of your own to a faster one that you can import.

python examples/own_module.py --model openai/NAME
"""

import argparse
import importlib
import sys
from pathlib import Path

import torch
from torch import nn

import kettle


class GatedScale(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(features))

    def forward(self, x, *, keep):
        return torch.where(keep, x * torch.sigmoid(x) * self.gain, 0)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", required=True)
parser.add_argument("--base-url")
parser.add_argument("--key-variable")
parser.add_argument("--backend", choices=["cuda", "triton", "cpp"])
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--out", type=Path, default=Path("own_module"))
options = parser.parse_args()
device = options.device

module = GatedScale(512).eval().to(device)
x, keep = torch.randn(16, 512, device=device), torch.rand(16, 512, device=device) < 0.9

problem = kettle.new(options.out / "gated_scale.py", module, (x,), {"keep": keep}, device=device)
episode = kettle.optimize(
    problem,
    model=options.model,
    base_url=options.base_url,
    model_options={"key_variable": options.key_variable},
    backend=options.backend,
    device=device,
    out=options.out / "run",
    progress=print,
)
print(f"{episode.verdict or episode.ending}: see {episode.report}")
if episode.verdict != "correct":
    sys.exit(1)

(exported,) = kettle.export(episode.folder, out=options.out, device=device, progress=print)
sys.path.insert(0, str(exported.parent))
fast = importlib.import_module(exported.stem).ModelNew().to(device)
fast.load_state_dict(module.state_dict())
with torch.no_grad():
    torch.testing.assert_close(fast(x, keep=keep), module(x, keep=keep), rtol=1e-3, atol=1e-4)
print(f"{exported} agrees with the original.")
