"""Nested values as JSON, with each tensor replaced by its description."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy
import torch
from pydantic import ConfigDict, Field, StrictBool, StrictFloat, StrictInt, StrictStr

from kettle.records.base import Record

_ALIGNMENT = 512
_MAX_DEPTH = 32

Name = Annotated[str, Field(max_length=500)]
Extent = Annotated[int, Field(ge=0, lt=2**48)]


class TensorNode(Record):
    node: Literal["tensor"] = "tensor"
    dtype: Name
    shape: tuple[Extent, ...] = Field(max_length=64)
    device: Name  # its type; "python" for a plain number among outputs
    order: tuple[int, ...] = Field(max_length=64)  # the axes as laid out in memory

    @property
    def torch_dtype(self) -> torch.dtype:
        return dtype_named(self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.torch_dtype.itemsize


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


class MappingNode(Record):
    node: Literal["mapping"] = "mapping"
    items: dict[str, "Tree"]
    integer_keys: tuple[int, ...] = ()  # JSON has made strings of them


class OpaqueNode(Record):
    """Something that cannot cross to another process."""

    node: Literal["opaque", "tensor_subclass"]
    type_name: Name


Leaf = TensorNode | ConstantNode | DtypeNode | OpaqueNode
Tree = Annotated[Leaf | SequenceNode | MappingNode, Field(discriminator="node")]


@dataclass(frozen=True)
class Values:
    """A tree, and its tensors in order."""

    tree: Tree
    tensors: Sequence[torch.Tensor]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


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
    return Values(_describe(value, tensors, outputs, 0), tensors)


def _describe(item: object, tensors: list[torch.Tensor], outputs: bool, depth: int) -> Tree:
    if isinstance(item, torch.Tensor):
        if type(item) not in (torch.Tensor, torch.nn.Parameter):
            return OpaqueNode(node="tensor_subclass", type_name=type(item).__name__[:100])
        if item.layout != torch.strided or item.is_nested or item.is_quantized or item.is_meta:
            return OpaqueNode(node="opaque", type_name="sparse, nested, quantized or meta tensor")
        tensors.append(item)
        return _describe_tensor(item, item.device.type)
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
        return SequenceNode(node="list" if isinstance(item, list) else "tuple", items=items)
    if isinstance(item, Mapping) and depth < _MAX_DEPTH:
        keys = sorted(item, key=str) if outputs else item
        entries = {str(key): _describe(item[key], tensors, outputs, depth + 1) for key in keys}
        return MappingNode(items=entries, integer_keys=tuple(k for k in keys if type(k) is int))
    return OpaqueNode(node="opaque", type_name=type(item).__name__[:100])


def _describe_tensor(tensor: torch.Tensor, device: str) -> TensorNode:
    axes = list(range(tensor.dim()))
    if not tensor.is_contiguous():
        strides = tensor.stride()
        axes.sort(key=lambda axis: -(strides[axis] or math.inf))
    shape = tuple(tensor.shape)
    return TensorNode(dtype=dtype_name(tensor.dtype), shape=shape, device=device, order=tuple(axes))


def unflatten(values: Values) -> Any:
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
            items = [_rebuild(item, tensors) for item in tree.items]
            return items if tree.node == "list" else tuple(items)
        case MappingNode():
            keys = {str(key): key for key in tree.integer_keys}
            return {keys.get(k, k): _rebuild(item, tensors) for k, item in tree.items.items()}
        case OpaqueNode():
            raise TypeError(f"a {tree.type_name} cannot be passed to another process")


def leaves(tree: Tree, path: str = "") -> Iterator[tuple[str, Leaf]]:
    """Each leaf with its subscripts, such as `[0]['logits']`."""
    if isinstance(tree, SequenceNode):
        for index, item in enumerate(tree.items):
            yield from leaves(item, f"{path}[{index}]")
    elif isinstance(tree, MappingNode):
        for key, item in tree.items.items():
            yield from leaves(item, f"{path}[{key!r}]")
    else:
        yield path, tree


def tensor_nodes(tree: Tree) -> dict[str, TensorNode]:
    return {path: leaf for path, leaf in leaves(tree) if isinstance(leaf, TensorNode)}


def padded(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def packed_bytes(tree: Tree) -> int:
    return sum(padded(node.nbytes) for node in tensor_nodes(tree).values())
