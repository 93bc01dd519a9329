"""Holds the whole model's outputs and gradients against the original's.

A deep model magnifies rounding, by how much nobody can say beforehand. So the original also runs
with the replaced parts' results moved by a rounding error, and that run sets each tolerance.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from kettle.acceleration.record import Agreement
from kettle.acceleration.sites import Site
from kettle.acceleration.survey import Findings
from kettle.acceleration.usage import Usage
from kettle.common.errors import UsageError

_MOST_CALLS = 8
_SKETCH_ELEMENTS = 65521  # a prime, so that no axis of a tensor lines up with it
_NOISE_FACTOR = 4
# The judge's overall tolerances, for a tensor that the noise happened to leave alone.
_LEAST_TOLERANCE = {torch.bfloat16: 1.6e-2, torch.float16: 2e-3}
_LEAST_FP32_TOLERANCE = 1e-4

Sketches = dict[str, Tensor]


@dataclass
class _Observed:
    inputs: list[Sketches] = field(default_factory=list)  # of each call that `use` makes
    outputs: list[Sketches] = field(default_factory=list)
    rest: Sketches = field(default_factory=dict)  # what `use` returns, and the gradients


class Comparison:
    def __init__(self, usage: Usage, findings: Findings, sites: Collection[Site]) -> None:
        self._usage, self._entries = usage, findings.entries
        self._original = self._observe(nullcontext())
        noisy = self._observe(findings.probes.watching(_Noise(sites, usage.device)))
        first, again = self._original.inputs[:1], noisy.inputs[:1]
        if not all(_are_equal(a, b) for a, b in zip(first, again, strict=False)):
            raise UsageError(
                "`use` gave the model other inputs in a second run, so no two runs compare. "
                "Take the batch out of the loader first, and let `use` pass that."
            )
        self._noise = self._errors(noisy)
        variants = [variant for site in sites for variant in site.variants.values()]
        types = {t.dtype for v in variants for each in v.workloads.values() for t in each.tensors}
        types |= {variant.autocast for variant in variants if variant.autocast}
        self._least = max([_LEAST_FP32_TOLERANCE, *(_LEAST_TOLERANCE.get(t, 0) for t in types)])

    def check(self, changed: AbstractContextManager[object]) -> Agreement:
        """Names the tensor that comes closest to its tolerance, or exceeds it most."""
        errors = self._errors(self._observe(changed))
        if not errors:
            raise UsageError("`use` gives no output and no gradient that could be compared.")
        # After a token that only the noisy run chose differently, it has nothing to compare.
        usual = max((e for e in self._noise.values() if math.isfinite(e)), default=0)
        noise = {name: self._noise.get(name, usual) for name in errors}
        noise = {name: each if math.isfinite(each) else usual for name, each in noise.items()}
        allowed = {name: max(self._least, _NOISE_FACTOR * each) for name, each in noise.items()}
        worst = max(errors, key=lambda name: errors[name] / allowed[name])
        error = errors[worst] if math.isfinite(errors[worst]) else None
        return Agreement(tensors=len(errors), worst=worst, error=error, tolerance=allowed[worst])

    def _observe(self, changed: AbstractContextManager[object]) -> _Observed:
        observed, outputs, gradients = _Observed(), list[object](), dict[str, Any]()

        def keep(name: str, weight: Tensor) -> None:
            gradients[name] = weight.grad  # `use` may end with `zero_grad`

        def watched(forward: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(forward)
            def watching(*args: Any, **kwargs: Any) -> Any:
                if torch._C._current_graph_task_id() >= 0:  # a checkpoint runs it again
                    return forward(*args, **kwargs)
                observed.inputs.append(_sketches("input", (args, kwargs)))
                output = forward(*args, **kwargs)
                outputs.extend([output][len(outputs) >= _MOST_CALLS :])
                return output

            return watching

        @contextmanager
        def watching() -> Iterator[None]:
            with changed, ExitStack() as hooks:
                for name, weight in self._usage.model.named_parameters():
                    if weight.requires_grad:
                        hook = functools.partial(keep, name)
                        hooks.enter_context(weight.register_post_accumulate_grad_hook(hook))
                for module in self._entries:
                    vars(module)["forward"] = watched(module.forward)
                yield

        run = self._usage.run(watching())
        # Only now, since logits that are read before their loss is taken are not fused with it.
        observed.outputs = [_sketches(f"call {n + 1}'s output", o) for n, o in enumerate(outputs)]
        observed.rest = _sketches("the result of `use`", run.returned)
        kept = {n: g for n, g in (gradients | run.gradients).items() if g is not None}
        observed.rest |= {f"the gradient of {n}": _sketch(g) for n, g in kept.items()}
        return observed

    def _errors(self, other: _Observed) -> dict[str, float]:
        """A near tie may give another token, so only the calls before that one compare."""
        original, alike = self._original, 0
        for ours, theirs in zip(original.inputs, other.inputs, strict=False):
            if alike and not _are_equal(_whole(ours), _whole(theirs)):
                break
            alike += 1
        wanted, found = (
            {k: v for o in each.outputs[:alike] for k, v in o.items()} for each in (original, other)
        )
        if alike == len(original.inputs):
            wanted, found = wanted | original.rest, found | other.rest
        names = [name for name, each in (found | wanted).items() if each.is_floating_point()]
        return {name: _error(found.get(name), wanted.get(name)) for name in names or wanted}


class _Noise:
    """Runs the original, and moves the results of some sites by up to a rounding error."""

    def __init__(self, sites: Collection[Site], device: torch.device) -> None:
        self._sites, self._generator = sites, torch.Generator(device).manual_seed(0)
        self._heads = [site.callee for site in sites if site.form == "head"]

    def __call__(self, site: Site, callee: Any, args: Any, _: Any, call: Callable[[], Any]) -> Any:
        if args and any(callee is head for head in self._heads):  # its input is far smaller
            return nn.Linear.forward(callee, self._moved(args[0]))
        return tree_map_only(Tensor, self._moved, call()) if site in self._sites else call()

    def _moved(self, x: Tensor) -> Tensor:
        if not x.is_floating_point() or x.device != self._generator.device:
            return x
        step = torch.finfo(x.dtype).eps * (8 if x.element_size() > 2 else 1)
        # Seeded by the shape, so that a checkpoint's second run gets the same.
        self._generator.manual_seed(x.numel())
        share = torch.empty_like(x).uniform_(-step, step, generator=self._generator)
        return x + x.nan_to_num(0, 0, 0) * share


def _sketches(name: str, value: object) -> Sketches:
    if isinstance(value, Tensor):
        return {name: _sketch(value)}
    if isinstance(value, float):
        return {name: _sketch(torch.tensor(value))}
    parts: Any = enumerate(value) if isinstance(value, tuple | list) else ()
    if isinstance(value, Mapping):
        parts = value.items()
    elif dataclasses.is_dataclass(value):
        parts = [(each.name, getattr(value, each.name)) for each in dataclasses.fields(value)]
    return {k: v for key, part in parts for k, v in _sketches(f"{name}[{key!r}]", part).items()}


def _sketch(tensor: Tensor) -> Tensor:
    """A large tensor is folded into sums, so that every element counts and little is kept."""
    tensor = tensor.detach()
    tensor = tensor.to_padded_tensor(0) if tensor.is_nested else tensor.to_dense()
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    dtype = torch.float64 if flat.is_floating_point() else torch.int64
    sums = torch.zeros(min(len(flat), _SKETCH_ELEMENTS), dtype=dtype, device=flat.device)
    for part in flat.split(256 * _SKETCH_ELEMENTS) if len(flat) else ():
        padded = nn.functional.pad(part.to(dtype), (0, -len(part) % len(sums)))
        sums += padded.view(-1, len(sums)).sum(0)
    return sums.cpu()


def _whole(sketches: Sketches) -> Sketches:
    return {name: each for name, each in sketches.items() if not each.is_floating_point()}


def _are_equal(ours: Sketches, theirs: Sketches) -> bool:
    """But for the rounding of whatever `use` itself computed on the way."""
    same = (
        _error(theirs.get(name), each) < 1e-3 * each.is_floating_point() + 1e-12
        for name, each in ours.items()
    )
    return ours.keys() == theirs.keys() and all(same)


def _error(found: Tensor | None, wanted: Tensor | None) -> float:
    """The relative root mean square; for whole numbers, the share that differs."""
    if found is None or wanted is None or found.shape != wanted.shape:
        return math.inf
    if not wanted.is_floating_point():
        return float((found != wanted).sum()) / max(len(wanted), 1)
    finite = wanted.isfinite()
    if not torch.equal(finite, found.isfinite()):
        return math.inf
    difference, size = float((found - wanted)[finite].norm()), float(wanted[finite].norm())
    return difference and (difference / size if size else math.inf)
