"""A problem's inputs at other sizes, in the same layout."""

import contextlib
import itertools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kettle.records.guard import Case, GuardedTensor
from kettle.standalone.tensors import ALIGNMENT, strides_at
from kettle.standalone.trees import outline, with_tensors
from kettle.wire.elements import is_whole
from kettle.wire.tree import Layout, TensorNode, Values, change_tensors, flatten, unflatten
from kettle.worker.layouts import lay_out, write
from kettle.worker.programs.popcorn import Popcorn

Shapes = Sequence[Sequence[int]]  # one for each tensor

_DRAWS = 4
_FEW = 8  # rows, from which too few different ones could be picked
_NOISE = 0.25
_IGNORED_SHARE = 0.3


def strides_by_axes(tensor: torch.Tensor) -> tuple[list[tuple[int | str, ...]], set[int]]:
    """Each stride as a product of other axes' sizes, and the axes that lie inside a gap."""
    strides: list[tuple[int | str, ...]] = [(stride,) for stride in tensor.stride()]
    rigid: set[int] = set()
    inner: list[int] = []
    parts: tuple[int | str, ...] = (1,)
    dense = 1
    for axis in sorted(range(tensor.dim()), key=lambda axis: (tensor.stride(axis), -axis)):
        stride, size = tensor.stride(axis), tensor.shape[axis]
        if stride == 0:
            continue
        if stride < dense and size == 1:
            rigid.add(axis)
            continue
        if stride != dense:
            rigid.update(inner)
            parts = (stride,)
        strides[axis], parts, dense = parts, (*parts, str(axis)), stride * max(size, 1)
        inner.append(axis)
    return strides, rigid


class Drawer:
    """Draws with the problem's own `get_inputs`, at its nominal shapes."""

    def __init__(self, problem: dict[str, Any], size: str | None) -> None:
        if size is not None:
            problem.update(problem["SIZES"][size])
        self._problem, self._get_inputs = problem, problem["get_inputs"]

    def draw(self) -> list[Any]:
        varying, self._problem["popcorn_pri"] = self._problem["popcorn_pri"], Popcorn()
        try:
            return list(self._get_inputs())
        finally:
            self._problem["popcorn_pri"] = varying

    def resized(self, case: Case, shapes: Shapes, *, loosened: bool = False) -> list[Any]:
        """With the case's plain values. If `loosened`, inputs that never vary get other values."""
        arguments = _pinned(self.draw(), list(case.arguments))
        draws = [tensors_of(arguments)]
        changes = (
            (old, new)
            for tensor, shape in zip(draws[0], shapes, strict=True)
            for old, new in zip(tensor.shape, shape, strict=True)
        )
        grown = [old for old, new in changes if old != new]
        if not grown and not (loosened and any(each.digest for each in case.inputs)):
            return list(arguments)
        if min(grown, default=_FEW) < _FEW:
            others = (tensors_of(self.draw()) for _ in range(_DRAWS - 1))
            draws += [each for each in others if _shapes(each) == _shapes(draws[0])]
        fixed = tensors_at(self._problem.get("FIXED_INPUTS", ()), arguments)
        picks: dict[tuple[int, int], torch.Tensor] = {}
        values = []
        for index, (each, shape) in enumerate(zip(case.inputs, shapes, strict=True)):
            tensor = _picked([draw[index].detach() for draw in draws], shape, picks)
            if loosened and each.digest:
                tensor = _disturbed(tensor)
            elif index not in fixed and tensor.shape != draws[0][index].shape:
                tensor = _with_noise(tensor)
            values.append(tensor)
        return _like(arguments, _laid_out(case.inputs, values))


def try_other_sizes(problem: dict[str, Any], given: str) -> None:
    """Replaces `get_inputs`. Each size of the problem then is one list of shapes to try.

    The first gets all of the judge's trials, and the others come as its trials of other shapes.
    A trial's `twist` changes its inputs further.
    """
    options = json.loads(given)
    case, drawer = Case.model_validate(options["case"]), Drawer(problem, options["size"])
    turns = itertools.count(1)

    def get_inputs() -> list[Any]:
        trial, twist = options["trials"][problem["EXPORT_TRIAL"]]
        is_nominal = problem["popcorn_pri"].jitter_int(1, min_ratio=2, max_ratio=2) == 1
        shapes = trial[0 if is_nominal else next(turns) % len(trial)]
        drawn = drawer.resized(case, shapes, loosened=options["loosened"])
        if twist == "ignored":
            return _with_ignored(drawn, options["ignored"])
        return _further_in(case, drawn) if twist == "offset" else drawn

    problem["get_inputs"] = get_inputs
    problem.pop("least_bytes", None)


def tensors_of(value: object) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    outline(value, tensors)
    return tensors


def tensors_at(positions: Sequence[int], arguments: Sequence[Any]) -> set[int]:
    """The indices of the tensors in those arguments."""
    owners = [position for position, each in enumerate(arguments) for _ in tensors_of(each)]
    return {index for index, position in enumerate(owners) if position in positions}


def placed(arguments: Sequence[Any], device: torch.device, dtype: torch.dtype) -> list[Any]:
    """A copy as the judge would hand it over: cast, on the device, and in the same layout."""
    values = flatten(list(arguments))
    tensors = lay_out(
        values.tree,
        _allocator(device),
        lambda old: dtype if old == torch.float32 else old,
    )
    for tensor, old in zip(tensors, values.tensors, strict=True):
        write(tensor, old.detach())
    return list(unflatten(Values(values.tree, tensors)))


def on_device(draw: Callable[[], list[Any]], device: torch.device) -> list[Any]:
    """As the judge draws."""
    with contextlib.suppress(RuntimeError, TypeError), device:
        return draw()
    return draw()


