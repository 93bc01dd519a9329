"""The reference in fp64, and how far its outputs move when its arithmetic is perturbed."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload

from kettle.records.job import Precision
from kettle.wire.elements import bits, chunks, noise_by_value
from kettle.wire.tree import Values
from kettle.worker.reference.kinks import Subgradients
from kettle.worker.reference.recomputing import Recomputing
from kettle.worker.tracing.operators import (
    OperatorMode,
    float_tensors,
    in_backward,
    kind_of,
    name_of,
)

Tensors = Sequence[torch.Tensor]

_RERUNS = 8
# Half-precision kernels accumulate in fp32, so another order moves only their last bit.
_ULPS = {torch.float64: 8, torch.float32: 8, torch.float16: 1, torch.bfloat16: 1}
# Eight runs miss one in a hundred of the elements that lie at a threshold. These find them all,
# with the noise of a long serial sum, or of TF32.
_THOROUGH_RERUNS = 32
_SERIAL_SUM_ULPS = 64
_TF32_ULPS = 2**13
# The GPU's own tanh, which `--use_fast_math` selects, is off by about 1e-5. The tolerances cover
# that, except where the reference multiplies it, as a norm does to a channel that barely varies.
_FAST_TANH_ULPS = 128
_AMPLIFIED = 1e-4  # of the element's value
_KINK_RERUNS = 16


def widen(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.double()
    if isinstance(value, torch.Tensor) and value.is_complex():
        return value.to(torch.complex128)
    return value


def _each(convert: Callable[[Any], Any], value: Any) -> Any:
    """Several times quicker than a pytree, which shows in references that loop in Python."""
    if isinstance(value, list):
        return [_each(convert, item) for item in value]
    if isinstance(value, tuple):
        return tuple(_each(convert, item) for item in value)
    if isinstance(value, dict):
        return {key: _each(convert, item) for key, item in value.items()}
    return convert(value)


class Float64Mode(OperatorMode):
    """Runs every operator in fp64. Random numbers keep their own type, or they would differ."""

    def __init__(self, working_type: torch.dtype) -> None:
        super().__init__()
        self._working_type = working_type

    def run(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        in_place = func._schema.is_mutable
        if func.is_view:
            return func(*args, **kwargs)
        if kind_of(func) == "random":
            drawn = func(*_each(self._narrow, args), **_each(self._narrow, kwargs))
            return kwargs.get("out", args[0]).copy_(drawn) if in_place else _each(widen, drawn)
        wide_args, wide_kwargs = _each(widen, args), _each(widen, kwargs)
        if not in_place:
            return _each(widen, func(*wide_args, **wide_kwargs))
        result = func(*wide_args, **wide_kwargs)
        if args and isinstance(args[0], torch.Tensor) and result is wide_args[0] is not args[0]:
            return args[0].copy_(result)  # a narrow tensor that the module keeps unregistered
        return result

    def _narrow(self, value: Any) -> Any:
        if value is torch.float64:
            return self._working_type
        if isinstance(value, torch.Tensor) and value.dtype == torch.float64:
            return value.to(self._working_type)
        return value


@contextlib.contextmanager
def limits_of(working_type: torch.dtype) -> Iterator[None]:
    """A reference that asks `finfo(x.dtype)` for an epsilon or a mask fill means its own type's."""
    stock = torch.finfo

    def finfo(dtype: torch.dtype = working_type) -> torch.finfo:
        return stock(working_type if dtype is torch.float64 else dtype)

    vars(torch)["finfo"] = finfo
    try:
        yield
    finally:
        vars(torch)["finfo"] = stock


