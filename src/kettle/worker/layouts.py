"""Tensors with the strides, offsets and shared memory that a problem gave them."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch

from kettle.wire.tree import Layout, TensorNode, Tree, Values, dense_strides, tensor_nodes
from kettle.worker.memory.filling import bytes_of

# Between a slice's rows. As a float of any type, it is about -1.
GAP_BYTE = 0xBF
_LARGEST_SEARCHED_BYTES = 2**30  # the search for writes to gaps takes a copy

Allocate = Callable[[int], torch.Tensor]  # that many bytes, with a storage of their own
Retype = Callable[[torch.dtype], torch.dtype]


def lay_out(tree: Tree, allocate: Allocate, retype: Retype | None = None) -> list[torch.Tensor]:
    """Their values are still to be written. Each has a version counter of its own."""
    places = _places(tree)
    sizes, memories = _sizes(places), {}
    made: dict[object, torch.Tensor] = {}
    tensors = []
    for owner, node, layout in places:
        dtype = retype(node.torch_dtype) if retype else node.torch_dtype
        if owner not in memories:
            memories[owner] = allocate(sizes[owner] * dtype.itemsize)
            if node.layout is not None or sizes[owner] != node.numel:
                memories[owner].fill_(GAP_BYTE)
        # Equal views are one object, since modules ask `query is key`.
        if (key := (owner, node.shape, layout.offset, layout.strides)) not in made:
            storage = memories[owner].untyped_storage()
            made[key] = torch.empty(0, dtype=dtype, device=storage.device)
            made[key].set_(storage, layout.offset, node.shape, layout.strides)
        tensors.append(made[key])
    return tensors


def allocated_bytes(tree: Tree) -> int:
    places = _places(tree)
    return sum(size * places[i][1].torch_dtype.itemsize for i, size in _sizes(places).items())


def all_dense(tree: Tree) -> bool:
    return not any(node.layout for node in tensor_nodes(tree).values())


def may_overlap(tree: Tree) -> bool:
    """Whether two elements, of one tensor or of two, may have one address."""
    return any(
        layout.shared_with is not None or layout.storage_size < node.numel or 0 in layout.strides
        for node in tensor_nodes(tree).values()
        if (layout := node.layout)
    )


def written_gaps(inputs: Values) -> dict[int, int]:
    """How many elements changed that belong to no input, by the first input in their storage."""
    if all_dense(inputs.tree):
        return {}
    places = _places(inputs.tree)
    copies = {}
    for owner, size in _sizes(places).items():
        tensor, node = inputs.tensors[owner], places[owner][1]
        nbytes = size * node.torch_dtype.itemsize
        has_gaps = size != node.numel or (node.layout is not None and 0 in node.layout.strides)
        if has_gaps and nbytes == tensor.untyped_storage().nbytes() <= _LARGEST_SEARCHED_BYTES:
            copies[owner] = bytes_of(tensor).clone().view(size, -1)
    for owner, node, layout in places:
        if (copy := copies.get(owner)) is not None:
            width = copy.shape[1]
            strides = [stride * width for stride in layout.strides]
            own = copy.as_strided((*node.shape, width), (*strides, 1), layout.offset * width)
            without_repeats(own).fill_(GAP_BYTE)
    counts = {
        owner: int((copy != GAP_BYTE).any(dim=1).count_nonzero()) for owner, copy in copies.items()
    }
    return {owner: count for owner, count in counts.items() if count}


def overlapping(tree: Tree, chosen: set[int]) -> set[int]:
    """The chosen tensors, and those that have elements in common with one of them."""
    places = _places(tree)
    return chosen | {
        index
        for index, (owner, node, layout) in enumerate(places)
        for other in chosen
        if owner == places[other][0] and _meet(node, layout, *places[other][1:])
    }


def without_repeats(tensor: torch.Tensor, like: torch.Tensor | None = None) -> torch.Tensor:
    """PyTorch refuses to write to an expanded tensor, so take one index along such axes."""
    strides = (tensor if like is None else like).stride()
    if 0 not in strides:
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in strides)]


def write(target: torch.Tensor, values: torch.Tensor) -> None:
    without_repeats(target).copy_(without_repeats(values, like=target))


def _places(tree: Tree) -> list[tuple[int, TensorNode, Layout]]:
    """For each tensor: the first one in its storage, its node, and its layout."""
    places = []
    for index, node in enumerate(tensor_nodes(tree).values()):
        layout = node.layout or _dense(node.shape)
        places.append((index if layout.shared_with is None else layout.shared_with, node, layout))
    return places


@lru_cache(maxsize=256)
def _dense(shape: tuple[int, ...]) -> Layout:
    return Layout.model_construct(
        strides=dense_strides(shape), offset=0, storage_size=math.prod(shape)
    )


def _sizes(places: list[tuple[int, TensorNode, Layout]]) -> dict[int, int]:
    return {owner: layout.storage_size for owner, _, layout in places}


def _meet(first: TensorNode, ours: Layout, second: TensorNode, theirs: Layout) -> bool:
    """Whether the later one starts on an element of the earlier. Column slices only interleave."""
    if ours.offset > theirs.offset:
        return _meet(second, theirs, first, ours)
    distance = theirs.offset - ours.offset
    for stride, extent in sorted(zip(ours.strides, first.shape, strict=True), reverse=True):
        distance -= min(distance // stride, extent - 1) * stride if stride else 0
    return distance == 0
