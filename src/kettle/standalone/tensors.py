"""Why a call's tensors are not like the verified ones. Each check gives a sentence, or None."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _data_address  # type: ignore[attr-defined]

from .trees import Json, dtype_name, parts_of

ALIGNMENT = 16  # bytes; what vector loads and TMA need
PLAIN_TYPES = (Tensor, nn.Parameter)


def key_of(values: Iterable[Any], device: str) -> tuple[Any, ...]:
    """Equal for calls about which these checks, but of offsets and sharing, say the same."""
    return torch.is_grad_enabled(), autocast_on(device), torch.get_default_dtype(), *_keys(values)


def _keys(values: Iterable[Any]) -> list[Any]:
    keys: list[Any] = []
    for x in values:
        if (kind := type(x)) in PLAIN_TYPES:
            keys += x.dtype, x.shape, x.stride(), x.device, x.requires_grad
            keys += _misalignment(x), x.is_conj(), x.is_neg()
        elif isinstance(x, (int, float, str, torch.dtype)):
            keys += kind, x
        elif (parts := parts_of(x)) is not None:
            keys += kind, len(parts[2]), *parts[1], *_keys(parts[2])
        else:
            keys.append(kind)
    return keys


def kind_differs(guard: Json, case: Json, tensors: Sequence[Tensor]) -> str | None:
    """All that is known while compiling. `tensors` are the inputs and then the weights."""
    for tensor, wanted in zip(tensors, case["inputs"] + case["weights"], strict=True):
        name, shape = wanted["name"], wanted["shape"]
        if tensor.layout != torch.strided or tensor.is_nested:
            return f"{name} is sparse or nested"
        if tensor.device.type != guard["device"]:
            return f"{name} is on {tensor.device.type}, and was verified on {guard['device']}"
        if tensor.device != tensors[0].device:
            return f"{name} is on another device than the other tensors"
        if dtype_name(tensor.dtype) != wanted["dtype"]:
            return f"{name} is {dtype_name(tensor.dtype)}, and was verified as {wanted['dtype']}"
        if tensor.dim() != len(shape):
            return f"{name} has {tensor.dim()} axes, and was verified with {len(shape)}"
        for axis, size in enumerate(shape):
            if isinstance(size, int) and tensor.shape[axis] != size:
                return f"axis {axis} of {name} was verified only at size {size}"
        if tensor.requires_grad and torch.is_grad_enabled() and not wanted["gradient"]:
            return f"{name} needs a gradient, which was not verified; try torch.no_grad()"
    if torch.get_default_dtype() != torch.float32:
        return "the default dtype is not float32, as it was when it was verified"
    if (cast := autocast_on(guard["device"])) and dtype_name(cast) not in case["autocast"]:
        return "autocast is on, which changes what the original computes"
    return None


def sizes_of(case: Json, tensors: Sequence[Tensor]) -> dict[str, int] | str:
    """The sizes of the dimensions that may vary."""
    sizes: dict[str, int] = {}
    for tensor, wanted in zip(tensors, case["inputs"], strict=False):
        for axis, (size, name) in enumerate(zip(tensor.shape, wanted["shape"], strict=True)):
            if isinstance(name, int):
                continue
            where, limits = f"axis {axis} of {wanted['name']}", case["dimensions"][name]
            least, most, step = limits["least"], limits["most"], limits["step"]
            if sizes.setdefault(name, size) != size:
                return f"{where} was verified only at the same size as in an earlier argument"
            if size < least or size > (most or size) or size % step:
                steps = f", in steps of {step}" if step > 1 else ""
                return f"{where} was verified only from {least} to {most or 'any size'}{steps}"
    # Grids and 32-bit offsets overflow on products of sizes, each of which passed alone.
    for count in range(2, len(sizes) + 1) if case["largest"] else ():
        for names in itertools.combinations(sizes, count):
            most = max(math.prod(point[name] for name in names) for point in case["largest"])
            if math.prod(sizes[name] for name in names) > most:
                return "the inputs are larger than any that was verified"
    return sizes


def memory_differs(case: Json, tensors: Sequence[Tensor], sizes: Mapping[str, int]) -> str | None:
    for tensor, wanted in zip(tensors, case["inputs"] + case["weights"], strict=True):
        name = wanted["name"]
        if type(tensor) not in PLAIN_TYPES or tensor.is_conj() or tensor.is_neg():
            return f"{name} is not a plain tensor"
        strides = zip(tensor.shape, tensor.stride(), strides_at(wanted, sizes), strict=True)
        if any(size > 1 and found != verified for size, found, verified in strides):
            return f"{name} has other strides than were verified"
        if _misalignment(tensor) not in (0, wanted["offset"] * tensor.itemsize % ALIGNMENT):
            return f"{name} does not start at a multiple of {ALIGNMENT} bytes"
    return None


def offsets_differ(case: Json, tensors: Sequence[Tensor]) -> str | None:
    for tensor, wanted in zip(tensors, case["inputs"] + case["weights"], strict=True):
        if tensor.storage_offset() != wanted["offset"]:
            return f"{wanted['name']} starts elsewhere in its storage than was verified"
    return None


def sharing_differs(case: Json, tensors: Sequence[Tensor]) -> str | None:
    inputs, written = case["inputs"], case["inputs"] + case["weights"]
    for tensor, wanted in zip(tensors, inputs, strict=False):
        if (first := wanted["shares"]) is not None:
            distance = (wanted["offset"] - inputs[first]["offset"]) * tensor.itemsize
            if tensor.data_ptr() - tensors[first].data_ptr() != distance:
                return f"{wanted['name']} was verified only as a view of {inputs[first]['name']}"
    owners = [i if each["shares"] is None else each["shares"] for i, each in enumerate(written)]
    for index in (i for i, each in enumerate(written) if each["written"]):
        memory = tensors[index].untyped_storage().data_ptr()
        for other, tensor in enumerate(tensors[: len(inputs)]):
            if owners[other] != owners[index] and tensor.untyped_storage().data_ptr() == memory:
                return f"{written[index]['name']} is written, and shares memory with another input"
    return None


def machine_differs(guard: Json, tensors: Sequence[Tensor]) -> str | None:
    group = torch.distributed
    ranks = group.get_world_size() if group.is_available() and group.is_initialized() else 1
    if guard["world_size"] not in (None, ranks):
        return f"it was verified only on {guard['world_size']} ranks"
    if guard["capability"] and tensors:
        found = "{}.{}".format(*torch.cuda.get_device_capability(tensors[0].device))
        if found != guard["capability"]:
            return f"this GPU has compute capability {found}, and not {guard['capability']}"
    return None


def autocast_on(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def strides_at(tensor: Json, sizes: Mapping[str, int]) -> list[int]:
    return [math.prod(sizes.get(part, part) for part in stride) for stride in tensor["strides"]]


def order_of(tensor: Tensor) -> list[int]:
    """Its axes, from the outermost in memory to the innermost."""
    strides = tensor.stride()
    if 0 in strides or tensor.is_contiguous():
        return list(range(tensor.dim()))
    return sorted(range(tensor.dim()), key=lambda axis: -strides[axis])


def _misalignment(tensor: Tensor) -> int:
    """`data_ptr()` would break its seal."""
    return int(_data_address(tensor) + tensor.storage_offset() * tensor.itemsize) % ALIGNMENT
