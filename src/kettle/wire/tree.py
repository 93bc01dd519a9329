"""Nested values as JSON, with each tensor replaced by its description."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from functools import lru_cache
from typing import Annotated, Any, Literal

import numpy
import torch
from pydantic import ConfigDict, Field, StrictBool, StrictFloat, StrictInt, StrictStr

from kettle.records.base import Record
from kettle.wire.elements import identical
from kettle.wire.structs import Struct, as_dataclass, as_named_tuple, attributes_of, struct_of

_ALIGNMENT = 512
_MAX_DEPTH = 32
# How the paths of these tensors begin.
GRADIENT, UPSTREAM = "the gradient of ", "the upstream gradient of "

Name = Annotated[str, Field(max_length=500)]
Extent = Annotated[int, Field(ge=0, lt=2**48)]
TieRule = Literal["first", "last", "each", "none"]  # which of equal maxima get the gradient


class Layout(Record):
    """Where an input lies in its storage, in elements. In an arena, every tensor is dense."""

    strides: tuple[Extent, ...] = Field(max_length=64)
    offset: Extent
    storage_size: Extent
    shared_with: Extent | None = None  # the first of the tree's tensors in the same storage


class TensorNode(Record):
    node: Literal["tensor"] = "tensor"
    dtype: Name
    shape: tuple[Extent, ...] = Field(max_length=64)
    device: Name  # its type; "python" for a plain number among outputs
    layout: Layout | None = None  # None: dense, and at the start of its storage

    @property
    def torch_dtype(self) -> torch.dtype:
        return dtype_named(self.dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.torch_dtype.itemsize


class ConstantNode(Record):
    model_config = ConfigDict(allow_inf_nan=True, ser_json_inf_nan="constants")
    node: Literal["constant"] = "constant"
    value: StrictBool | StrictInt | StrictFloat | StrictStr | None


class DtypeNode(Record):
    node: Literal["dtype"] = "dtype"
    name: Name


class SequenceNode(Record):
    node: Literal["list", "tuple"]
    items: tuple["Tree", ...]
    struct: Struct | None = None  # of a named tuple


class MappingNode(Record):
    node: Literal["mapping"] = "mapping"
    items: dict[str, "Tree"]
    integer_keys: tuple[int, ...] = ()  # JSON has made strings of them
    struct: Struct | None = None  # of a dataclass


class CallNode(Record):
    """All that a call yields: what it returns, and its effects as they are afterwards."""

    node: Literal["call"] = "call"
    returned: "Tree"
    arguments: dict[int, "Tree"]  # those that it writes to, by position
    state: dict[Name, "Tree"]  # the module's tensors that it changes
    optional_arguments: tuple[int, ...] = ()  # a solution may leave these as they were
    optional_state: tuple[Name, ...] = ()  # and need not have these


class UpstreamNode(Record):
    """After a call's last argument, it asks for a backward pass too."""

    node: Literal["upstream"] = "upstream"
    gradients: dict[Name, TensorNode]  # by what they arrive at: `output[0]`, or a written input
    wanted: dict[Name, TensorNode]  # the tensors that get a gradient: `inputs[0]`, `self.weight`
    frozen: tuple[Name, ...] = ()  # those of them that get none in this call
    overwritten: tuple[Name, ...] = ()  # the inputs that forward may write to
    way: Literal["plain", "no_grad", "forward_only", "checkpointed", "interleaved"] = "plain"
    second: tuple[TensorNode, ...] = ()  # the values of the call that it is interleaved with
    ties: TieRule | None = None  # for a rerun of the reference


class GradientsNode(Record):
    """What a call with a backward pass returns."""

    node: Literal["gradients"] = "gradients"
    output: "Tree"
    gradients: dict[Name, "Tree"]
    missing: tuple[Name, ...] = ()  # autograd gave none for these, so they stand as zeros


@dataclass(frozen=True)
class WithGradients:
    output: object
    gradients: Mapping[str, torch.Tensor]
    missing: tuple[str, ...] = ()


class OpaqueNode(Record):
    """Something that cannot cross to another process."""

    node: Literal["opaque", "tensor_subclass"]
    type_name: Name


Leaf = TensorNode | ConstantNode | DtypeNode | OpaqueNode
Node = Leaf | SequenceNode | MappingNode | CallNode | UpstreamNode | GradientsNode
Tree = Annotated[Node, Field(discriminator="node")]


