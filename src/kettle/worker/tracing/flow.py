"""Whether anything that the solution's own code wrote reaches the answer.

Own code takes raw pointers, so nothing says what it writes. Operators do say, and so memory that
changes between two operators, or that no operator made, is the work of own code. Every doubt counts
in the solution's favour.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._ops import OpOverload

from kettle.worker.tracing.operators import (
    communicates,
    kind_of,
    name_of,
    named_arguments,
    tensors_in,
)

_MOST_FINGERPRINTS = 2000  # in one call; a loop over slices would otherwise take quadratic time
_COLUMNS = 1021  # a prime, so that values which only change places change the sums too
_OVERWRITING = ("copy", "fill", "zero")
_TO_PYTHON = ("tolist", "numpy")  # they read values without an operator

# In parts, since a GPU would first have to load the kernel that joins them.
_Fingerprint = tuple[torch.Tensor, ...]


@dataclass
class _Memory:
    nbytes: int  # of the tensor that it was made for
    fingerprint: _Fingerprint | None  # None: it holds, or was computed from, own code's results


class Flow:
    def __init__(self) -> None:
        self._known: WeakKeyDictionary[torch.UntypedStorage, _Memory] = WeakKeyDictionary()
        self._fingerprints = 0
        self._escaped = False

    def begin(self, given: Iterable[torch.Tensor]) -> None:
        """What the call is given, and what earlier calls left behind, is not its own work."""
        self._escaped, self._fingerprints = False, 0
        for tensor in filter(_is_followed, given):
            self._known.setdefault(tensor.untyped_storage(), _Memory(tensor.nbytes, None))
        for storage, memory in list(self._known.items()):
            memory.fingerprint = _fingerprint(storage)

    def escape(self) -> None:
        """A result has gone where it cannot be followed, such as into a Python number."""
        self._escaped = True

    def reaches(self, tensors: Iterable[torch.Tensor]) -> bool:
        return self._escaped or any(map(self._is_own, filter(_is_followed, tensors)))

    def feeds(self, operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Before an operator runs: whether it reads anything of own code's."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self.escape()  # nothing can be read while a graph is captured
        if self._escaped or not _moves_values(operator) or _ignores_values(operator, args):
            return False
        given = named_arguments(operator, args, kwargs)
        for name in _overwritten(operator):
            if isinstance(target := given.get(name), torch.Tensor) and self._is_whole(target):
                del given[name]
        return self.reaches(tensors_in(list(given.values())))

    def note(
        self,
        operator: OpOverload,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: object,
        *,
        fed: bool,
    ) -> None:
        """After it has run."""
        if self._escaped or not _moves_values(operator):
            return
        given = named_arguments(operator, args, kwargs)
        written = list(tensors_in([result, *map(given.get, _written(operator))]))
        followed = {t.untyped_storage(): t for t in written if _is_followed(t)}
        if fed and (communicates(operator) or not any(map(_is_plain, written))):
            self.escape()  # to another rank, or into a Python number or a sparse tensor
        for storage, tensor in followed.items():
            memory = self._known.setdefault(storage, _Memory(tensor.nbytes, None))
            memory.fingerprint = None if fed else self._take_fingerprint(storage)

    @contextlib.contextmanager
    def following_into_python(
        self, aside: Callable[[], AbstractContextManager[object]]
    ) -> Iterator[None]:
        """`aside()` is entered round each look at a tensor."""

        def follow(name: str) -> None:
            stock = getattr(torch.Tensor, name)

            def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
                with aside():
                    self._escaped = self.reaches([tensor])
                return stock(tensor, *args, **kwargs)

            setattr(torch.Tensor, name, read)

        for name in _TO_PYTHON:
            follow(name)
        try:
            yield
        finally:
            for name in _TO_PYTHON:
                delattr(torch.Tensor, name)  # the stock ones are its base class's

    def _is_own(self, tensor: torch.Tensor) -> bool:
        storage = tensor.untyped_storage()
        memory = self._known.setdefault(storage, _Memory(tensor.nbytes, None))
        if (before := memory.fingerprint) is not None:
            now = self._take_fingerprint(storage)
            if now is None or len(now) != len(before) or not all(map(torch.equal, now, before)):
                memory.fingerprint = None
        return memory.fingerprint is None

    def _is_whole(self, tensor: torch.Tensor) -> bool:
        memory = self._known.get(tensor.untyped_storage()) if _is_followed(tensor) else None
        return memory is not None and tensor.nbytes >= memory.nbytes

    def _take_fingerprint(self, storage: torch.UntypedStorage) -> _Fingerprint | None:
        self._fingerprints += 1
        self._escaped |= self._fingerprints > _MOST_FINGERPRINTS
        return None if self._escaped else _fingerprint(storage)


def _fingerprint(storage: torch.UntypedStorage) -> _Fingerprint:
    """Sums of its words, column by column, then the bytes that fill no row."""
    memory = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    rows = 0 if storage.data_ptr() % 8 else len(memory) // (8 * _COLUMNS)
    fingerprint: _Fingerprint
    if rows:
        rows -= 1 - rows % 2  # an even number of changed sign bits would cancel
        summed = rows * 8 * _COLUMNS
        sums = memory[:summed].view(torch.int64).view(rows, _COLUMNS).sum(dim=0)
        fingerprint = sums, memory[summed:].clone()
    else:
        fingerprint = (memory.clone(),)
    if memory.is_cuda:  # own code may write this memory next from a stream of its own
        torch.cuda.current_stream().synchronize()
    return fingerprint


def _is_plain(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return plain and tensor.layout == torch.strided and not tensor.is_meta


def _is_followed(tensor: torch.Tensor) -> bool:
    return _is_plain(tensor) and tensor.numel() > 0


@cache
def _moves_values(operator: OpOverload) -> bool:
    if name_of(operator) == "lift_fresh":  # a view by its schema, but how constants are made
        return True
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return not is_view and kind_of(operator) != "custom" and name_of(operator) != "record_stream"


def _ignores_values(operator: OpOverload, args: Sequence[Any]) -> bool:
    name = name_of(operator)
    if name == "mul":
        return any(isinstance(factor, int | float) and factor == 0 for factor in args)
    return name == "lift_fresh" or name.endswith("_like") or name.startswith("new_")


@cache
def _written(operator: OpOverload) -> tuple[str, ...]:
    """Batch norm's schema does not own up to its running statistics."""
    return tuple(
        argument.name
        for argument in operator._schema.arguments
        if argument.is_write or argument.name.startswith("running_")
    )


@cache
def _overwritten(operator: OpOverload) -> tuple[str, ...]:
    outs = tuple(argument.name for argument in operator._schema.arguments if argument.is_out)
    return ("self", *outs) if name_of(operator) in _OVERWRITING else outs
