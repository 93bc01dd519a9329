"""Deciding whether one call's outputs are right, and keeping the score."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from kettle.judge.context import JobContext, Notes, Seeds
from kettle.judge.correctness.compare import Errors, Expected, min_tolerances
from kettle.judge.correctness.diagnosis import Mismatch, diagnose
from kettle.judge.correctness.format_rule import check_rule, combined
from kettle.judge.correctness.gradients import forward_only, require_differentiable
from kettle.judge.correctness.open_answers import complaint_about, follow_choices
from kettle.judge.correctness.probes import Probes, look_at_written_part, look_closer
from kettle.judge.correctness.tie_shares import find_lost_share
from kettle.judge.draws import MANY_TIES, OWN_INPUTS, Draw
from kettle.judge.workers.reference import Reference
from kettle.records.formats import RuleCheck
from kettle.records.job import Settings
from kettle.records.job_record import JobFailed
from kettle.records.result import Accuracy
from kettle.wire.calls import is_gradient, is_output, name_at
from kettle.wire.elements import identical
from kettle.wire.replies import Origin, Surveyed
from kettle.wire.tree import Values, tensor_nodes

_UNSTABLE_SHARE = 0.1
_FEW_ELEMENTS = 8
_MOST_FLIPPED_SHARE = 0.25


class DrawDropped(Exception):
    """The reference itself fails on this draw, so it says nothing of the solution."""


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
    format_checks: dict[str, RuleCheck] = field(default_factory=dict)  # by workload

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
        pairs = enumerate(zip(tensor_nodes(outputs.tree), truths, strict=True))
        return [self._expected(outputs, index, path, t, usual=usual) for index, (path, t) in pairs]

    def expect_without_truth(self, outputs: Values) -> list[Expected]:
        """For varied inputs."""
        paths = enumerate(tensor_nodes(outputs.tree))
        return [self._expected(outputs, index, path, None, usual=False) for index, path in paths]

    def note_format_rule(self, draw: Draw, expected: Values, actual: Values) -> None:
        ties_open, checks = self.survey.ordered_by_ties, self.scorecard.format_checks
        if check := check_rule(self.reference, draw, expected, actual, ties_open=ties_open):
            name = str(self.reference.workload.name)
            checks[name] = combined([checks.get(name, check), check])

    def _origin(self, outputs: Values, index: int) -> Origin:
        if len(self.survey.origins) == len(outputs.tensors):
            return self.survey.origins[index]
        return Origin(float_types=self.survey.float_types)

    def _expected(
        self, outputs: Values, index: int, path: str, truth: torch.Tensor | None, *, usual: bool
    ) -> Expected:
        reference, origin = outputs.tensors[index], self._origin(outputs, index)
        tolerances = min_tolerances(origin.float_types, self.settings.precision)
        usual_scale = statistics.median(self._usual_scales[index] or [0])
        # A lone sum is now and then near zero by chance, which says nothing of its terms.
        is_lone = usual and reference.numel() <= _FEW_ELEMENTS
        expected = Expected(
            reference,
            truth,
            tolerances,
            usual_scale if is_lone else 0,
            jumps=origin.jumps,
            is_gradient=is_gradient(path),
            usual_scale=usual_scale,
        )
        if usual:
            self.note_usual_scale(index, expected)
        return expected

    def note_usual_scale(self, index: int, expected: Expected) -> None:
        if expected.own_scale or not expected.is_gradient:  # a frozen one is all zeros
            self._usual_scales[index].append(expected.own_scale)

    def check(
        self,
        draw: Draw,
        random_seed: int | None,
        expected: Sequence[Expected],
        actual: Values,
        *,
        own_inputs: bool = False,
    ) -> None:
        """Raises `WrongOutput`, unless some valid choice among ties gives this answer."""
        if self.survey.has_check:
            self._ask_the_problem(draw, random_seed, actual)
        if fault := find_lost_share(
            self.reference, self.survey, draw, random_seed, expected, actual
        ):
            raise WrongOutput(fault, wrong_share=0)
        hold_to = partial(self._hold_to, draw, random_seed, actual=actual, own_inputs=own_inputs)
        pairs = ((expected[index], actual.tensors[index]) for index, _ in self._compared(actual))
        if not self.survey.ordered_by_ties or all(e.accepts(e.measure(t)) for e, t in pairs):
            hold_to(expected)
            return
        score = self.scorecard
        before = score.non_finite, score.forgiven, list(score.own_inputs)
        for searched in (False, True):  # most misses that the usual choices leave are forgiven
            if (followed := follow_choices(self.reference, draw, random_seed, actual)) is None:
                hold_to(expected)
                return
            truth = self.reference.truth(draw, random_seed, of_last_call=True)
            try:
                hold_to(self.expect(followed.outputs, truth, usual=draw.variation is None))
                return
            except WrongOutput as wrong:
                # Ties that are kettle's own doing fail only a choice that is certainly invalid.
                if followed.certain or (searched and draw.label != MANY_TIES):
                    raise WrongOutput(f"{wrong}{followed.advice}", wrong.wrong_share) from wrong
            score.non_finite, score.forgiven, score.own_inputs[:] = before

    def passes_whatever_the_truth(
        self, draw: Draw, random_seed: int | None, expected: Sequence[Expected], actual: Values
    ) -> bool:
        """Raises `WrongOutput` only where the problem's own check fails."""
        if not all(expected[i].is_near(actual.tensors[i]) for i, _ in self._compared(actual)):
            return False
        if self.survey.has_check:
            self._ask_the_problem(draw, random_seed, actual)
        return True

    def _compared(self, actual: Values) -> list[tuple[int, str]]:
        """The index and path of each tensor. A problem's own check stands in for the outputs."""
        paths = enumerate(tensor_nodes(actual.tree))
        return [(i, path) for i, path in paths if not (self.survey.has_check and is_output(path))]

    def _ask_the_problem(self, draw: Draw, random_seed: int | None, actual: Values) -> None:
        if complaint := complaint_about(self.reference, draw, random_seed, actual):
            message = f"The problem's `check` fails the output on {draw.label}: {complaint}"
            raise WrongOutput(message, wrong_share=1)

    def _hold_to(
        self,
        draw: Draw,
        random_seed: int | None,
        expected: Sequence[Expected],
        actual: Values,
        *,
        own_inputs: bool,
    ) -> None:
        """Raises `WrongOutput`, after forgiving what any honest reordering could change."""
        probes = Probes(self.reference, draw, random_seed)
        for index, path in self._compared(actual):
            wanted, given = expected[index], actual.tensors[index]
            mismatch = self._compare(wanted, given, index, probes, own_inputs=own_inputs)
            if not mismatch and draw.variation is None and wanted.has_truth:
                mismatch = look_closer(wanted, given, index, probes, self._origin(actual, index))
                if not self.survey.ordered_by_ties:  # another choice would write elsewhere
                    mismatch = mismatch or look_at_written_part(wanted, given, index, probes, path)
            if mismatch:
                inputs = forward_only(draw).inputs.tensors
                shapes = ", ".join(str(tuple(tensor.shape)) for tensor in inputs[:6])
                where = f"{name_at(path)} is wrong on {draw.label}, with shapes {shapes}."
                message = f"{where} {mismatch.text} {draw.suspect}".rstrip()
                raise WrongOutput(message, mismatch.wrong_share)

    def _compare(
        self,
        wanted: Expected,
        given: torch.Tensor,
        index: int,
        probes: Probes,
        *,
        own_inputs: bool,
    ) -> Mismatch | None:
        errors = wanted.measure(given)
        self.scorecard.forgiven += wanted.count_unjudged(given)
        if own_inputs:
            self.scorecard.own_inputs.append((errors, wanted.own_errors))
        if wanted.accepts(errors):
            return None
        for thorough in (False, True):
            if (sensitivity := probes.sensitivity(index, given, thorough=thorough)) is not None:
                errors = wanted.measure(given, sensitivity)
                if wanted.accepts(errors):
                    forgiven = wanted.count_forgiven(given, sensitivity)
                    self.scorecard.forgiven += forgiven
                    if own_inputs and forgiven > _UNSTABLE_SHARE * given.numel():
                        self.notes.flags.add("unstable_problem")
                    return None
            mismatch = diagnose(wanted, given, sensitivity, errors)
            may_be_flips = wanted.jumps and not wanted.exact and not errors.non_finite
            if wanted.is_gradient:  # one flip reaches all of it, and it may be nothing but noise
                if not (may_be_flips or wanted.own_errors.rms > wanted.tolerances.rms):
                    break
            elif not may_be_flips or mismatch.wrong_share > _MOST_FLIPPED_SHARE:
                break
        self.scorecard.non_finite += errors.non_finite
        return mismatch

    def check_quickly(
        self, draw: Draw, random_seed: int | None, outputs: Values, actual: Values
    ) -> None:
        """Against the same-precision reference, turning to fp64 only on a miss."""
        for index, path in self._compared(actual):
            given = actual.tensors[index]
            if identical(given, outputs.tensors[index]):  # one pass, where measuring takes twenty
                continue
            wanted = self._expected(outputs, index, path, None, usual=True)
            if not wanted.accepts(wanted.measure(given)):
                kept = Values(outputs.tree, [tensor.clone() for tensor in outputs.tensors])
                truth = self.reference.truth(draw, random_seed, of_last_call=True)
                expected = self.expect(kept, truth, usual=True)
                self.check(draw, random_seed, expected, actual)
                return
        if self.survey.has_check:  # last, as the request overwrites `outputs`
            self._ask_the_problem(draw, random_seed, actual)


def survey_reference(context: JobContext, reference: Reference, scorecard: Scorecard) -> Checker:
    """Construct the reference and see what it does, which needs no solution yet."""
    reference.construct_first()
    draw = reference.draw(OWN_INPUTS, "surveyed")
    survey = reference.survey(draw)
    require_differentiable(draw)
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
