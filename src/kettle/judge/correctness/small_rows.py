"""Rows that are far smaller than the rest of their output, and so hide within its tolerance."""

import math
from collections.abc import Iterator

import torch

from kettle.judge.correctness.compare import Expected, computable, real
from kettle.judge.correctness.diagnosis import index_in
from kettle.wire.elements import bits

_SHORTEST = 9  # fewer elements are now and then all small by chance
_SMALL = 1 / 16
_LEAST_GROWTH = 3
_MOST_CONDITION = 8  # against the other rows'
_BATCH_ELEMENTS = 2**24


class SmallRows:
    """A row is the last axis, or as many of the last axes as it takes to be long enough."""

    def __init__(self, expected: Expected) -> None:
        self._expected, shape = expected, expected.target.shape
        axes = (a for a in range(len(shape) - 1, 0, -1) if shape[a:].numel() >= _SHORTEST)
        self._width = shape[next(axes, 0) :].numel() or 1
        self._sizes = self._sizes_of(expected.target)
        self._small = (self._sizes > 0) & (self._sizes < _SMALL * expected.scale)

    def keep_those_with_small_inputs(
        self, levelled: torch.Tensor | None, sensitivity: torch.Tensor
    ) -> None:
        """They grow once the small inputs are raised, and rounding moves them no more than others.

        A row that is small by cancellation, or in the tail of an exponential, fails one of the two.
        """
        conditions = self._sizes_of(self._spread(sensitivity)) / self._sizes
        usual = conditions[~self._small].nanmedian()
        if levelled is not None:  # or NaN: raised inputs may be no longer positive definite, say
            self._small &= ~(self._sizes_of(real(levelled)) <= _LEAST_GROWTH * self._sizes)
        self._small &= conditions <= _MOST_CONDITION * usual

    def find_wrong(
        self, actual: torch.Tensor, sensitivity: torch.Tensor | None = None
    ) -> str | None:
        whole = self._expected
        for rows, scales in self._batches():
            reference, target, given = (
                self._take(tensor, rows) / scales
                for tensor in (whole.reference, whole.target, real(actual))
            )
            moved = None
            if sensitivity is not None:
                moved = self._take(self._spread(sensitivity), rows) / scales
            part = Expected(reference, target, whole.tolerances, 1, jumps=whole.jumps)
            if not part.accepts(part.measure(given, moved)):
                errors = torch.cat([p.distance / p.size for p in part.pieces(given, moved)])
                row, column = divmod(int(errors.argmax()), self._width)
                return self._describe(real(actual), int(rows[row]), column)
        return None

    def _describe(self, actual: torch.Tensor, row: int, column: int) -> str:
        target = self._expected.target
        index = index_in(target.shape, row * self._width + column)
        got, want = (tensor[tuple(index)].item() for tensor in (actual, target))
        share = float(self._sizes[row]) / self._expected.scale
        return (
            f"A row with small inputs, {share:.1e} times the size of the rest, is wrong at its own "
            f"scale. At {index}: got {got:.7g}, expected {want:.7g}. Look for an absolute "
            "threshold or epsilon, an underflow, or a scale that rows share."
        )

    def _batches(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        found = self._small.nonzero().flatten()
        for rows in found.split(max(_BATCH_ELEMENTS // self._width, 1)) if len(found) else ():
            yield rows, self._sizes[rows, None].clamp_min(self._expected.smallest_normal)

    def _take(self, tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        taken = bits(tensor).reshape(-1, self._width)[rows].view(tensor.dtype)
        return taken.to(self._sizes.dtype)

    def _sizes_of(self, tensor: torch.Tensor) -> torch.Tensor:
        norms: torch.Tensor = torch.linalg.vector_norm(
            computable(tensor).reshape(-1, self._width), dim=1
        )
        return norms / math.sqrt(self._width)

    def _spread(self, sensitivity: torch.Tensor) -> torch.Tensor:
        """A complex element has one sensitivity for both its parts."""
        if sensitivity.shape == self._expected.target.shape:
            return sensitivity
        return torch.stack([sensitivity, sensitivity], dim=-1)
