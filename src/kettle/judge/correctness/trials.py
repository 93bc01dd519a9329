"""The correctness trials at one size: own inputs, other shapes, changed weights, varied values."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

from kettle.judge.correctness import degeneracy, effects, gradients, rules
from kettle.judge.correctness.answers import Answers
from kettle.judge.correctness.checker import Checker, DrawDropped, WrongOutput
from kettle.judge.correctness.classic import CLASSIC_TRIALS, all_close, passes_allclose
from kettle.judge.correctness.degeneracy import Sketch
from kettle.judge.correctness.extremes import Extremes
from kettle.judge.correctness.overruns import check_overruns
from kettle.judge.draws import OWN_INPUTS, Draw, variations
from kettle.judge.recipe import Recipe
from kettle.judge.workers.side import Side
from kettle.records.job_record import JobFailed
from kettle.wire.calls import (
    effect_names,
    is_gradient,
    name_at,
    returned_part,
    returned_tree,
    upstream_of,
)
from kettle.wire.protocol import VariedInit
from kettle.wire.replies import Called, Trace
from kettle.wire.tree import OpaqueNode, Values, leaves

_OTHER_SHAPES = 3
_SHAPE_ATTEMPTS = 12
_MOSTLY_WRONG = 0.5


class Trials:
    def __init__(self, checker: Checker, solution: Side) -> None:
        self._checker, self._solution = checker, solution
        self._reference, self._scorecard = checker.reference, checker.scorecard
        self._answers = Answers(checker)
        self._sketches: list[list[Sketch]] = []
        self.traces: list[Trace] = []
        self._non_finite = 0
        self._unmatched: tuple[str, ...] = ()
        self._copies_state, self._copy_differed = True, False
        self._follows_loads = False

    def _set_up(self) -> None:
        self._solution.construct(self._reference.recipe)
        if self._copies_state and (state := self._reference.state()).tensors:
            loaded = self._solution.load_state(state)
            self._unmatched, self._copy_differed = loaded.unmatched, loaded.differed

    def run_first(self) -> list[Trace]:
        """Two calls at the nominal shape. The second is the steady one, on the surveyed draw."""
        self._set_up()
        with self._finishing_classic():
            try:
                first = self._own_trial("first")
            except WrongOutput as wrong:
                first = self._try_without_copying(wrong)
            return [first, self._own_trial("surveyed")]

    def _try_without_copying(self, wrong: WrongOutput) -> Trace:
        """The copy may have overwritten weights that the constructor had transposed or folded."""
        if self._copy_differed:
            self._copies_state = False
            self._scorecard.forget_last_trial()
            self._reference.construct(self._reference.recipe)
            self._set_up()
            with contextlib.suppress(WrongOutput):
                return self._own_trial("first")
        if self._unmatched and wrong.wrong_share > _MOSTLY_WRONG:
            raise self._weights_unmatched(wrong) from wrong
        raise wrong

    def run_rest(self) -> None:
        with self._finishing_classic():
            self._try_other_shapes()
        self._try_changed_parameters()
        self._checker.notes.flags.update(degeneracy.flags_for(*self._sketches[-2:]))
        seed = self._checker.seeds.derive("variations")
        base, survey = self._reference.draw(OWN_INPUTS, "varied"), self._checker.survey
        for draw in variations(base, survey, seed):
            with contextlib.suppress(DrawDropped):
                self._extreme_trial(draw, math.inf)
        for draw in gradients.other_uses(base, self._reference, survey):
            with contextlib.suppress(DrawDropped):
                self._trial(draw, droppable=True)
        extremes = Extremes(self._checker, self._solution, self._extreme_trial, self._set_up)
        if self._follows_loads:
            extremes.try_large_weights(base)
        else:
            extremes.try_large_gains(base)
        extremes.try_beyond_sentinels(base)

    def _extreme_trial(self, draw: Draw, most_own_error: float) -> None:
        try:
            self._trial(draw, droppable=True, most_own_error=most_own_error)
        except DrawDropped:
            if upstream_of(draw.inputs.tree) is None:
                raise
            forward = gradients.without_gradients(draw)  # only backward may have overflowed
            self._trial(forward, droppable=True, most_own_error=most_own_error)

    @contextlib.contextmanager
    def _finishing_classic(self) -> Iterator[None]:
        """KernelBench would go on where kettle has seen enough, and might still find a fault."""
        try:
            yield
        except JobFailed as failed:
            if failed.failure.verdict not in ("incorrect", "rejected"):
                self._scorecard.classic_pass = (
                    None if self._scorecard.classic_pass is None else False
                )
                raise
            precision = self._checker.settings.precision
            for trial in range(self._scorecard.trials_run, CLASSIC_TRIALS):
                if self._scorecard.classic_pass:
                    draw = self._reference.draw(OWN_INPUTS, "classic", trial)
                    seed = self._checker.next_random_seed()
                    passed = passes_allclose(self._reference, self._solution, draw, seed, precision)
                    self._scorecard.note_classic(passed)
            raise

    def _try_other_shapes(self) -> None:
        done = 0
        for attempt in range(_SHAPE_ATTEMPTS):
            try:
                with self._dropping_reference_failures(True):
                    draw = self._reference.draw(OWN_INPUTS, "shape", attempt, nominal=False)
                self._trial(draw, own=True, droppable=True)
            except DrawDropped:
                self._checker.notes.flags.add("shapes_redrawn")
                continue
            if (done := done + 1) == _OTHER_SHAPES:
                return
        for missing in range(done, _OTHER_SHAPES):
            self._own_trial(f"nominal {missing}")

    def _try_changed_parameters(self) -> None:
        """Following a later load is enough, and so is following another initialisation."""
        reference, seeds = self._reference, self._checker.seeds
        original = reference.recipe
        changed = reference.change_parameters(seeds.derive("changed weights"))
        if not changed.parameters:
            return
        try:
            self._solution.load_state(reference.state(), again=True)
            try:
                self._changed_trials()
                self._follows_loads = not self._unmatched
            except WrongOutput:
                self._scorecard.forget_last_trial()  # packing weights in __init__ is no failure
                seed = seeds.derive("other weights")
                self._try_initialised_otherwise(replace(original, seed=seed, varied=changed.init))
        except DrawDropped:
            self._checker.notes.flags.add("parameters_unchanged")
            reference.construct(original)
            self._set_up()
        except WrongOutput as wrong:
            if self._unmatched:
                raise self._weights_unmatched(wrong) from wrong
            if is_gradient(str(wrong)):  # the outputs, which come first, did follow them
                raise
            message = f"{_advice_on(changed.init)} {wrong}"
            raise JobFailed("incorrect", "parameters_ignored", message) from wrong

    def _try_initialised_otherwise(self, recipe: Recipe) -> None:
        self._reference.construct(recipe)
        self._set_up()
        try:
            self._changed_trials()
        except WrongOutput:
            # A norm that was folded into a weight did not show while its scale was 1.
            if not (self._copies_state and self._copy_differed):
                raise
            self._copies_state = False
            self._scorecard.forget_last_trial()
            self._try_initialised_otherwise(recipe)

    def _changed_trials(self) -> None:
        for key in ("changed", "changed again"):
            draw = self._reference.draw(f"{OWN_INPUTS} after changing the parameters", key)
            self._trial(draw, droppable=True, sketch=True)

    def _weights_unmatched(self, wrong: WrongOutput) -> JobFailed:
        message = (
            f"The reference's weights {', '.join(self._unmatched[:6])} have no partner in "
            "ModelNew, so the two may hold different weights. Keep their names and shapes, or "
            f"create them in the same order and the same way before you pack them. {wrong}"
        )
        return JobFailed("incorrect", "weights_unmatched", message)

    def _own_trial(self, key: str) -> Trace:
        return self._trial(self._reference.draw(OWN_INPUTS, key), own=True, sketch=True)

    def _trial(
        self,
        draw: Draw,
        *,
        own: bool = False,
        droppable: bool = False,
        sketch: bool = False,
        most_own_error: float = math.inf,
    ) -> Trace:
        self._checker.notes.progress(f"Checking {draw.label}")
        seed = self._checker.next_random_seed()
        effects.align_state(self._reference, self._solution)
        deferred = most_own_error == math.inf and self._answers.may_defer(draw)
        draw, expect, truth_may_follow = self._answers.prepare(draw, seed, deferred=deferred)
        wanted, outputs, masks = self._call_reference(
            draw, seed, droppable=droppable, truth_may_follow=truth_may_follow
        )
        expected = self._checker.expect_without_truth(outputs) if deferred else expect(outputs)
        non_finite = sum(output.non_finite for output in expected)
        if own:
            self._non_finite = max(self._non_finite, non_finite)
        elif non_finite > self._non_finite or any(
            output.own_errors.rms > most_own_error for output in expected if not output.is_gradient
        ):
            self._reference.rewind()
            raise DrawDropped

        self._scorecard.trials_run += 1
        self._solution.make_room(wanted.outputs)
        names, returned = effect_names(wanted.outputs), returned_part(outputs)
        called = self._solution.call(draw, "watched", random_seed=seed, effects=names)
        try:
            rules.check_structure(returned_tree(called.outputs), returned.tree, draw.label)
        except JobFailed:
            if own:
                self._scorecard.note_classic(False)
            raise
        if own:
            actual = effects.masked(self._solution.worker.view(returned.tree), outputs, masks)
            self._scorecard.note_classic(
                all_close(returned, actual, self._checker.settings.precision)
            )
            self._checker.note_format_rule(draw, returned, actual)
        check_overruns(called, draw.label)
        rules.check_side_effects(called, wanted, draw.inputs.tree, draw.label)
        actual = effects.comparable(self._solution, called, outputs, draw, masks)
        with effects.explaining(called, wanted.outputs, draw):
            if not deferred:
                self._checker.check(draw, seed, expected, actual, own_inputs=own)
            elif not self._checker.passes_whatever_the_truth(draw, seed, expected, actual):
                self._checker.check(draw, seed, expect(outputs), actual)
        self._scorecard.trials_passed += 1
        self._scorecard.inputs.setdefault(gradients.forward_only(draw).signature)
        if sketch:
            self._sketches.append([Sketch.of(expected[i]) for i in effects.telling(outputs.tree)])
        assert called.trace is not None
        self.traces.append(called.trace)
        return called.trace

    def _call_reference(
        self, draw: Draw, seed: int | None, *, droppable: bool, truth_may_follow: bool
    ) -> tuple[Called, Values, effects.Masks]:
        try:
            with self._dropping_reference_failures(droppable):
                wanted = self._reference.call(
                    draw, "plain", random_seed=seed, truth_may_follow=truth_may_follow
                )
        except DrawDropped:
            self._reference.rewind()
            raise
        for path, leaf in leaves(wanted.outputs):
            if isinstance(leaf, OpaqueNode):
                message = (
                    f"The reference's {name_at(path)} is a {leaf.type_name}, not a plain tensor."
                )
                raise JobFailed("problem_error", "unsupported_output", message)
        outputs = self._reference.worker.copy(wanted.outputs)
        if self._reference.may_leave_unwritten:
            return wanted, *effects.find_unwritten(self._reference, draw, seed, outputs)
        return wanted, outputs, ()

    @contextlib.contextmanager
    def _dropping_reference_failures(self, droppable: bool) -> Iterator[None]:
        try:
            yield
        except JobFailed as failed:
            if not droppable or failed.failure.verdict != "problem_error":
                raise
            self._reference.recover()
            raise DrawDropped from failed


def _advice_on(init: VariedInit) -> str:
    buffers = f" or its buffers ({', '.join(init.buffers[:6])})" if init.buffers else ""
    clones = " Layers that start as clones differ too." if init.copies else ""
    return (
        f"The output does not follow the module's parameters{buffers} once they differ from their "
        f"initial values: use each of them, even a scale of 1 or a bias of 0.{clones} If you pack "
        "them in __init__, first create them as the reference does, in its order."
    )
