"""One run that finds the linear layers whose logits go to a cross-entropy and nowhere else."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from kettle.acceleration.runtime import logits
from kettle.acceleration.runtime.callees import Description
from kettle.acceleration.runtime.dispatch import can_defer
from kettle.acceleration.runtime.installing import Sites, has_other_forward, install
from kettle.acceleration.sites import Recorded, Site, Variant, Workload
from kettle.acceleration.usage import Usage


def linear_then_loss(
    x: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    bias: torch.Tensor | None,
    ignore_index: int,
    softcap: float | None,
) -> torch.Tensor:
    scores = functional.linear(x, weight, bias)
    scores = (scores if softcap is None else torch.tanh(scores / softcap) * softcap).float()
    return functional.cross_entropy(scores, targets, ignore_index=ignore_index, reduction="sum")


def find_heads(usage: Usage, classes: Collection[int]) -> list[Site]:
    """`classes` are the widths of the logits that cross-entropies were given."""
    heads = {
        layer: Site(
            f"{name} and its loss in {type(owner).__name__}", "head", type(owner), None, name
        )
        for owner in usage.model.modules()
        for name, layer in owner.named_children()
        if type(layer) is nn.Linear and layer.out_features in classes
        if not has_other_forward(layer)
    }
    if heads:
        usage.run(_deferring(heads))
    return [site for site in heads.values() if site.calls]


@contextmanager
def _deferring(heads: dict[Any, Site]) -> Iterator[None]:
    was_read = set()

    def forward(layer: nn.Linear, x: torch.Tensor) -> torch.Tensor:
        site = heads[layer]
        site.callee, site.classes = layer, {layer.out_features}
        if not can_defer(layer, x):
            site.calls += 1
            site.left_out = site.left_out or "it has too few rows for that to save memory"
            return nn.Linear.forward(layer, x)
        return logits.defer(layer, x, lambda *a: _record(site, *a), lambda: was_read.add(site))

    for layer in heads:
        install(layer, forward, Sites())  # type: ignore[arg-type]
    yield
    for site in was_read:
        site.calls += 1
        site.left_out = "something other than a plain cross-entropy reads its logits"
        site.variants.clear()


def _record(site: Site, *arguments: Any) -> torch.Tensor:
    site.calls += 1
    kinds = repr([each.dtype if isinstance(each, torch.Tensor) else each for each in arguments])
    new = Variant(linear_then_loss, Description(), {}, len(arguments), (), None)
    workloads = site.variants.setdefault(kinds, new).workloads
    recorded = [Recorded.of(each) if isinstance(each, torch.Tensor) else each for each in arguments]
    shapes = tuple((x.shape, x.requires_grad) for x in recorded if isinstance(x, Recorded))
    workloads.setdefault(shapes, Workload(recorded, (), 0, [torch.float32])).calls += 1
    return linear_then_loss(*arguments)