def _with_ignored(arguments: list[Any], labels: dict[str, int]) -> list[Any]:
    """One label is left, since a mean of none is NaN."""
    tensors = tensors_of(arguments)
    for index, label in labels.items():
        tensor = tensors[int(index)]
        chosen = torch.rand(tensor.shape, device=tensor.device) < _IGNORED_SHARE
        chosen.view(-1)[-1:] = False
        write(tensor, tensor.masked_fill(chosen, label))
    return arguments


def _further_in(case: Case, arguments: list[Any]) -> list[Any]:
    """As slices are: no longer at the start of their storages, and only just aligned."""
    moved = [
        each.model_copy(update={"offset": each.offset + _step_of(each)}) for each in case.inputs
    ]
    return _like(arguments, _laid_out(moved, [each.detach() for each in tensors_of(arguments)]))


def _step_of(tensor: GuardedTensor) -> int:
    dtype: torch.dtype = getattr(torch, tensor.dtype)
    return ALIGNMENT // dtype.itemsize


def _like(arguments: list[Any], tensors: Sequence[torch.Tensor]) -> list[Any]:
    pairs = zip(tensors, tensors_of(arguments), strict=True)
    return list(with_tensors(arguments, (t.requires_grad_(old.requires_grad) for t, old in pairs)))


def _allocator(device: torch.device) -> Callable[[int], torch.Tensor]:
    return lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, device=device)


def _shapes(tensors: Sequence[torch.Tensor]) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors]


def _pinned(value: Any, node: Any) -> Any:
    """A number that is drawn anew each time is verified at one value."""
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        parts = node if len(node) != 3 or not isinstance(node[0], str) else node[2]
        return type(value)(map(_pinned, value, parts))
    if node[0] in ("int", "float", "value"):
        return float(node[1]) if node[0] == "float" else node[1]
    return value


def _picked(
    draws: Sequence[torch.Tensor], shape: Sequence[int], picks: dict[tuple[int, int], torch.Tensor]
) -> torch.Tensor:
    """Rows at random but in order, so that what was sorted stays so, and nothing is periodic."""
    first, device = draws[0], draws[0].device
    pairs = enumerate(zip(first.shape, shape, strict=True))
    changes = [(axis, old, new) for axis, (old, new) in pairs if old != new]
    if not changes:
        return first
    # One axis at a time, the shrinking ones first. To index all at once, a GPU would hold an int64
    # for each axis of each element.
    changes.sort(key=lambda change: change[2] > change[1])
    stack = torch.stack(list(draws))
    for number, (axis, old, new) in enumerate(changes, start=1):
        rows = torch.randperm(max(old, new))[:new] * old // max(old, new)
        index = picks.setdefault((old, new), rows.sort().values).to(device)
        wanted = torch.arange(1 if number == len(changes) else len(draws), device=device)
        draw = (wanted[:, None] + torch.randint(len(draws), (new,), device=device)) % len(draws)
        stack = stack.movedim(axis + 1, 1)[draw, index].movedim(1, axis + 1)
    return stack[0].contiguous()


def _with_noise(tensor: torch.Tensor) -> torch.Tensor:
    """No two rows stay equal. Signs, zeros and the range are kept."""
    if not tensor.is_floating_point() or tensor.itemsize == 1 or is_whole(tensor):
        return tensor
    return tensor.mul(torch.empty_like(tensor).uniform_(1 - _NOISE, 1))


def _disturbed(tensor: torch.Tensor) -> torch.Tensor:
    """Each row keeps its first element, so that none is masked out whole."""
    rows = torch.atleast_1d(tensor)
    keys = torch.rand(rows.shape, device=rows.device)
    if rows.shape[-1] > 2:
        keys[..., 0] = -1
    if not (rows == rows.flatten()[0]).all():
        if (rows == rows[..., :1]).all():  # as in a column of positions
            return _with_noise(rows.flatten()[keys.flatten().argsort()]).view(tensor.shape)
        return _with_noise(rows.gather(-1, keys.argsort())).view(tensor.shape)
    if rows.is_floating_point():
        moved = torch.mul(rows, 1 - _NOISE * keys) - keys.clamp(min=0)
        return torch.empty_like(rows).copy_(moved).view(tensor.shape)
    other = rows.logical_not().to(rows.dtype) if rows.flatten()[0] <= 1 else rows // 2
    return torch.where(keys > 0.5, other, rows).view(tensor.shape)


def _laid_out(inputs: Sequence[GuardedTensor], values: list[torch.Tensor]) -> list[torch.Tensor]:
    sizes = [{str(axis): size for axis, size in enumerate(each.shape)} for each in values]
    strides = [strides_at(each.model_dump(), own) for each, own in zip(inputs, sizes, strict=True)]
    ends: dict[int, int] = {}
    for index, (each, tensor) in enumerate(zip(inputs, values, strict=True)):
        last = sum(map(math.prod, zip([n - 1 for n in tensor.shape], strides[index], strict=True)))
        owner = index if each.shares is None else each.shares
        ends[owner] = max(ends.get(owner, 0), each.offset + last + 1)
    numbered = iter(enumerate(inputs))

    def with_layout(node: TensorNode) -> TensorNode:
        index, each = next(numbered)
        layout = Layout(
            strides=tuple(strides[index]),
            offset=each.offset,
            storage_size=ends[index if each.shares is None else each.shares],
            shared_with=each.shares,
        )
        return node.model_copy(update={"layout": layout})

    tree = change_tensors(flatten(values).tree, with_layout)
    made = lay_out(tree, _allocator(values[0].device))
    for tensor, value in zip(made, values, strict=True):
        write(tensor, value)
    return made
