"""What a replaced module or expression calls: a verified kernel, or else the original."""

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from . import logits
from .callees import Description, Recogniser, getter

Form = Literal["module", "call", "product", "sum", "head"]
_ALIGNMENT, _MOST_REASONS = 16, 64
_MOST_READS = 3  # logits that are read after a fused loss are computed twice


def _sum(callee: Any, x: Any, y: Any, /) -> tuple[Any, Any]:
    total = x + y
    return callee(total), total


ORIGINALS: dict[str, Callable[..., Any]] = {
    "call": lambda callee, /, *args, **kwargs: callee(*args, **kwargs),
    "product": lambda callee, x, factor, /: callee(x) * factor,
    "sum": _sum,
}


def autocast_type(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def can_defer(linear: nn.Linear, x: Tensor) -> bool:
    """With few rows, the copy of the weight would take more memory than the logits do."""
    return (
        type(x) is Tensor
        and type(linear.weight) in (nn.Parameter, Tensor)
        and not (x.is_nested or torch.is_inference_mode_enabled() or torch._C._is_tracing())
        and not (torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)
        and (x.is_cuda or x.is_cpu)
        and x.dim() > 1
        and (x.shape[-1], x.device) == (linear.weight.shape[1], linear.weight.device)
        and (x.dtype == linear.weight.dtype or torch.is_autocast_enabled(x.device.type))
        and x.dtype != torch.float64
        and 4 * x.numel() >= x.shape[-1] ** 2
    )


def _aligned(weight: Any) -> Any:
    """Weights that are mapped from a file may start anywhere, and a vector is cheap to copy."""
    is_vector = type(weight) is nn.Parameter and weight.dim() == 1
    return weight.clone() if is_vector and weight.data_ptr() % _ALIGNMENT else weight


@dataclass
class Counts:
    """Calls that ran a kernel, calls that ran the original, and why those did."""

    kernel: int = 0
    original: int = 0
    reasons: Counter[str] = field(default_factory=Counter)


class Variant:
    """One verified kernel. It takes a call's arguments, and then the callee's weights."""

    def __init__(self, stored: dict[str, Any], form: Form, kernel: Any) -> None:
        self.description = Description(**stored["callee"])
        self.trains = any(t["gradient"] for c in stored["guard"]["cases"] for t in c["inputs"])
        self._kernel, self._select = kernel, kernel.around(lambda *_: None).select
        self._call = stored["positional"], tuple(stored["keywords"])
        self._device = stored["guard"]["device"]
        self._autocast = stored["autocast"] and getattr(torch, stored["autocast"])
        self._weights = getter(self.description.tensors)
        self._callee = Recogniser(self.description, is_called=form != "module")

    def attempt(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The kernel's result, or a sentence that says why there is none."""
        if (len(args), tuple(kwargs)) != self._call:
            return "its arguments are not given as they were when it was verified"
        if autocast_type(self._device) is not self._autocast:
            return "autocast is not as it was when it was verified"
        if callee is not None and (reason := self._callee.why_not(callee)):
            return reason
        given = (*args, *kwargs.values(), *map(_aligned, self._weights(callee)))
        if not self._autocast:
            run = self._select(given)
            return run(*given) if run else self._kernel.last_refusal
        torch.set_autocast_enabled(self._device, False)  # as in the judge; only the original had it
        try:
            run = self._select(given)
            return run(*given) if run else self._kernel.last_refusal
        finally:
            torch.set_autocast_enabled(self._device, True)


class Replacement:
    """Under `torch.compile` it is the original, which the compiler can fuse with its neighbours."""

    def __init__(self, name: str, form: Form, variants: list[Variant], *, quiet: bool) -> None:
        self.name, self.form, self.variants, self.counts = name, form, variants, Counts()
        self._is_quiet = quiet
        self._deferred = self._read = 0  # logits
        self.instead_of = self._head if form == "head" else self.attempt  # a module's `forward`

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = self.attempt(callee, args, kwargs)
        return callee(*args, **kwargs) if result is None else result

    def product(self, callee: Any, /, x: Any, factor: Any) -> Any:
        result = self.attempt(callee, (x, factor), {})
        return callee(x) * factor if result is None else result

    def sum(self, callee: Any, x: Any, y: Any, /) -> Any:
        return self.attempt(callee, (x, y), {}) or _sum(callee, x, y)

    def _head(self, linear: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Without gradients the logits are taken to be wanted, unless `use` showed otherwise."""
        if is_compiling() or kwargs or len(args) != 1 or not can_defer(linear, x := args[0]):
            return None
        trains = torch.is_grad_enabled() and (x.requires_grad or linear.weight.requires_grad)
        if not any(each.trains == trains for each in self.variants):
            return None
        if self._read == self._deferred >= _MOST_READS:
            self.note("its logits are always read")
            return None
        self._deferred += 1
        return logits.defer(linear, x, lambda *a: self.attempt(None, a, {}), self._note_read)

    def attempt(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """None where the original has to run."""
        if is_compiling():
            return None
        reasons = []
        for variant in self.variants:
            result = variant.attempt(callee, args, kwargs)
            if type(result) is not str:
                self.counts.kernel += 1
                return result
            reasons.append(result)
        if not any(type(each) is logits.Logits for each in (*args, *kwargs.values())):
            self.note("; or ".join(dict.fromkeys(reasons)))  # those go on to the fused loss
        return None

    def _note_read(self) -> None:
        self._read += 1
        self.note("its logits were read, so they had to be computed")

    def note(self, reason: str) -> None:
        self.counts.original += 1
        if reason in self.counts.reasons or len(self.counts.reasons) < _MOST_REASONS:
            self.counts.reasons[reason] += 1
        if not self._is_quiet:
            self._is_quiet = True
            warnings.warn(
                f"{self.name} ran the original code, because {reason}. This is said once; the "
                "`counts` of what `apply` returned has every such call.",
                stacklevel=2,
            )
