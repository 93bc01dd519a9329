"""One run in which each site's calls are written down, with the least work that they need."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from kettle.acceleration.runtime.callees import Describer, Indescribable
from kettle.acceleration.runtime.dispatch import autocast_type
from kettle.acceleration.runtime.reach import is_plain
from kettle.acceleration.sites import Recorded, Site, Variant, Workload

_MOST_LAYERS, _MOST_VARIANTS, _MOST_WORKLOADS = 8, 6, 6


@dataclass
class Work:
    """Of one call. Each input, weight, output and gradient counts as moved once."""

    site: Site
    forward_bytes: int = 0
    backward_bytes: int = 0
    forward_operations: int = 0
    backward_operations: int = 0
    is_half: bool = False  # the type of its matrix products
    operators: int = 0  # other than views and casts
    draws: bool = False


class Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, device: torch.device, foreign: Collection[nn.Module]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.work: defaultdict[Site, list[Work]] = defaultdict(list)
        self.classes: set[int] = set()  # how many each cross-entropy had
        self.entries: set[nn.Module] = set()  # the modules that `use` calls itself
        self._device, self._foreign = device, foreign  # other code has replaced their `forward`
        self._open: list[Work] = []
        self._describer = Describer()

    def observe(
        self, site: Site, callee: Any, args: Any, kwargs: dict[str, Any], call: Callable[[], Any]
    ) -> Any:
        site.calls, site.callee = site.calls + 1, callee if site.callee is None else site.callee
        site.inside.update({outer.site for outer in self._open} - {site})
        if not self._open and torch._C._current_graph_task_id() < 0:  # not a checkpoint's rerun
            self.entries.add(callee)
        around, self._open = self._open, []  # what recording does is no part of any call
        try:
            variant, workload = self._write_down(site, callee, args, kwargs)
        except Indescribable as why:
            site.left_out, variant, workload = site.left_out or str(why), None, None
        is_module = isinstance(callee, nn.Module)
        before = _holdings(callee) if variant and is_module else None
        self._open = [*around, work := Work(site)]
        try:
            outputs = call()
        finally:
            self._open = around
        weights = [*callee.parameters(), *callee.buffers()] if is_module else []
        _count_bytes(work, tree_leaves((args, kwargs)) + weights, tree_leaves(outputs))
        self.work[site].append(work)
        site.is_one_operator = work.operators == 1
        site.multiplies_matrices = work.forward_operations > 0
        if variant and workload:
            changed = before is not None and before != _holdings(callee)
            if reason := _why_unfit(outputs, draws=work.draws, keeps_state=changed):
                site.left_out = reason
                site.variants = {key: v for key, v in site.variants.items() if v is not variant}
            else:
                workload.outputs = [leaf.dtype for leaf in _tensors(tree_leaves(outputs))]
        return outputs

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        packet = getattr(func, "overloadpacket", None)
        if packet and torch.is_inference_mode_enabled():  # where `linear` comes here undivided
            with self:
                if (outputs := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return outputs
        outputs = func(*args, **kwargs)
        if packet is torch.ops.aten.nll_loss_forward:
            self.classes.add(args[0].shape[-1])
            for work in self._open:
                work.site.classes.add(args[0].shape[-1])
        if not (packet and self._open) or func.is_view or packet is torch.ops.aten._unsafe_view:
            return outputs
        given = (
            dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        )
        if "_scaled_dot_product" in func.name():
            operations = _attention_operations(*args[:3], is_causal=given.get("is_causal", False))
        else:
            count = flop_registry.get(packet)
            operations = count(*args, **kwargs, out_val=outputs) if count else 0
        for work in self._open:
            work.operators += packet is not torch.ops.aten._to_copy
            work.draws |= _draws(func, given)
            if operations:
                factors = [each for each in _tensors(args) if each.dim() > 1]
                work.forward_operations += operations
                work.backward_operations += operations * min(
                    2, sum(f.requires_grad for f in factors)
                )
                work.is_half = factors[0].element_size() <= 2
        return outputs

    def _write_down(
        self, site: Site, callee: Any, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Variant, Workload | None]:
        given = [*args, *kwargs.values()]
        if odd := _odd_one(given):
            raise Indescribable(f"it takes a {odd}, and a kernel takes tensors and plain values")
        if isinstance(callee, nn.Module) and len([*callee.modules()]) > _MOST_LAYERS:
            raise Indescribable(f"it has over {_MOST_LAYERS} layers, which are listed themselves")
        if isinstance(callee, nn.Module) and any(m in self._foreign for m in callee.modules()):
            raise Indescribable("other code has replaced its forward, or that of a layer in it")
        description = self._describer.describe(callee)
        weights = [attrgetter(path)(callee) for path in description.tensors]
        leaves, nesting = tree_flatten(given + weights)
        tensors = _tensors(leaves)
        if odd := _odd_one(weights):
            raise Indescribable(f"one of its weights is a {odd}")
        if {each.device for each in tensors if each.dim()} != {self._device}:
            raise Indescribable(f"it has no tensor, or one that is not on {self._device}")
        autocast = autocast_type(self._device.type)
        kinds = [(x.dtype, x.dim()) if isinstance(x, torch.Tensor) else repr(x) for x in leaves]
        key = repr((dataclasses.astuple(description), nesting, [*kwargs], kinds, autocast))
        if key not in site.variants:
            if len(site.variants) >= _MOST_VARIANTS:
                raise Indescribable(f"its calls differ in over {_MOST_VARIANTS} ways")
            values = {path: attrgetter(path)(callee) for path in description.attributes}
            site.variants[key] = Variant(
                callee, description, values, len(args), (*kwargs,), autocast
            )
        variant, with_grad = site.variants[key], torch.is_grad_enabled()
        shapes = tuple((x.shape, x.stride(), x.requires_grad and with_grad) for x in tensors)
        if shapes not in variant.workloads and len(variant.workloads) < _MOST_WORKLOADS:
            recorded = tree_map_only(torch.Tensor, Recorded.of, given)
            recorded += [Recorded.of(each, is_weight=True) for each in weights]
            variant.workloads[shapes] = Workload(recorded, (*kwargs,), len(weights), [])
        if workload := variant.workloads.get(shapes):
            workload.calls += 1
        return variant, workload


def _tensors(leaves: Iterable[object]) -> list[torch.Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _odd_one(value: object) -> str | None:
    """The name of the first type in it that cannot reach a kernel."""
    if type(value) in (tuple, list, dict):
        items: Any = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(_odd_one, items)), None)
    if isinstance(value, torch.Tensor) and type(value) in (torch.Tensor, nn.Parameter):
        return None if value.layout == torch.strided and not value.is_nested else "sparse tensor"
    return None if is_plain(value) else type(value).__name__


def _why_unfit(outputs: object, *, draws: bool, keeps_state: bool) -> str | None:
    if odd := _odd_one(outputs):
        return f"it returns a {odd}, and a kernel returns tensors"
    if not _tensors(tree_leaves(outputs)):
        return "it returns no tensor"
    if keeps_state:
        return "it sets its own attributes when it is called"
    return "it draws random numbers, as dropout does" if draws else None


def _holdings(module: nn.Module) -> list[tuple[str, object]]:
    found = [(*vars(layer).items(), *layer._buffers.items()) for layer in module.modules()]
    return [
        (name, repr(v) if is_plain(v) else (id(v), isinstance(v, list | dict) and len(v)))
        for items in found
        for name, v in items
    ]


def _draws(func: Any, given: dict[str, Any]) -> bool:
    has_rate = any(each.name == "dropout_p" for each in func._schema.arguments)
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    return is_random and (not has_rate or bool(given.get("dropout_p")))


def _attention_operations(q: Any, k: Any, v: Any, *, is_causal: bool) -> int:
    """PyTorch's own count knows neither the CPU's operator nor fewer heads of keys."""
    if q.is_nested:
        return 0
    return int(q.shape[:-1].numel() * k.shape[-2] * (q.shape[-1] + v.shape[-1]) * (2 - is_causal))


def _count_bytes(work: Work, inputs: list[object], outputs: list[object]) -> None:
    def size(leaves: Iterable[object]) -> int:
        unique = {id(x): x for x in _tensors(leaves) if x.layout == torch.strided}.values()
        return sum(
            x.element_size()
            * torch.Size(n for n, s in zip(x.shape, x.stride(), strict=True) if s).numel()
            for x in unique
            if not x.is_nested
        )

    work.forward_bytes = size(inputs) + size(outputs)
    if any(each.requires_grad for each in _tensors(outputs)):
        work.backward_bytes = work.forward_bytes + size(
            x for x in _tensors(inputs) if x.requires_grad
        )
