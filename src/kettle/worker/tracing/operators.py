"""What kind of thing each PyTorch operator does."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Literal

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from kettle.wire.replies import LAYOUT_COPY, OperatorUse

OperatorKind = Literal["uninitialised", "plumbing", "random", "selecting", "arithmetic", "custom"]

_UNINITIALISED = """empty empty_like empty_permuted empty_strided new_empty new_empty_strided"""
_PLUMBING = """
    _local_scalar_dense _reshape_alias _to_copy _unsafe_view alias arange clone copy detach eye
    fill full full_like is_pinned is_same_size lift_fresh lift_fresh_copy new_full new_ones
    new_zeros ones ones_like record_stream resize scalar_tensor set zero zeros zeros_like
    _pin_memory _cudnn_rnn_flatten_weight _use_cudnn_rnn_flatten_weight _fused_sdp_choice
    _assert_async _has_compatible_shallow_copy_type
"""
# They compute, but only move or pick values, so no honest kernel rounds differently.
_SELECTING = """
    abs adaptive_max_pool2d adaptive_max_pool3d amax amin aminmax cat ceil clamp clamp_max
    clamp_min constant_pad_nd cummax cummin embedding flip floor gather hardtanh index index_copy
    index_put index_select kthvalue masked_fill masked_select max max_pool2d_with_indices
    max_pool3d_with_indices maximum median min minimum neg reflection_pad1d reflection_pad2d relu
    repeat replication_pad1d replication_pad2d roll round scatter sign sort stack topk tril triu
    trunc where
"""
_COMMUNICATION = ("c10d", "_c10d_functional", "profiler", "prim")
_DROPOUT_ARGUMENTS = ("dropout", "dropout_p")
_DROPOUTS = ("native_dropout", "_fused_dropout")


class OperatorMode(TorchDispatchMode):
    """Sees each operator that runs while it is entered, those called from C++ too."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return self.run(func, args, kwargs or {})

    def run(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes seconds


class OperatorTally:
    """The work that a kernel may replace: computing, and the copy behind a `reshape`."""

    def __init__(self) -> None:
        self._calls: Counter[str] = Counter()
        self._elements: Counter[str] = Counter()

    def count(self, operator: OpOverload, args: Sequence[Any]) -> None:
        name = name_of(operator)
        if computes(operator) or (name == LAYOUT_COPY and not args[0].is_contiguous()):
            self.note(operator, sum(tensor.numel() for tensor in tensors_in(args)))

    def note(self, operator: OpOverload, elements: int) -> None:
        name = name_of(operator)
        # Apart, or what a solution leaves to PyTorch in one pass would hide what the other saves.
        if name != LAYOUT_COPY and in_backward():
            name += " in backward"
        self._calls[name] += 1
        self._elements[name] += elements

    def add(self, other: "OperatorTally") -> None:
        self._calls.update(other._calls)
        self._elements.update(other._elements)

    def uses(self) -> dict[str, OperatorUse]:
        return {
            name: OperatorUse(calls=calls, elements=self._elements[name])
            for name, calls in self._calls.items()
        }


@cache
def name_of(operator: OpOverload) -> str:
    """One name for all overloads and the in-place form."""
    return operator._schema.name.removeprefix("aten::").removesuffix("_")


@cache
def kind_of(operator: OpOverload) -> OperatorKind:
    name = name_of(operator)
    if operator.namespace in _COMMUNICATION:
        return "plumbing"
    if operator.namespace != "aten":
        return "custom"
    if name in _UNINITIALISED.split():
        return "uninitialised"
    if operator.is_view or torch.Tag.inplace_view in operator.tags or name in _PLUMBING.split():
        return "plumbing"
    if torch.Tag.nondeterministic_seeded in operator.tags and not _takes_dropout(operator):
        return "random"
    return "selecting" if name in _SELECTING.split() else "arithmetic"


@cache
def computes(operator: OpOverload) -> bool:
    return kind_of(operator) in ("selecting", "arithmetic")


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def communicates(operator: OpOverload) -> bool:
    return "c10d" in operator.namespace


@cache
def is_composite(operator: OpOverload) -> bool:
    """Whether all that it does is to call other operators."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    name = operator.name()
    return torch._C._dispatch_has_kernel(name) and has_kernel(name, "CompositeImplicitAutograd")


def drops_out(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    # On the CPU, dropout is an in-place Bernoulli draw and a product.
    if name_of(operator) in _DROPOUTS or operator is torch.ops.aten.bernoulli_.float:
        return True
    if not _takes_dropout(operator):
        return False
    given = named_arguments(operator, args, kwargs)
    return given.get("train", True) and any(given.get(name) for name in _DROPOUT_ARGUMENTS)


def named_arguments(
    operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    names = (argument.name for argument in operator._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def float_tensors(value: object) -> Iterator[torch.Tensor]:
    return (tensor for tensor in tensors_in(value) if tensor.is_floating_point())


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


@cache
def _takes_dropout(operator: OpOverload) -> bool:
    """Attention and RNNs are tagged as random, though they mostly just compute."""
    return any(argument.name in _DROPOUT_ARGUMENTS for argument in operator._schema.arguments)
