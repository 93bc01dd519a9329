"""What a call does beside its result: its work, its use of its inputs, and the code it runs."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from types import FrameType
from typing import Any

import torch
from torch._ops import OpOverload

from kettle.records.guard import InputUse
from kettle.standalone.likeness import source_digest
from kettle.wire.elements import identical
from kettle.worker.exporting.shapes import tensors_of
from kettle.worker.tracing import operators

_TRUSTED = frozenset(["torch", "kettle", "kernelbench", *sys.stdlib_module_names])


class Work(operators.OperatorMode):
    """Counts the elements that a call makes, as a measure of its memory and time in fp64."""

    def __init__(self, inputs: Sequence[torch.Tensor], operator_work: float) -> None:
        super().__init__()
        self.elements = float(sum(tensor.numel() for tensor in inputs))
        self.dropout = self.random = False
        self.ignored: dict[int, int] = {}  # inputs of labels, and the one to ignore if they lack it
        self._inputs, self._operator_work = inputs, operator_work
        # Tensors of integers, which are kept so that no other gets their id, and their inputs.
        self._sources = {id(t): (t, {i}) for i, t in enumerate(inputs) if _is_signed(t)}

    def run(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = func(*args, **kwargs)
        self.dropout |= operators.drops_out(func, args, kwargs)
        self.random |= self.dropout or operators.kind_of(func) == "random"
        made = list(operators.tensors_in([result]))
        if not func.is_view:
            self.elements += sum(tensor.numel() for tensor in made) + self._operator_work
        if "scaled_dot_product" in func.name():  # in fp64, its scores are all held
            self.elements += 3 * args[0][..., 0].numel() * args[1].shape[-2]
        given = (self._sources.get(id(each)) for each in operators.tensors_in(args))
        if sources := {index for each in given if each for index in each[1]}:
            self._sources |= {id(each): (each, sources) for each in made if _is_signed(each)}
            label = operators.named_arguments(func, args, kwargs).get("ignore_index")
            if label is not None:
                self.ignored |= {i: label for i in sources if not (self._inputs[i] == label).any()}
        return result


def _is_signed(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def use_of_inputs(call: Callable[..., Any], inputs: Sequence[Any]) -> tuple[Any, InputUse]:
    """With what the call returns."""
    tensors = tensors_of(inputs)
    before = [tensor.clone() for tensor in tensors]
    returned = call(*inputs)
    memory = {each.untyped_storage()._cdata for each in tensors_of(returned) if each.numel()}
    return returned, InputUse(
        changed=tuple(i for i, each in enumerate(tensors) if not identical(each, before[i])),
        returned=tuple(i for i, t in enumerate(tensors) if t.untyped_storage()._cdata in memory),
    )


@contextlib.contextmanager
def noting_sources(sources: dict[str, str], problem: str, packages: Set[str]) -> Iterator[None]:
    """Adds a digest of each imported file whose code runs: the user's own, and these packages'."""
    names: set[str] = set()

    def note(frame: FrameType, event: str, argument: object) -> None:
        names.add(frame.f_globals.get("__name__", ""))

    earlier = sys.getprofile()
    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(earlier)
    for name in sorted(names - {problem}):
        package, file = name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None)
        if file and package not in _TRUSTED and (package in packages or "-packages" not in file):
            sources[name] = source_digest(name)
