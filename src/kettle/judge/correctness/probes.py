"""Further runs of the reference for an output in doubt, and the checks that need them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kettle.judge.correctness.compare import Expected
from kettle.judge.correctness.diagnosis import Mismatch
from kettle.judge.correctness.rounding import find_bias
from kettle.judge.correctness.small_rows import SmallRows
from kettle.judge.correctness.written_part import WrittenPart
from kettle.judge.draws import Draw, levelled
from kettle.judge.workers.reference import Reference
from kettle.wire.replies import Origin
from kettle.wire.tree import tensor_nodes


@dataclass
class Probes:
    """On the draw of the last call. Each is made only when it is asked for."""

    reference: Reference
    draw: Draw
    random_seed: int | None
    _sensitivities: Sequence[torch.Tensor] | None = None  # valid until the next request
    _thorough: bool = False

    def sensitivity(
        self, index: int, like: torch.Tensor, *, thorough: bool = False
    ) -> torch.Tensor | None:
        if self._sensitivities is None or thorough > self._thorough:
            found = self.reference.sensitivities(self.draw, self.random_seed, thorough=thorough)
            self._sensitivities, self._thorough = found or (), thorough
        return _matching(self._sensitivities, index, like)

    def levelled_truth(self, index: int, like: torch.Tensor) -> torch.Tensor | None:
        self._sensitivities = None
        truth = self.reference.truth(levelled(self.draw), self.random_seed, of_last_call=True)
        return _matching(truth or (), index, like)


def look_closer(
    wanted: Expected, given: torch.Tensor, index: int, probes: Probes, origin: Origin
) -> Mismatch | None:
    """For faults that stay within the bounds of the output as a whole."""
    has_fp8 = any(name.startswith("float8") for name in origin.float_types)
    if has_fp8 and (text := find_bias(wanted, given)):
        return Mismatch(0, text)
    if given.dim() < 2:
        return None
    rows = SmallRows(wanted)
    if not rows.find_wrong(given):
        return None
    truth = probes.levelled_truth(index, given)
    if (sensitivity := probes.sensitivity(index, given, thorough=wanted.jumps)) is None:
        return None
    rows.keep_those_with_small_inputs(truth, sensitivity)
    text = rows.find_wrong(given, sensitivity)
    return Mismatch(0, text) if text else None


def look_at_written_part(
    wanted: Expected, given: torch.Tensor, index: int, probes: Probes, path: str
) -> Mismatch | None:
    inputs = probes.draw.inputs
    before = dict(
        zip((f"inputs{p}" for p in tensor_nodes(inputs.tree)), inputs.tensors, strict=True)
    )
    part = WrittenPart.of(wanted, before[path]) if path in before else None
    if part is None or not part.find_wrong(given):
        return None
    if (sensitivity := probes.sensitivity(index, given, thorough=wanted.jumps)) is None:
        return None
    text = part.find_wrong(given, sensitivity)
    return Mismatch(0, text) if text else None


def _matching(
    tensors: Sequence[torch.Tensor], index: int, like: torch.Tensor
) -> torch.Tensor | None:
    return tensors[index] if index < len(tensors) and tensors[index].shape == like.shape else None
