"""Deciding whether one call's outputs are right, and keeping the tally."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from kettle.judge.context import Context
from kettle.judge.correctness.compare import Bounds, Errors, Expected
from kettle.judge.correctness.diagnosis import diagnose
from kettle.judge.draws import Draw
from kettle.judge.failure import JobFailed
from kettle.judge.workers.reference import Reference
from kettle.records.result import Accuracy
from kettle.wire.tree import Values, tensor_nodes

_UNSTABLE_SHARE = 0.1
_FEW_ELEMENTS = 8


class WrongOutput(JobFailed):
    def __init__(self, message: str, wrong_share: float) -> None:
        super().__init__("incorrect", "wrong_output", message)
        self.wrong_share = wrong_share


@dataclass
class Tally:
    trials_run: int = 0
    trials_passed: int = 0
    non_finite: int = 0
    forgiven: int = 0
    # On the problem's own inputs: the solution's errors, and the reference's.
    own_inputs: list[tuple[Errors, Errors]] = field(default_factory=list)
    classic_pass: bool | None = None
    inputs: dict[tuple[str, ...], None] = field(default_factory=dict)  # an ordered set

    def note_classic(self, passed: bool) -> None:
        self.classic_pass = passed and self.classic_pass is not False

    def forget_last_trial(self) -> None:
        self.trials_run -= 1
        if not self.trials_run:
            self.own_inputs, self.classic_pass, self.non_finite = [], None, 0

    def accuracy(self) -> Accuracy | None:
        if not self.trials_run:
            return None
        pairs = self.own_inputs
        return Accuracy(
            trials_passed=self.trials_passed,
            trials_run=self.trials_run,
            max_abs_error=_largest([errors.max_abs for errors, _ in pairs]),
            mean_abs_error=_largest([errors.mean_abs for errors, _ in pairs]),
            max_rel_error=_largest([errors.worst for errors, _ in pairs]),
            reference_max_rel_error=_largest([own.worst for _, own in pairs]),
            non_finite_mismatches=self.non_finite,
            forgiven_elements=self.forgiven,
        )


@dataclass(frozen=True)
class Checker:
    context: Context
    reference: Reference
    tolerances: Bounds
    tally: Tally
    _usual_scales: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))

    def expect(
        self, outputs: Values, truth: Sequence[torch.Tensor] | None, *, usual: bool
    ) -> list[Expected]:
        """Takes `truth` over, and may change it. `usual` inputs are not shifted or scaled."""
        truths: Sequence[torch.Tensor | None] = truth or ()
        if [t.shape for t in truth or ()] != [t.shape for t in outputs.tensors]:
            self.context.flags.add("no_fp64_truth")
            truths = [None] * len(outputs.tensors)
        pairs = enumerate(zip(outputs.tensors, truths, strict=True))
        return [self._expected(index, *pair, usual=usual) for index, pair in pairs]

    def _expected(
        self, index: int, reference: torch.Tensor, truth: torch.Tensor | None, *, usual: bool
    ) -> Expected:
        if not usual or reference.numel() > _FEW_ELEMENTS:
            return Expected(reference, truth, self.tolerances)
        # A lone sum is now and then near zero by chance, which says nothing of its terms.
        earlier = self._usual_scales[index]
        expected = Expected(reference, truth, self.tolerances, statistics.median(earlier or [0]))
        earlier.append(expected.own_scale)
        return expected

    def check(
        self,
        draw: Draw,
        random_seed: int | None,
        expected: Sequence[Expected],
        actual: Values,
        *,
        own_inputs: bool = False,
    ) -> None:
        """Raises `WrongOutput`, after forgiving what any honest reordering could change."""
        sensitivities: Sequence[torch.Tensor] | None = None
        for index, path in enumerate(tensor_nodes(actual.tree)):
            wanted, given = expected[index], actual.tensors[index]
            errors = wanted.measure(given)
            self.tally.forgiven += wanted.count_unjudged(given)
            if own_inputs:
                self.tally.own_inputs.append((errors, wanted.own_errors))
            if wanted.accepts(errors):
                continue
            sensitivities = sensitivities or self.reference.sensitivities(draw, random_seed) or ()
            sensitivity = (
                sensitivities[index]
                if sensitivities and sensitivities[index].shape == given.shape
                else None
            )
            if sensitivity is not None:
                errors = wanted.measure(given, sensitivity)
            if sensitivity is not None and wanted.accepts(errors):
                forgiven = wanted.count_forgiven(given, sensitivity)
                self.tally.forgiven += forgiven
                if own_inputs and forgiven > _UNSTABLE_SHARE * given.numel():
                    self.context.flags.add("unstable_problem")
                continue
            self.tally.non_finite += errors.non_finite
            mismatch = diagnose(wanted, given, sensitivity, errors)
            shapes = ", ".join(str(tuple(t.shape)) for t in draw.inputs.tensors[:6])
            message = (
                f"output{path} is wrong on {draw.label}, with shapes {shapes}. {mismatch.text}"
            )
            raise WrongOutput(message, mismatch.wrong_share)

    def check_quickly(
        self, draw: Draw, random_seed: int | None, outputs: Values, actual: Values
    ) -> None:
        """Against the same-precision reference, turning to fp64 only on a miss."""
        for index, given in enumerate(actual.tensors):
            wanted = self._expected(index, outputs.tensors[index], None, usual=True)
            if not wanted.accepts(wanted.measure(given)):
                kept = Values(outputs.tree, [tensor.clone() for tensor in outputs.tensors])
                truth = self.reference.truth(draw, random_seed, of_last_call=True)
                expected = self.expect(kept, truth, usual=True)
                self.check(draw, random_seed, expected, actual)
                return


def _largest(values: list[float]) -> float | None:
    return max(values) if values and math.isfinite(max(values)) else None