class PerturbMode(OperatorMode):
    """Moves each arithmetic result by a few units in the last place, equal values alike."""

    def __init__(
        self, seed: int, ulps: Mapping[torch.dtype, int], *, fast_tanh: bool = False
    ) -> None:
        super().__init__()
        self._seed, self._ulps, self._fast_tanh = seed, ulps, fast_tanh
        self.saw_tanh = self.saw_gradients = False
        self._recomputing = Recomputing(partial(self.perturb, exact_too=True))

    def run(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = func(*self._recomputing.operands(func, args), **kwargs)
        self._recomputing.note(func, args, result)
        self.saw_gradients |= in_backward()
        if kind_of(func) == "arithmetic":
            has_tanh = name_of(func) in ("tanh", "mish") or kwargs.get("approximate") == "tanh"
            for tensor in float_tensors(result):
                is_tanh = has_tanh and tensor.dtype == torch.float32
                self.saw_tanh |= is_tanh
                self.perturb(tensor, _FAST_TANH_ULPS if is_tanh and self._fast_tanh else None)
        return result

    def perturb(
        self, tensor: torch.Tensor, ulps: int | None = None, *, exact_too: bool = False
    ) -> None:
        if tensor.dtype not in _ULPS or tensor.layout != torch.strided:
            return
        ulps = ulps or self._ulps[tensor.dtype]
        limits = torch.finfo(tensor.dtype)
        dense = tensor.contiguous()
        for (values,) in chunks(dense):
            steps = (noise_by_value(values, self._seed) * (2 * ulps + 1)).floor_() - ulps
            # Zeros, counts, quarters and infinities are exact, whatever the order.
            sizes = values.abs()
            movable = (sizes > limits.tiny) & (values * 4 != (values * 4).round())
            if limits.bits == 16:  # large values are whole only for lack of digits
                movable |= (sizes > 2 / limits.eps) & (sizes < limits.max / 2)
            if exact_too:
                movable = (sizes > limits.tiny) & (sizes < limits.max / 2)
            pattern = bits(values)
            pattern += torch.where(movable, steps, 0).to(pattern.dtype)
        if dense is not tensor:
            tensor.copy_(dense)


def sensitivities_of(
    run: Callable[[OperatorMode | None], Values], seed: int, precision: Precision, *, thorough: bool
) -> list[torch.Tensor]:
    """For each output element, how far it moved in any rerun; 1 for an integer that changed."""
    steady = run(None).tensors
    sensitivities = [torch.zeros(t.shape, dtype=torch.float32, device=t.device) for t in steady]
    rough = _ULPS | {torch.float32: _TF32_ULPS if precision == "tf32" else _SERIAL_SUM_ULPS}
    for rerun, ulps in enumerate([_ULPS] * _RERUNS + [rough] * _THOROUGH_RERUNS * thorough):
        mode = PerturbMode(seed + rerun * 0x9E3779B1, ulps)
        _widen(sensitivities, steady, run(mode).tensors)
    for rerun in range(_RERUNS if mode.saw_tanh else 0):
        mode = PerturbMode(seed + rerun * 0x9E3779B1, _ULPS, fast_tanh=True)
        _widen(sensitivities, steady, run(mode).tensors, only_amplified=True)
    for rerun in range(_KINK_RERUNS if mode.saw_gradients else 0):
        kinks = Subgradients(seed=seed + rerun * 0x9E3779B1)
        yielded = run(kinks)
        if not kinks.found_any:
            break
        _widen(sensitivities, steady, yielded.tensors)
    return sensitivities


def _widen(
    sensitivities: Tensors, steady: Tensors, perturbed: Tensors, *, only_amplified: bool = False
) -> None:
    if [t.shape for t in perturbed] == [t.shape for t in steady]:
        for outputs in zip(sensitivities, steady, perturbed, strict=True):
            for sensitivity, before, after in chunks(*outputs):
                distance = _distance(before, after)
                if only_amplified and before.is_floating_point():
                    distance.masked_fill_(distance <= _AMPLIFIED * before.float().abs(), 0)
                torch.maximum(sensitivity, distance, out=sensitivity)


def _distance(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    if not (before.is_floating_point() or before.is_complex()):
        return (before != after).float()
    before, after = widen(before), widen(after)
    same = (before == after) | (before.isnan() & after.isnan())
    distance = (after - before).abs().float().nan_to_num_(nan=torch.inf, posinf=torch.inf)
    return torch.where(same, 0, distance)
