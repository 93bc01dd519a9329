"""The correctness trials at one size: own inputs, other shapes, changed weights, varied values."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from kettle.judge.context import Context
from kettle.judge.correctness import degeneracy, rules
from kettle.judge.correctness.checker import Checker, Tally, WrongOutput
from kettle.judge.correctness.classic import all_close, passes_allclose
from kettle.judge.correctness.compare import min_tolerances
from kettle.judge.correctness.degeneracy import Sketch
from kettle.judge.draws import Draw, variations
from kettle.judge.failure import JobFailed
from kettle.judge.workers.reference import Reference
from kettle.judge.workers.side import CallStyle, Side
from kettle.wire.protocol import Trace
from kettle.wire.tree import OpaqueNode, leaves

OWN_INPUTS = "the problem's own inputs"

_OTHER_SHAPES = 3
_SHAPE_ATTEMPTS = 12
_CLASSIC_TRIALS = 5
_MOSTLY_WRONG = 0.5


class DrawDropped(Exception):
    """The reference itself fails on this draw, so it says nothing of the solution."""


class Trials:
    """Surveys the reference when it is made, which needs no solution yet."""

    def __init__(self, context: Context, reference: Reference, tally: Tally) -> None:
        self._context = context
        self._reference = reference
        self._tally = tally
        self._sketches: list[list[Sketch]] = []
        self._non_finite = 0
        self._unmatched: tuple[str, ...] = ()
        self._copies_state, self._copy_differed = True, False
        self._calls = 0

        reference.construct_first()
        draw = reference.draw(OWN_INPUTS, "surveyed")
        self.survey = reference.survey(draw)
        if self.survey.evaluating:
            reference.use_eval_mode()
        elif self.survey.dropout:
            context.flags.add("eval_mode")
            reference.use_eval_mode()
            self.survey = reference.survey(draw)
        if self.survey.random:
            context.flags.add("random_forward")
        tolerances = min_tolerances(self.survey.float_types, context.settings.precision)
        self.checker = Checker(context, reference, tolerances, tally)

    def next_random_seed(self) -> int | None:
        self._calls += 1
        return self._context.seeds.derive("random", self._calls) if self.survey.random else None

    def set_up(self, solution: Side) -> None:
        solution.construct(self._reference.model)
        if self._copies_state and (state := self._reference.state()).tensors:
            loaded = solution.load_state(state)
            self._unmatched, self._copy_differed = loaded.unmatched, loaded.differed

    def run_first(self, solution: Side) -> list[Trace]:
        """Two calls at the nominal shape. The second is the steady one, on the surveyed draw."""
        with self._finishing_classic(solution):
            try:
                first = self._own_trial(solution, "first")
            except WrongOutput as wrong:
                first = self._try_without_copying(solution, wrong)
            return [first, self._own_trial(solution, "surveyed")]

    def _try_without_copying(self, solution: Side, wrong: WrongOutput) -> Trace:
        """The copy may have overwritten weights that the constructor had transposed or folded."""
        if self._copy_differed:
            self._copies_state = False
            self._tally.forget_last_trial()
            self._reference.construct(self._reference.model)
            self.set_up(solution)
            with contextlib.suppress(WrongOutput):
                return self._own_trial(solution, "first")
        if self._unmatched and wrong.wrong_share > _MOSTLY_WRONG:
            raise self._weights_unmatched(wrong) from wrong
        raise wrong

    def run_rest(self, solution: Side) -> None:
        with self._finishing_classic(solution):
            self._try_other_shapes(solution)
        self._try_changed_parameters(solution)
        self._context.flags.update(degeneracy.flags_for(*self._sketches[-2:]))
        seed = self._context.seeds.derive("variations")
        for draw in variations(self._reference.draw(OWN_INPUTS, "varied"), self.survey, seed):
            with contextlib.suppress(DrawDropped):
                self._trial(solution, draw, droppable=True)

    @contextlib.contextmanager
    def _finishing_classic(self, solution: Side) -> Iterator[None]:
        """KernelBench would go on where kettle has seen enough, and might still find a fault."""
        try:
            yield
        except JobFailed as failed:
            if failed.failure.verdict not in ("incorrect", "rejected"):
                self._tally.classic_pass = None if self._tally.classic_pass is None else False
                raise
            precision = self._context.settings.precision
            for trial in range(self._tally.trials_run, _CLASSIC_TRIALS):
                if self._tally.classic_pass:
                    draw = self._reference.draw(OWN_INPUTS, "classic", trial)
                    style = CallStyle("plain", self.next_random_seed())
                    passed = passes_allclose(self._reference, solution, draw, style, precision)
                    self._tally.note_classic(passed)
            raise

    def _try_other_shapes(self, solution: Side) -> None:
        done = 0
        for attempt in range(_SHAPE_ATTEMPTS):
            try:
                with self._dropping_reference_failures(True):
                    draw = self._reference.draw(OWN_INPUTS, "shape", attempt, nominal=False)
                self._trial(solution, draw, own=True, droppable=True)
            except DrawDropped:
                self._context.flags.add("shapes_redrawn")
                continue
            if (done := done + 1) == _OTHER_SHAPES:
                return
        for missing in range(done, _OTHER_SHAPES):
            self._own_trial(solution, f"nominal {missing}")

    def _try_changed_parameters(self, solution: Side) -> None:
        """Following a later load is enough, and so is following another initialisation."""
        reference, seeds = self._reference, self._context.seeds
        original = reference.model
        if not reference.change_parameters(seeds.derive("changed weights")):
            return
        try:
            solution.load_state(reference.state(), again=True)
            try:
                self._changed_trials(solution)
            except WrongOutput:
                self._tally.forget_last_trial()  # packing weights in __init__ is no failure
                seed = seeds.derive("other weights")
                reference.construct(replace(original, seed=seed, randomize_init=True))
                self.set_up(solution)
                self._changed_trials(solution)
        except DrawDropped:
            self._context.flags.add("parameters_unchanged")
            reference.construct(original)
            self.set_up(solution)
        except WrongOutput as wrong:
            if self._unmatched:
                raise self._weights_unmatched(wrong) from wrong
            message = (
                "The output does not follow the module's parameters once they differ from their "
                "initial values: use each of them, even a scale of 1 or a bias of 0. If you pack "
                f"them in __init__, first create them in the reference's order. {wrong}"
            )
            raise JobFailed("incorrect", "parameters_ignored", message) from wrong

    def _changed_trials(self, solution: Side) -> None:
        for key in ("changed", "changed again"):
            draw = self._reference.draw(f"{OWN_INPUTS} after changing the parameters", key)
            self._trial(solution, draw, droppable=True, sketch=True)

    def _weights_unmatched(self, wrong: WrongOutput) -> JobFailed:
        message = (
            f"The reference's weights {', '.join(self._unmatched[:6])} have no partner in "
            "ModelNew, so the two may hold different weights. Keep their names and shapes, or "
            f"create them in the same order and the same way before you pack them. {wrong}"
        )
        return JobFailed("incorrect", "weights_unmatched", message)

    def _own_trial(self, solution: Side, key: str) -> Trace:
        return self._trial(solution, self._reference.draw(OWN_INPUTS, key), own=True, sketch=True)

    def _trial(
        self,
        solution: Side,
        draw: Draw,
        *,
        own: bool = False,
        droppable: bool = False,
        sketch: bool = False,
    ) -> Trace:
        self._context.progress(f"Checking {draw.label}")
        seed = self.next_random_seed()
        truth = self._reference.truth(draw, seed)
        try:
            with self._dropping_reference_failures(droppable):
                wanted = self._reference.call(draw, CallStyle("plain", seed))
        except DrawDropped:
            self._reference.rewind()
            raise
        for path, leaf in leaves(wanted.outputs):
            if isinstance(leaf, OpaqueNode):
                message = f"The reference's output{path} is a {leaf.type_name}, not a plain tensor."
                raise JobFailed("problem_error", "unsupported_output", message)
        outputs = self._reference.worker.copy(wanted.outputs)
        expected = self.checker.expect(outputs, truth, usual=draw.variation is None)
        non_finite = sum(output.non_finite for output in expected)
        if own:
            self._non_finite = max(self._non_finite, non_finite)
        elif non_finite > self._non_finite:
            self._reference.rewind()
            raise DrawDropped

        self._tally.trials_run += 1
        solution.make_room(wanted.outputs)
        called = solution.call(draw, CallStyle("watched", seed))
        try:
            rules.check_structure(called.outputs, wanted.outputs, draw.label)
        except JobFailed:
            if own:
                self._tally.note_classic(False)
            raise
        actual = solution.worker.view(wanted.outputs)
        if own:
            self._tally.note_classic(all_close(outputs, actual, self._context.settings.precision))
        rules.check_side_effects(called, wanted, draw.inputs.tree, draw.label)
        if set(wanted.changed_inputs) - set(called.changed_inputs):
            self._context.flags.add("inputs_not_updated")
        self.checker.check(draw, seed, expected, actual, own_inputs=own)
        self._tally.trials_passed += 1
        self._tally.inputs.setdefault(draw.signature)
        if sketch:
            self._sketches.append([Sketch.of(output) for output in expected])
        assert called.trace is not None
        return called.trace

    @contextlib.contextmanager
    def _dropping_reference_failures(self, droppable: bool) -> Iterator[None]:
        try:
            yield
        except JobFailed as failed:
            if not droppable or failed.failure.verdict != "problem_error":
                raise
            self._reference.recover()
            raise DrawDropped from failed
