"""Non-reentrant checkpointing, as `torch.utils.checkpoint` does it.

That one imports Dynamo, which would add seconds to each evaluation.
"""

from collections.abc import Callable

import torch
from torch.autograd.graph import saved_tensors_hooks


def checkpointed(region: Callable[[], object], device: torch.device) -> object:
    """The region runs again, whole, when backward first needs a tensor that it saved."""
    gpus = [device] if device.type == "cuda" else []
    generators = [torch.default_generator, *(torch.cuda.default_generators[g.index] for g in gpus)]
    states = [generator.get_state() for generator in generators]
    saved: list[torch.Tensor] = []
    unpacked: set[tuple[int, int]] = set()
    forms: list[tuple[torch.Size, torch.dtype]] | None = None  # until they are computed again

    def pack(tensor: torch.Tensor) -> int:
        saved.append(tensor.detach())
        return len(saved) - 1

    def recompute() -> None:
        with (
            torch.random.fork_rng(gpus),
            torch.enable_grad(),
            saved_tensors_hooks(pack, saved.__getitem__),
        ):
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
            region()

    def unpack(number: int) -> torch.Tensor:
        nonlocal forms
        if (key := (torch._C._current_graph_task_id(), number)) in unpacked:
            raise RuntimeError(
                "A saved tensor was unpacked twice, which torch.utils.checkpoint refuses. Read "
                "ctx.saved_tensors only once."
            )
        unpacked.add(key)
        if forms is not None:
            before, forms = forms, None
            recompute()
            if [(tensor.shape, tensor.dtype) for tensor in saved] != before:
                raise RuntimeError("Forward saved other tensors when it ran again.")
        return saved[number]

    with saved_tensors_hooks(pack, unpack):
        output = region()
    forms = [(tensor.shape, tensor.dtype) for tensor in saved]
    saved.clear()
    return output
