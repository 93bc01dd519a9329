"""First uses that cost tens of milliseconds each, made while the worker waits for a job."""

import torch

from kettle.wire.elements import identical, spread_sample
from kettle.worker.reference.truth import Float64Mode
from kettle.worker.tracing.watch import Watcher


def warm_up(device: torch.device, watcher: Watcher) -> None:
    """CUDA loads each kernel's module when it is first launched."""
    values = torch.randn(64, 64, device=device) * torch.rand(64, device=device)
    with watcher.watching():
        copy = torch.empty_like(values).copy_(values)
    identical(spread_sample(values, 16).clone(), spread_sample(copy, 16))
    with Float64Mode(torch.float32):
        torch.relu(values + values).sum(dim=0)
    torch.relu(values + values).sum()
