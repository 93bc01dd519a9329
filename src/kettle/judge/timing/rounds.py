"""Inputs for timed calls, and the check of what each call gave."""

import contextlib
from collections.abc import Callable, Sequence

import torch

from kettle.judge.correctness import effects, rules
from kettle.judge.correctness.checker import Checker, WrongOutput
from kettle.judge.draws import Draw, reshuffled
from kettle.judge.timing.series import Series
from kettle.records.job_record import JobFailed
from kettle.wire.calls import returned_tree
from kettle.wire.elements import chunks
from kettle.wire.replies import Called
from kettle.wire.tree import Tree, Values

# Up to this size the problem draws each round's inputs; larger ones may be derived from one draw.
_REDRAWN_BYTES = 2**24


class Rounds:
    """In a round, the reference and the solution are called once on new values."""

    def __init__(self, checker: Checker, base: Draw, solution: Series) -> None:
        self.checker, self.base = checker, base
        self.reference, self.solution = Series(checker.reference), solution
        self._problem = checker.reference
        # Deriving leaves indices and masks as they are, and work on them could be kept.
        self.all_variable = len(base.variable) == len(base.inputs.tensors)
        self._redraws = base.inputs.nbytes <= _REDRAWN_BYTES or not self.all_variable
        self._may_derive = bool(base.variable)
        self._draws = 0

    def play(self) -> tuple[Draw, int | None, bool]:
        """Returns its inputs, its random seed, and whether the inputs were overwritten in place."""
        in_place = self._draws % 2 == 1
        draw = self.next_draw("overwritten in place" if in_place else "at new addresses")
        seed, solution = self.checker.next_random_seed(), self.solution.side
        effects.align_state(self._problem, solution)
        if (wanted := self._call_reference(draw, seed, in_place=in_place)) is None:
            self._problem.rewind()
            self._redraws, self._may_derive = True, False
            return self.play()
        solution.make_room(wanted.outputs)
        called = self.solution.call(draw, seed, in_place=in_place, like=wanted.outputs)
        rules.check_structure(
            returned_tree(called.outputs), returned_tree(wanted.outputs), draw.label
        )
        rules.check_side_effects(called, wanted, draw.inputs.tree, draw.label)

        def actual(outputs: Values, masks: effects.Masks) -> Values:
            return effects.comparable(solution, called, outputs, draw, masks)

        with effects.explaining(called, wanted.outputs, draw):
            self.check(draw, seed, wanted.outputs, actual)
        return draw, seed, in_place

    def next_draw(self, placing: str) -> Draw:
        self._draws += 1
        label = f"timed call {self._draws} (new values, {placing})"
        if self._redraws:
            draw = self._problem.draw(label, "timed", self._draws)
            if draw.inputs.tree == self.base.inputs.tree or not self._may_derive:
                return draw
            self._redraws = False  # its shapes vary in a way that kettle cannot hold still
        return reshuffled(self.base, label, self.checker.seeds.derive("timed", self._draws))

    def derived_from(self, draw: Draw) -> Draw:
        self._draws += 1
        return reshuffled(draw, draw.label, self.checker.seeds.derive("timed", self._draws))

    def check(
        self,
        draw: Draw,
        seed: int | None,
        wanted: Tree,
        actual: Callable[[Values, effects.Masks], Values],
    ) -> None:
        """Against the reference's last call.

        A timed call's memory is not filled, so it takes more runs to tell what is garbage.
        """

        def compare(outputs: Values, masks: effects.Masks = ()) -> None:
            self.checker.check_quickly(draw, seed, outputs, actual(outputs, masks))

        if not self._problem.may_leave_unwritten:
            compare(self._problem.worker.view(wanted))
            return
        outputs = self._problem.worker.copy(wanted)
        if not self._problem.left_unwritten:
            with contextlib.suppress(WrongOutput):
                compare(outputs)
                return
        outputs, masks = effects.find_unwritten(self._problem, draw, seed, outputs)
        compare(outputs, masks)

    def _call_reference(self, draw: Draw, seed: int | None, *, in_place: bool) -> Called | None:
        """None if it needs some structure that deriving values breaks."""
        try:
            wanted = self.reference.call(draw, seed, in_place=in_place)
        except JobFailed as failed:
            if draw.variation is None or failed.failure.verdict != "problem_error":
                raise
            self._problem.recover()
            return None
        if draw.variation is None or is_finite(self._problem.worker.view(wanted.outputs).tensors):
            return wanted
        self.reference.forget_last_call()
        return None


def is_finite(outputs: Sequence[torch.Tensor]) -> bool:
    floats = (tensor for tensor in outputs if tensor.is_floating_point())
    return all(piece.float().isfinite().all() for tensor in floats for (piece,) in chunks(tensor))