@dataclass(frozen=True)
class Values:
    """A tree, and its tensors in order."""

    tree: Tree
    tensors: Sequence[torch.Tensor]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


def identical_values(first: Values, second: Values) -> bool:
    return first.tree == second.tree and all(map(identical, first.tensors, second.tensors))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is no dtype")
    return dtype


def flatten(value: object, *, outputs: bool = False) -> Values:
    """Among `outputs`, numbers are compared as tensors are, and the order of keys is free."""
    tensors: list[torch.Tensor] = []
    tree = _describe(value, tensors, outputs, 0)
    return Values(tree if outputs else _with_layouts(tree, tensors), tensors)


def flatten_call(
    returned: object, arguments: Mapping[int, object], state: Mapping[str, torch.Tensor]
) -> Values:
    tensors: list[torch.Tensor] = []
    tree = CallNode(
        returned=_describe(returned, tensors, True, 0),
        arguments={key: _describe(item, tensors, True, 0) for key, item in arguments.items()},
        state={key: _describe(item, tensors, True, 0) for key, item in state.items()},
    )
    return Values(tree, tensors)


def _describe(item: object, tensors: list[torch.Tensor], outputs: bool, depth: int) -> Tree:
    if isinstance(item, torch.Tensor):
        if type(item) not in (torch.Tensor, torch.nn.Parameter):
            return OpaqueNode(node="tensor_subclass", type_name=type(item).__name__[:100])
        if item.layout != torch.strided or item.is_nested or item.is_quantized or item.is_meta:
            return OpaqueNode(node="opaque", type_name="sparse, nested, quantized or meta tensor")
        tensors.append(item)
        return _describe_tensor(item, item.device.type)
    if isinstance(item, WithGradients):
        return GradientsNode(
            output=_describe(item.output, tensors, outputs, depth),
            gradients={k: _describe(g, tensors, outputs, depth) for k, g in item.gradients.items()},
            missing=item.missing,
        )
    if isinstance(item, numpy.generic):
        item = item.item()
    if outputs and isinstance(item, int | float):
        dtype = torch.float64 if isinstance(item, float) else None
        tensors.append(torch.tensor(item, dtype=dtype, device="cpu"))
        return _describe_tensor(tensors[-1], "python")
    if item is None or isinstance(item, int | float | str):
        return ConstantNode(value=item)
    if isinstance(item, torch.dtype):
        return DtypeNode(name=dtype_name(item))
    if isinstance(item, list | tuple) and depth < _MAX_DEPTH:
        items = tuple(_describe(part, tensors, outputs, depth + 1) for part in item)
        if isinstance(item, list):
            return SequenceNode(node="list", items=items)
        fields = getattr(item, "_fields", None) or None
        return SequenceNode(node="tuple", items=items, struct=fields and struct_of(item, fields))
    if isinstance(item, Mapping) and depth < _MAX_DEPTH:
        keys = sorted(item, key=str) if outputs else item
        entries = {str(key): _describe(item[key], tensors, outputs, depth + 1) for key in keys}
        return MappingNode(items=entries, integer_keys=tuple(k for k in keys if type(k) is int))
    if is_dataclass(item) and not isinstance(item, type) and depth < _MAX_DEPTH:
        attributes = attributes_of(item, declared_only=outputs)
        mapping = _describe(attributes, tensors, outputs, depth)
        return mapping.model_copy(update={"struct": struct_of(item, list(attributes))})
    return OpaqueNode(node="opaque", type_name=type(item).__name__[:100])


def _describe_tensor(tensor: torch.Tensor, device: str) -> TensorNode:
    return TensorNode(dtype=dtype_name(tensor.dtype), shape=tuple(tensor.shape), device=device)


@lru_cache(maxsize=1024)
def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))


def _with_layouts(tree: Tree, tensors: Sequence[torch.Tensor]) -> Tree:
    """Views of different types do not stay in one storage, since only one of them may be cast."""
    owners: dict[object, int] = {}
    layouts: list[Layout | None] = [None] * len(tensors)
    for index, tensor in enumerate(tensors):
        if not tensor.numel():
            continue
        storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
        owner = owners.setdefault((storage.data_ptr(), storage.nbytes(), tensor.dtype), index)
        if offset or owner != index or tensor.stride() != dense_strides(tensor.shape):
            layouts[index] = Layout(
                strides=tensor.stride(),
                offset=offset,
                storage_size=storage.nbytes() // tensor.element_size(),
                shared_with=None if owner == index else owner,
            )
    if not any(layouts):
        return tree
    each = iter(layouts)
    return change_tensors(tree, lambda node: node.model_copy(update={"layout": next(each)}))


