"""The problem's own uninitialised memory, which must neither decide a verdict nor be compared."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import torch

from kettle.wire import protocol
from kettle.wire.calls import upstream_of
from kettle.wire.protocol import POISON_BYTE
from kettle.wire.tree import Values
from kettle.worker.layouts import without_repeats
from kettle.worker.memory.filling import Filling, bytes_of
from kettle.worker.programs.program import Program, seed_generators
from kettle.worker.reference.kinks import Subgradients


class Unwritten:
    def __init__(self, source: str) -> None:
        self._allocates = "empty" in source  # the others need not pay for a dispatch mode
        self._drawn_empty: list[torch.Tensor] = []
        self.blank_inputs: tuple[int, ...] = ()  # of the last draw

    def zeroed(self) -> AbstractContextManager[object]:
        """Zeros are what a problem that forgets to initialise has been getting from new pages."""
        return Filling(0) if self._allocates else contextlib.nullcontext()

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        self._drawn_empty = []
        with Filling(0, self._drawn_empty) if self._allocates else contextlib.nullcontext():
            yield

    def poison_blanks(self, drawn: Sequence[torch.Tensor], slots: Sequence[torch.Tensor]) -> None:
        """An input that is straight from `torch.empty` is a buffer for a result."""
        empty = {t.untyped_storage().data_ptr() for t in self._drawn_empty}
        self._drawn_empty = []
        self.blank_inputs = tuple(
            index
            for index, tensor in enumerate(drawn if empty else ())
            if tensor.untyped_storage().data_ptr() in empty
            and tensor.dtype != torch.bool  # a copy would turn the poison into 1
            and not (tensor._version or bytes_of(tensor).any())
        )
        for index in self.blank_inputs:
            slots[index].view(-1).view(torch.uint8).fill_(POISON_BYTE)

    def rerun(
        self, spare: Program, inputs: Values, request: protocol.Rerun, device: torch.device
    ) -> Values:
        if not request.poisoned:
            for index, tensor in enumerate(inputs.tensors):
                if index in self.blank_inputs:
                    without_repeats(tensor).zero_()
        seed_generators(request.random_seed, device)
        call = spare.bind(inputs)
        plan = upstream_of(inputs.tree)
        ties = Subgradients(rule=plan.ties) if plan and plan.ties else contextlib.nullcontext()
        with Filling(POISON_BYTE if request.poisoned else 0), ties:
            return spare.collect(call, call())
