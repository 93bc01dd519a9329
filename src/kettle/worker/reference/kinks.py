"""The reference's gradients at kinks and ties, where PyTorch's subgradient is one of many.

Each such operator's backward gets a hook, which gives another gradient at just those elements.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode

from kettle.wire.tree import TieRule
from kettle.worker.memory.filling import has_memory
from kettle.worker.tracing.operators import OperatorMode, name_of, named_arguments, tensors_in

# Where each has its kinks: numbers, or the names of arguments.
_KINKS: dict[str, tuple[float | str, ...]] = {
    **dict.fromkeys(("relu", "leaky_relu", "_prelu_kernel", "abs", "elu", "celu"), (0,)),
    **dict.fromkeys(("hardswish", "hardsigmoid"), (-3, 3)),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), ("min", "max")),
    "hardtanh": ("min_val", "max_val"),
    "threshold": ("threshold",),
}
_COMPARISONS = ("gt", "ge", "lt", "le")
# A sum over many kinks must move further than any valid choice moves it, in one of a few runs.
_AMPLITUDE = 3

Gradients = tuple[torch.Tensor | None, ...]


@dataclass(frozen=True)
class _Site:
    """Its last axis has the candidates for one element of the result."""

    tied: torch.Tensor
    won: torch.Tensor | None  # None: a kink, where there is no gradient to share
    back: Callable[[torch.Tensor], Sequence[torch.Tensor]]  # to each operand, before broadcasting


class Subgradients(OperatorMode):
    """With a seed, the gradients there are random. With a rule, ties are broken by it."""

    def __init__(self, *, seed: int = 0, rule: TieRule | None = None) -> None:
        super().__init__()
        self._seeds, self._rule = itertools.count(seed), rule
        self._conditions: WeakSet[torch.UntypedStorage] = WeakSet()
        self._waiting: list[tuple[torch.Tensor, _Site]] = []
        self._functions = _AfterEachFunction(self._attach)
        self.found_any = False

    def __enter__(self) -> "Subgradients":
        self._functions.__enter__()  # type: ignore[no-untyped-call]
        return super().__enter__()  # type: ignore[no-untyped-call,no-any-return]

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._functions.__exit__(*error)  # type: ignore[no-untyped-call]

    def run(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._attach()
        name, given = name_of(func), named_arguments(func, args, kwargs)
        if name == "_to_copy" and self._is_condition(args[0]):
            self._conditions.add((result := func(*args, **kwargs)).untyped_storage())
            return result
        if not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(args))):
            return func(*args, **kwargs)
        site = _kink(name, given) if name in _KINKS else self._piecewise(name, given)
        result = func(*args, **kwargs)  # only now, since it may work in place
        values = result[0] if isinstance(result, tuple | list) and result else result
        if name in _COMPARISONS:
            self._conditions.add(result.untyped_storage())
        elif name in ("maximum", "minimum", "fmax", "fmin"):
            site = _pairwise(given["self"], given["other"], values)
        elif name in ("amax", "amin", "max", "min"):
            site = _reduction(given["self"], given.get("dim", ()), values)
        elif "max_pool" in name:
            site = _pool(name, given, values)
        if site and site.tied.any():
            self.found_any = True
            self._waiting.append((values, site))
        return result

    def _is_condition(self, value: object) -> bool:
        """Whether it comes from comparing a tensor that has a gradient, unlike a padding mask."""
        return has_memory(value) and value.untyped_storage() in self._conditions

    def _piecewise(self, name: str, given: Mapping[str, Any]) -> _Site | None:
        """Where the pieces of a function meet."""
        if name == "where" and self._is_condition(given["condition"]):
            return _meeting(given["self"], given["other"], given["condition"])
        if name == "masked_fill" and self._is_condition(given["mask"]):
            return _meeting(given["self"], given["value"], given["mask"])
        if name == "mul":
            for factor, mask in itertools.permutations((given["self"], given["other"])):
                if self._is_condition(mask) and has_memory(factor):
                    return _meeting(factor, 0, mask)
        return None

    def _attach(self) -> None:
        """A result gets its node only once its operator has returned."""
        waiting, self._waiting = self._waiting, []
        for result, site in waiting:
            if result.grad_fn is None:
                self._waiting.append((result, site))
            elif not result._is_view():
                result.grad_fn.register_hook(self._hook(site))

    def _hook(self, site: _Site) -> Callable[[Gradients, Gradients], Gradients]:
        def hook(usual: Gradients, arriving: Gradients) -> Gradients:
            if arriving[0] is None or (self._rule and site.won is None):
                return usual
            gradient = arriving[0].reshape(*site.tied.shape[:-1], 1)
            parts = itertools.chain(
                site.back(gradient * self._weights(site)), itertools.repeat(None)
            )
            return tuple(
                old
                if old is None or new is None
                else (new.sum_to_size(old.shape) + (0 if self._rule else old)).to(old.dtype)
                for old, new in zip(usual, parts, strict=False)
            )

        return hook

    def _weights(self, site: _Site) -> torch.Tensor:
        won, tied = site.won, site.tied
        if self._rule is None or won is None:
            generator = torch.Generator(tied.device).manual_seed(next(self._seeds))
            coins = torch.randint(
                2, tied.shape, generator=generator, device=tied.device, dtype=torch.int8
            )
            return (2 * coins - 1) * _AMPLITUDE * tied
        if self._rule in ("each", "none"):
            return won if self._rule == "each" else won & ~tied
        return won & (won.cumsum(-1) == (1 if self._rule == "first" else won.sum(-1, keepdim=True)))


class _AfterEachFunction(TorchFunctionMode):
    def __init__(self, then: Callable[[], None]) -> None:
        super().__init__()
        self._then = then

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self._then()
        return result


def _kink(name: str, given: Mapping[str, Any]) -> _Site:
    bounds = {"min_val": -1, "max_val": 1} | dict(given)  # defaults are not passed on
    points = [bounds.get(point) if isinstance(point, str) else point for point in _KINKS[name]]
    tied = torch.zeros_like(given["self"], dtype=torch.bool)
    for point in (point for point in points if point is not None):
        tied = tied | (given["self"] == point)
    operands = 3 if name.startswith("clamp") else 1  # its bounds may be learnt
    return _Site(tied[..., None], None, lambda moved: [moved[..., 0]] * operands)


def _meeting(first: torch.Tensor, second: torch.Tensor | float, condition: torch.Tensor) -> _Site:
    equal = first == second
    tied = equal.expand(torch.broadcast_tensors(equal, condition)[0].shape)
    return _Site(torch.stack([tied, tied], -1), None, lambda moved: moved.unbind(-1))


def _tie(won: torch.Tensor, back: Callable[[torch.Tensor], Sequence[torch.Tensor]]) -> _Site:
    return _Site(won & (won.sum(-1, keepdim=True) > 1), won, back)


def _pairwise(first: torch.Tensor, second: torch.Tensor, result: torch.Tensor) -> _Site:
    return _tie(
        torch.stack([first == result, second == result], -1), lambda moved: moved.unbind(-1)
    )


def _reduction(
    source: torch.Tensor, dim: int | Sequence[int], result: torch.Tensor
) -> _Site | None:
    if source.numel() < 2:
        return None
    chosen = [dim] if isinstance(dim, int) else list(dim) or list(range(source.dim()))
    axes = [axis % source.dim() for axis in chosen]
    ends = list(range(-len(axes), 0))
    moved = source.movedim(axes, ends)
    won = moved.reshape(result.numel(), -1) == result.reshape(-1, 1)
    shape = moved.shape
    return _tie(won, lambda gradient: [gradient.reshape(shape).movedim(ends, axes)])


def _pool(name: str, given: Mapping[str, Any], result: torch.Tensor) -> _Site:
    source, axes = given["self"], 3 if "3d" in name else 2
    shape, device = source.shape, source.device
    starts = torch.arange(0, source.numel(), shape[-axes:].numel(), device=device)
    places = starts.view(
        *shape[:-axes], *[1] * 2 * axes
    )  # then the results' axes, and the windows'
    inside = torch.ones((), dtype=torch.bool, device=device)
    for axis in range(axes):
        window, fits = _windows(given, axis, shape[axis - axes], result.shape[axis - axes])
        view = [1] * 2 * axes
        view[axis], view[axes + axis] = window.shape
        places = places + window.view(view).to(device) * shape[-axes:][axis + 1 :].numel()
        inside = inside & fits.view(view).to(device)
    places, inside = places.flatten(-axes), inside.flatten(-axes)
    won = (source.flatten()[places] == result[..., None]) & inside

    def back(gradient: torch.Tensor) -> list[torch.Tensor]:
        total = gradient.new_zeros(shape.numel()).index_add_(
            0, places.flatten(), gradient.flatten()
        )
        return [total.view(shape)]

    return _tie(won, back)


def _windows(
    given: Mapping[str, Any], axis: int, extent: int, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Along one axis: each window's indices, and which of them are no padding."""
    numbers = torch.arange(count, device="cpu")[:, None]
    if "kernel_size" not in given:  # adaptive
        starts, ends = numbers * extent // count, -(-(numbers + 1) * extent // count)
        indices = starts + torch.arange(int((ends - starts).max()), device="cpu")
        return indices.clamp_max(extent - 1), indices < ends

    def setting(name: str, default: int) -> int:
        values = given.get(name) or [default]
        return int(values[axis % len(values)])

    size = setting("kernel_size", 1)
    indices = numbers * setting("stride", size) - setting("padding", 0)
    indices = indices + torch.arange(size, device="cpu") * setting("dilation", 1)
    return indices.clamp(0, extent - 1), (indices >= 0) & (indices < extent)