def unflatten(values: Values) -> Any:
    """Of a call, this is what it returned."""
    return _rebuild(values.tree, iter(values.tensors))


def _rebuild(tree: Tree, tensors: Iterator[torch.Tensor]) -> Any:
    match tree:
        case TensorNode():
            return next(tensors)
        case ConstantNode():
            return tree.value
        case DtypeNode():
            return dtype_named(tree.name)
        case SequenceNode():
            items = [_rebuild(item, tensors) for item in tree.items if item.node != "upstream"]
            if tree.struct:
                return as_named_tuple(tree.struct, items)
            return items if tree.node == "list" else tuple(items)
        case MappingNode():
            keys = {str(key): key for key in tree.integer_keys}
            entries = {keys.get(k, k): _rebuild(item, tensors) for k, item in tree.items.items()}
            return as_dataclass(tree.struct, entries) if tree.struct else entries
        case CallNode():
            returned, *_effects = (_rebuild(part, tensors) for _, part in _parts(tree, ""))
            return returned
        case GradientsNode():
            output = _rebuild(tree.output, tensors)
            gradients = {name: _rebuild(item, tensors) for name, item in tree.gradients.items()}
            return WithGradients(output, gradients, tree.missing)
        case UpstreamNode():
            raise TypeError("upstream gradients only follow a call's arguments")
        case OpaqueNode():
            raise TypeError(f"a {tree.type_name} cannot be passed to another process")


def leaves(tree: Tree, path: str = "") -> Iterator[tuple[str, Leaf]]:
    """Each leaf with its subscripts, such as `[0]['logits']`. An effect has its whole name."""
    if isinstance(tree, SequenceNode):
        for index, item in enumerate(tree.items):
            yield from leaves(item, f"{path}[{index}]")
    elif isinstance(tree, MappingNode):
        for key, item in tree.items.items():
            yield from leaves(item, f"{path}[{key!r}]")
    elif isinstance(tree, CallNode):
        for name, part in _parts(tree, path):
            yield from leaves(part, name)
    elif isinstance(tree, GradientsNode):
        yield from leaves(tree.output, path)
        for name, item in tree.gradients.items():
            yield from leaves(item, f"{GRADIENT}{name}{path}")
    elif isinstance(tree, UpstreamNode):
        rank = path.rpartition("[")[0]
        yield from ((f"{UPSTREAM}{name}{rank}", node) for name, node in tree.gradients.items())
        yield from ((f"second input {i}{rank}", node) for i, node in enumerate(tree.second))
    else:
        yield path, tree


def _parts(call: CallNode, path: str) -> Iterator[tuple[str, Tree]]:
    yield path, call.returned
    yield from ((f"inputs{path}[{position}]", item) for position, item in call.arguments.items())
    yield from ((f"self{path}.{name}", item) for name, item in call.state.items())


def argument_positions(tree: Tree) -> list[int]:
    """For each tensor in a list of arguments, the position of the argument that holds it."""
    assert isinstance(tree, SequenceNode)
    return [position for position, item in enumerate(tree.items) for _ in tensor_nodes(item)]


def change_tensors(tree: Tree, change: Callable[[TensorNode], TensorNode]) -> Tree:
    """In a tree of arguments; `change` sees them in order."""
    if isinstance(tree, SequenceNode):
        parts = tuple(change_tensors(item, change) for item in tree.items)
        return tree.model_copy(update={"items": parts})
    if isinstance(tree, MappingNode):
        items = {key: change_tensors(item, change) for key, item in tree.items.items()}
        return tree.model_copy(update={"items": items})
    return change(tree) if isinstance(tree, TensorNode) else tree


def tensor_nodes(tree: Tree, path: str = "") -> dict[str, TensorNode]:
    return {name: leaf for name, leaf in leaves(tree, path) if isinstance(leaf, TensorNode)}


def padded(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def packed_bytes(tree: Tree) -> int:
    return sum(padded(node.nbytes) for node in tensor_nodes(tree).values())
