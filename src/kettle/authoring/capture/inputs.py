"""Code that draws new inputs like the examples, so that no kernel can pass by knowing them."""

import math
import warnings
from dataclasses import dataclass, field, fields, is_dataclass

import torch

from kettle.authoring.capture.code import Code
from kettle.common.errors import UsageError

_WIDEST_PERMUTATION = 2**24
_DRAWABLE_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


@dataclass
class Inputs:
    """Of one example call."""

    code: Code  # gets the classes of dataclasses and named tuples
    prefix: str = ""  # tells its kept values from those of other calls
    lines: list[str] = field(default_factory=list)  # the body of get_inputs()
    examples: dict[str, torch.Tensor] = field(default_factory=dict)  # those that it needs
    fixed: list[int] = field(default_factory=list)
    _first_names: dict[int, str] = field(default_factory=dict)

    def add(self, name: str, example: object, *, fixed: bool) -> None:
        notes: list[str] = []
        if fixed:
            self.fixed.append(len(self.lines))
        expression = self._expression(name, example, fixed, notes)
        note = f"  # {'; '.join(dict.fromkeys(notes))}" if notes else ""
        self.lines.append(f"{name} = {expression}{note}")

    def _expression(self, name: str, example: object, fixed: bool, notes: list[str]) -> str:
        def part(key: object, item: object) -> str:
            return self._expression(f"{name}[{key!r}]", item, fixed, notes)

        if isinstance(example, torch.Tensor):
            if id(example) in self._first_names:  # as in attention(x, x, x)
                return self._first_names[id(example)]
            if name.isidentifier():
                self._first_names[id(example)] = name
            return self._tensor(name, example, fixed, notes)
        if type(example) is float:
            return repr(example) if abs(example) < float("inf") else f'float("{example}")'
        if example is None or type(example) in (bool, int, str, torch.dtype):
            return repr(example)
        if isinstance(example, list | tuple) and type(example) in (list, tuple, torch.Size):
            items = ", ".join(part(index, item) for index, item in enumerate(example))
            return (
                f"[{items}]" if type(example) is list else f"({items}{',' * (len(example) == 1)})"
            )
        if type(example) is dict and all(type(key) is str for key in example):
            return (
                f"{{{', '.join(f'{key!r}: {part(key, item)}' for key, item in example.items())}}}"
            )
        if (keys := _constructor_fields(example)) is not None:
            given = ", ".join(f"{key}={part(key, getattr(example, key))}" for key in keys)
            return f"{self.code.name_of(type(example))}({given})"
        raise UsageError(
            f"The input {name} is a {type(example).__name__}. Inputs can be tensors, numbers, "
            "strings and None, or lists, tuples, dicts, dataclasses and named tuples of those."
        )

    def _tensor(self, name: str, example: torch.Tensor, fixed: bool, notes: list[str]) -> str:
        if example.layout != torch.strided or example.is_nested or example.is_meta:
            raise UsageError(f"The input {name} is a sparse, nested or meta tensor.")
        tensor = example.detach().as_subclass(torch.Tensor)
        # An export runs its kernel only on the strides that were verified, so they are kept.
        once = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        text = self._values(name, once.cpu(), fixed, notes)
        if _has_gaps(once):
            empty = f"torch.empty_strided({tuple(once.shape)}, {once.stride()}, dtype={once.dtype})"
            text = f"{empty}.copy_({text})"
        return text if once.shape == tensor.shape else f"{text}.expand({tuple(tensor.shape)})"

    def _values(self, name: str, values: torch.Tensor, fixed: bool, notes: list[str]) -> str:
        kind = "fixed" if fixed else _kind_of(values)
        if kind == "drawn":
            return _draw(values)
        key = self.prefix + name
        self.examples[key] = values.clone()  # a view would be saved with all of its base
        described = f"{str(values.dtype).removeprefix('torch.')}{list(values.shape)}"
        if kind == "mask":
            notes.append(f"{described}, a mask")
            return f"shuffle_mask_rows(EXAMPLES[{key!r}])"
        notes.append(f"{described}, {kind}: always the example's values")
        if kind == "constant" and values.numel() > 1:
            message = (
                f"All values of the example {name} are equal, so a kernel that ignores this input "
                "would pass. Give a less special example, or name it as fixed."
            )
            warnings.warn(message, stacklevel=2)
        return f"EXAMPLES[{key!r}].clone()"


