"""The few elements that a call writes to a large input, whose other elements would hide errors."""

import torch

from kettle.judge.correctness.compare import Expected
from kettle.wire.elements import bits

_FEWEST = 32  # fewer elements are now and then all small by chance
_MOST_SHARE = 0.25
_MOST = 2**24  # their indices take memory


class WrittenPart:
    """Judged as if it were an output of its own."""

    def __init__(self, whole: Expected, written: torch.Tensor) -> None:
        self._written = written
        reference, truth = self._take(whole.reference), self._take(whole.target)
        self._expected = Expected(reference, truth, whole.tolerances, jumps=whole.jumps)

    @classmethod
    def of(cls, whole: Expected, before: torch.Tensor) -> "WrittenPart | None":
        after = whole.reference
        if (before.shape, before.dtype, before.device) != (after.shape, after.dtype, after.device):
            return None
        written = bits(before) != bits(after)
        most = min(_MOST_SHARE * written.numel(), _MOST)
        return cls(whole, written) if _FEWEST <= int(written.count_nonzero()) <= most else None

    def find_wrong(
        self, actual: torch.Tensor, sensitivity: torch.Tensor | None = None
    ) -> str | None:
        part = self._expected
        moved = None if sensitivity is None else self._take(sensitivity)
        if part.accepts(errors := part.measure(self._take(actual), moved)):
            return None
        return (
            f"The {part.target.numel():,} elements that the call writes are wrong at their own "
            f"scale. Relative error: RMS {errors.rms:.1e} (allowed {part.bounds.rms:.1e}), worst "
            f"{errors.worst:.1e} (allowed {part.bounds.worst:.1e})."
        )

    def _take(self, tensor: torch.Tensor) -> torch.Tensor:
        return bits(tensor)[self._written].view(tensor.dtype)
