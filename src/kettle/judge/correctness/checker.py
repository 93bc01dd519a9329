"""Deciding whether one call's outputs are right, and keeping the score."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from kettle.judge.context import JobContext, Notes, Seeds
from kettle.judge.correctness.compare import Errors, Expected, min_tolerances
from kettle.judge.correctness.diagnosis import diagnose
from kettle.judge.draws import OWN_INPUTS, Draw
from kettle.judge.workers.reference import Reference
from kettle.records.job import Settings
from kettle.records.job_record import JobFailed
from kettle.records.result import Accuracy
from kettle.wire.calls import name_at
from kettle.wire.protocol import Surveyed
from kettle.wire.tree import Values, tensor_nodes

_UNSTABLE_SHARE = 0.1
_FEW_ELEMENTS = 8


class WrongOutput(JobFailed):
    def __init__(self, message: str, wrong_share: float) -> None:
        super().__init__("incorrect", "wrong_output", message)
        self.wrong_share = wrong_share


@dataclass
class Scorecard:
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


@dataclass
class Checker:
    """A surveyed reference. The trials and the benchmark both hold calls against it."""

    reference: Reference
    survey: Surveyed
    settings: Settings
    seeds: Seeds
    notes: Notes
    scorecard: Scorecard
    _calls: int = 0
    _usual_scales: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))

    def next_random_seed(self) -> int | None:
        self._calls += 1
        return self.seeds.derive("random", self._calls) if self.survey.random else None

    def expect(
        self, outputs: Values, truth: Sequence[torch.Tensor] | None, *, usual: bool
    ) -> list[Expected]:
        """Takes `truth` over, and may change it. `usual` inputs are not shifted or scaled."""
        truths: Sequence[torch.Tensor | None] = truth or ()
        if [t.shape for t in truth or ()] != [t.shape for t in outputs.tensors]:
            self.notes.flags.add("no_fp64_truth")
            truths = [None] * len(outputs.tensors)
        pairs = enumerate(zip(outputs.tensors, truths, strict=True))
        return [self._expected(index, *pair, usual=usual) for index, pair in pairs]

    def _expected(
        self, index: int, reference: torch.Tensor, truth: torch.Tensor | None, *, usual: bool
    ) -> Expected:
        tolerances = min_tolerances(self.survey.float_types, self.settings.precision)
        if not usual or reference.numel() > _FEW_ELEMENTS:
            return Expected(reference, truth, tolerances)
        # A lone sum is now and then near zero by chance, which says nothing of its terms.
        earlier = self._usual_scales[index]
        expected = Expected(reference, truth, tolerances, statistics.median(earlier or [0]))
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
            self.scorecard.forgiven += wanted.count_unjudged(given)
            if own_inputs:
                self.scorecard.own_inputs.append((errors, wanted.own_errors))
            if wanted.accepts(errors):
                continue
            sensitivities = sensitivities or self.reference.sensitivities(draw, random_seed) or ()
            sensitivity = None
            if sensitivities and sensitivities[index].shape == given.shape:
                sensitivity = sensitivities[index]
                errors = wanted.measure(given, sensitivity)
            if sensitivity is not None and wanted.accepts(errors):
                forgiven = wanted.count_forgiven(given, sensitivity)
                self.scorecard.forgiven += forgiven
                if own_inputs and forgiven > _UNSTABLE_SHARE * given.numel():
                    self.notes.flags.add("unstable_problem")
                continue
            self.scorecard.non_finite += errors.non_finite
            mismatch = diagnose(wanted, given, sensitivity, errors)
            shapes = ", ".join(str(tuple(t.shape)) for t in draw.inputs.tensors[:6])
            message = (
                f"{name_at(path)} is wrong on {draw.label}, with shapes {shapes}. {mismatch.text}"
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


def survey_reference(context: JobContext, reference: Reference, scorecard: Scorecard) -> Checker:
    """Construct the reference and see what it does, which needs no solution yet."""
    reference.construct_first()
    draw = reference.draw(OWN_INPUTS, "surveyed")
    survey = reference.survey(draw)
    if survey.evaluating:
        reference.use_eval_mode()
    elif survey.dropout:
        context.notes.flags.add("eval_mode")
        reference.use_eval_mode()
        survey = reference.survey(draw)
    if survey.random:
        context.notes.flags.add("random_forward")
    return Checker(reference, survey, context.settings, context.seeds, context.notes, scorecard)


def _largest(values: list[float]) -> float | None:
    return max(values) if values and math.isfinite(max(values)) else None