def _has_gaps(tensor: torch.Tensor) -> bool:
    """As a slice has. Windows that overlap are drawn as a dense tensor."""
    end, has_gaps = 1, False
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride < end:
                return False
            end, has_gaps = stride * size, has_gaps or stride > end
    return has_gaps and tensor.numel() > 0


def _constructor_fields(example: object) -> list[str] | None:
    if is_dataclass(example) and not isinstance(example, type):
        return [each.name for each in fields(example) if each.init]
    if isinstance(example, tuple) and hasattr(example, "_fields"):
        return list(example._fields)
    return None


def _kind_of(values: torch.Tensor) -> str:
    """Whether values drawn at random would lose a structure that the module may rely on."""
    if values.is_complex() or (values.is_floating_point() and values.dtype not in _DRAWABLE_FLOATS):
        return "of a type that is not drawn"
    flat = values.flatten().double()
    if not len(flat) or flat.min() == flat.max():
        return "constant"
    is_low = flat == flat.min()
    if (is_low | (flat == flat.max())).all() and (flat == 0).any():
        return "triangular" if _is_triangular(is_low.view(values.shape)) else "mask"
    if not flat.isfinite().all():
        return "not finite"
    rows = flat.view(-1, values.shape[-1])
    if _is_whole(flat) and rows.shape[1] > 2 and (rows.diff() >= 0).all():
        return "sorted"  # offsets or positions
    return "drawn"


def _is_triangular(mask: torch.Tensor) -> bool:
    if mask.dim() < 2 or mask.shape[-1] != mask.shape[-2]:
        return False
    lower = torch.ones(mask.shape[-2:], dtype=torch.bool).tril()
    return any(bool((mask == each).all()) for each in (lower, ~lower, lower.T, ~lower.T))


def _is_whole(flat: torch.Tensor) -> bool:
    return bool((flat == flat.round()).all())


def _draw(values: torch.Tensor) -> str:
    """Of the example's dtype, shape and order in memory."""
    order = list(range(values.dim()))
    if not values.is_contiguous():
        order.sort(key=lambda axis: -values.stride()[axis])
    shape = tuple(values.shape[axis] for axis in order)
    flat = values.flatten()
    if not values.is_floating_point() or _is_whole(flat):
        text, dtype = _draw_whole(flat.long(), shape), torch.int64
    else:
        text, dtype = _draw_real(flat.double(), shape), torch.float32
    if values.dtype != dtype:
        text += f".to({values.dtype})"
    if order != sorted(order):
        text += f".permute{tuple(order.index(axis) for axis in range(len(order)))}"
    return text


def _draw_whole(flat: torch.Tensor, shape: tuple[int, ...]) -> str:
    low, high, count = int(flat.min()), int(flat.max()), len(flat)
    usual = flat[flat != low]
    is_marker = low < -1 or (low == -1 and len(usual) < count - 1)  # as -100 is among labels
    if is_marker and len(usual) and (usual >= 0).all():
        share = max(1 - len(usual) / count, 0.01)
        return f"{_draw_whole(usual, shape)}.masked_fill(torch.rand({shape}) < {share:.2g}, {low})"
    span = high - low + 1
    # All different, and too many for that to be chance: a repeat could make a scatter race.
    distinct = span == count or 10 * span < count**2
    if (
        distinct
        and count == math.prod(shape)
        and span <= _WIDEST_PERMUTATION
        and len(flat.unique()) == count
    ):
        return f"torch.randperm({span})[:{count}].add({low}).view({shape})"
    return f"torch.randint({low}, {min(high + 1, 2**63 - 1)}, {shape})"


def _draw_real(flat: torch.Tensor, shape: tuple[int, ...]) -> str:
    low, high = float(flat.min()), float(flat.max())
    if low >= 0 or high <= 0:  # the sign may matter, as under a logarithm
        return f"torch.empty({shape}).uniform_({low:.6g}, {high:.6g})"
    return f"torch.empty({shape}).normal_({float(flat.mean()):.3g}, {float(flat.std()):.3g})"
