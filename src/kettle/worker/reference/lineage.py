"""What each result of the reference was computed from, followed operator by operator."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Any

import torch
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef

from kettle.wire.elements import SMALLEST_MASK_FILL, chunks
from kettle.wire.replies import Origin, Reach
from kettle.wire.tree import dtype_name
from kettle.worker.tracing.operators import (
    OperatorMode,
    float_tensors,
    kind_of,
    name_of,
    named_arguments,
    tensors_in,
)

# Floats in, floats out, and not continuous. Any integer that comes from floats is a jump too.
_STEPS = """
    atan2 angle ceil copysign floor floor_divide fmod frac hardshrink heaviside histc remainder
    round sgn sign threshold trunc fake_quantize_per_tensor_affine_cachemask
    fake_quantize_per_channel_affine_cachemask
    _prelu_kernel_backward elu_backward hardshrink_backward hardsigmoid_backward hardswish_backward
    hardtanh_backward leaky_relu_backward softshrink_backward threshold_backward
"""
_EXACT_TESTS = ("isnan", "isinf", "eq.Scalar", "ne.Scalar")
# Values far from zero are still far from zero after these.
_PROPORTIONAL = """
    _adaptive_avg_pool2d _adaptive_avg_pool3d add addmm avg_pool2d avg_pool3d baddbmm bmm cat
    constant_pad_nd convolution cumsum div flip gather index index_put index_select leaky_relu
    masked_fill mean mm mul mv neg repeat roll scatter stack sub sum tril triu where
"""
_SEEKING_LARGEST = ("max", "topk", "logsumexp", "logcumsumexp", "attention")


@dataclass(frozen=True)
class _Source:
    float_types: frozenset[str] = frozenset()
    jumps: bool = False
    inputs: frozenset[int] = frozenset()  # those whose size shows in it

    def __or__(self, other: "_Source") -> "_Source":
        return _Source(
            self.float_types | other.float_types,
            self.jumps or other.jumps,
            self.inputs | other.inputs,
        )


class LineageMode(OperatorMode):
    """It follows storages, so a view has the lineage of all that was written to its base."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: dict[StorageWeakRef, _Source | None] = {}  # None: no operator wrote it
        self._escaped = _Source()  # became a Python number, and so may be in anything later
        self._everything = _Source()
        self.reaches: list[Reach] = []

    def follow(self, inputs: Sequence[torch.Tensor]) -> None:
        self.reaches = [Reach() for _ in inputs]
        for index, tensor in enumerate(inputs):
            self._write(tensor, _Source(inputs=frozenset([index])))

    def origins(self, outputs: Iterable[torch.Tensor]) -> tuple[Origin, ...]:
        return tuple(
            Origin(float_types=tuple(sorted(source.float_types)), jumps=source.jumps)
            for source in map(self._read, outputs)
        )

    def run(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = name_of(func)
        given = [*tensors_in([*args, *(v for k, v in kwargs.items() if k != "out")])]
        if name == "copy" or name.endswith("_like") or name.startswith("new_"):
            given = given[1:]  # only its shape matters
        source = reduce(_Source.__or__, map(self._read, given), self._escaped)
        for side in _sides_sought(name, smallest=name == "topk" and False in args[3:4]):
            self._note_search(side, given[:2] if "attention" in name else given, given)
        result = func(*args, **kwargs)
        if kind_of(func) == "uninitialised":
            self._sources.update(dict.fromkeys(map(_key, filter(_has_key, tensors_in(result)))))
            return result
        if name == "lift_fresh" and result.dtype == torch.float64:
            source = self._everything  # Python's floats, perhaps from `tolist`
        if not _keeps_size(func):
            source = replace(source, inputs=frozenset())
        decides = _can_jump(func) and any(tensor.is_floating_point() for tensor in given)
        steps = name in _STEPS.split() or kwargs.get("rounding_mode") is not None
        for tensor in (*tensors_in(result), *_written(func, args, kwargs)):
            jumps = decides and (steps or not (tensor.is_floating_point() or tensor.is_complex()))
            self._write(tensor, _Source(source.float_types, True) if jumps else source)
        if name == "_local_scalar_dense":
            self._escaped = replace(source, inputs=frozenset())
        return result

    def _read(self, tensor: torch.Tensor) -> _Source:
        # Where no operator wrote it, a kernel of the reference's own may have.
        known = self._sources.get(_key(tensor), _Source()) if _has_key(tensor) else None
        own = _of_type(tensor.dtype)
        self._everything |= own
        return (known or self._everything) | own

    def _write(self, tensor: torch.Tensor, source: _Source) -> None:
        source |= _of_type(tensor.dtype)
        self._everything |= _Source(source.float_types, source.jumps)
        if _has_key(tensor):
            key = _key(tensor)
            self._sources[key] = source | (self._sources.get(key) or _Source())

    def _note_search(
        self, side: str, searched: Sequence[torch.Tensor], given: Sequence[torch.Tensor]
    ) -> None:
        if inputs := {index for tensor in searched for index in self._read(tensor).inputs}:
            fills = [fill for tensor in float_tensors(given) if (fill := _mask_fill(tensor))]
            for index in inputs:
                reach = self.reaches[index]
                fill = min([*fills, reach.fill] if reach.fill else fills, default=None)
                self.reaches[index] = reach.model_copy(update={side: True, "fill": fill})


@cache
def _sides_sought(name: str, *, smallest: bool) -> list[str]:
    if name.startswith("clamp"):
        return []
    largest = not smallest and any(word in name for word in _SEEKING_LARGEST)
    return ["maximum"] * largest + ["minimum"] * (smallest or "min" in name)


@cache
def _can_jump(operator: OpOverload) -> bool:
    return not (operator.is_view or operator.__name__.removesuffix(".default") in _EXACT_TESTS)


@cache
def _keeps_size(operator: OpOverload) -> bool:
    return kind_of(operator) == "plumbing" or name_of(operator) in _PROPORTIONAL.split()


def _written(
    operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterable[torch.Tensor]:
    if operator.namespace != "aten":  # collectives do not declare what they write
        return tensors_in(args)
    if not (names := _written_arguments(operator)):
        return ()
    given = named_arguments(operator, args, kwargs)
    return tensors_in([given.get(name) for name in names])


@cache
def _written_arguments(operator: OpOverload) -> list[str]:
    """Batch norm does not declare that it writes its statistics."""
    return [
        argument.name
        for argument in operator._schema.arguments
        if argument.is_write or argument.name.startswith("running_")
    ]


def _mask_fill(tensor: torch.Tensor) -> float | None:
    """The smallest size among the finite values that are large enough to be a mask's fill."""
    if not (_has_key(tensor) and tensor.numel()):
        return None
    fill = torch.inf
    for (piece,) in chunks(tensor):
        values = piece.float()
        # Most tensors stop here, after kernels that a worker has loaded already.
        if not float((values * values).sum()) < 0.99 * SMALLEST_MASK_FILL**2:
            sizes = values.abs()
            fill = min(
                fill, float(torch.where(sizes >= SMALLEST_MASK_FILL, sizes, torch.inf).min())
            )
    return fill if fill < torch.inf else None


@cache
def _of_type(dtype: torch.dtype) -> _Source:
    real = dtype.to_real()
    return _Source(frozenset([dtype_name(real)] if real.is_floating_point else []))


def _has_key(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def _key(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
