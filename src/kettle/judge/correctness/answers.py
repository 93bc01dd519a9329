"""What each trial's outputs should be. A group works that out once, for its first solution."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

from kettle.judge.correctness.checker import Checker
from kettle.judge.correctness.compare import Expected
from kettle.judge.draws import Draw
from kettle.judge.group import Answer
from kettle.wire.calls import is_effect
from kettle.wire.elements import identical
from kettle.wire.replies import Called
from kettle.wire.tree import Values, tensor_nodes


class Prepared(NamedTuple):
    draw: Draw  # to go on with
    expect: Callable[[Called, Values], list[Expected]]  # takes what the reference's call yielded
    settled: Answer | None = None  # this stands in for that call


class Answers:
    """A known answer counts only if the reference gives the same bits again.

    So a module with state, or with other weights by now, is never held to a stale one. A pure
    function has to show that only once for each set of weights.
    """

    def __init__(self, checker: Checker) -> None:
        self._checker, self._reference = checker, checker.reference
        self._uses: Counter[Hashable] = Counter()
        self._confirmed: Hashable = None  # the history of the weights that gave a known answer

    def prepare(self, draw: Draw, seed: int | None) -> Prepared:
        """Before the reference's call."""
        group, usual = self._reference.group, draw.variation is None
        name = (draw.name, draw.label, draw.suspect, seed)
        self._uses[name] += 1
        key = (name, self._uses[name])
        known = group.answers.find(key) if group and draw.name else None
        if known and known.draw.inputs.tree == draw.inputs.tree:
            settled = known if self._is_settled(known) else None
            return Prepared(known.draw, lambda _, given: self._recall(known, seed, given), settled)
        draw = draw.for_reuse()
        truth = self._reference.truth(draw, seed)

        def expect(called: Called, outputs: Values) -> list[Expected]:
            expected = self._checker.expect(outputs, truth, usual=usual)
            if group and draw.name and truth is not None:
                nbytes = draw.inputs.nbytes + outputs.nbytes + sum(t.nbytes for t in truth)
                answer = Answer(draw, self._reference.history, called, outputs, truth, expected)
                group.answers.keep(key, answer, nbytes)
            return expected

        return Prepared(draw, expect)

    def _is_settled(self, known: Answer) -> bool:
        reference, survey = self._reference, self._checker.survey
        return (
            known.history == reference.history == self._confirmed
            and survey.repeatable
            # For these, its worker has to remember the call.
            and not (reference.keeps_state or reference.may_leave_unwritten)
            and not survey.ordered_by_ties
            and not any(map(is_effect, tensor_nodes(known.outputs.tree)))
        )

    def _recall(self, known: Answer, seed: int | None, outputs: Values) -> list[Expected]:
        truth, pairs = known.truth, zip(outputs.tensors, known.outputs.tensors, strict=False)
        same = outputs is known.outputs or (
            outputs.tree == known.outputs.tree and all(identical(*pair) for pair in pairs)
        )
        self._confirmed = self._reference.history if same else None
        if not same:
            truth = self._reference.truth(known.draw, seed, of_last_call=True) or ()
        elif all(each.exact or each.has_truth for each in known.expected):
            for index, each in enumerate(known.expected if known.draw.variation is None else ()):
                self._checker.note_usual_scale(index, each)
            return known.expected
        return self._checker.expect(outputs, truth, usual=known.draw.variation is None)
