"""What each trial's outputs should be. A group works that out once, for its first solution."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

from kettle.judge.correctness.checker import Checker
from kettle.judge.correctness.compare import Expected
from kettle.judge.draws import Draw
from kettle.judge.group import Answer
from kettle.wire.tree import Values, identical_values

_ATOMICS_SHARE = 0.02  # of the tolerances


class Prepared(NamedTuple):
    draw: Draw  # to go on with
    expect: Callable[[Values], list[Expected]]  # takes what the reference's call yielded
    truth_may_follow: bool  # that call


class Answers:
    """A known answer counts only if the reference gives the same outputs again.

    So a module with state, or with other weights by now, is never held to a stale one. No call
    is left out: a reference that seems pure may keep a running peak in a plain attribute.
    """

    def __init__(self, checker: Checker) -> None:
        self._checker, self._reference = checker, checker.reference
        self._uses: Counter[Hashable] = Counter()
        self._truth_failed = False  # perhaps as the module was copied, which must not fail a call

    def may_defer(self, draw: Draw) -> bool:
        """Whether the truth can wait until an output is not near the reference's.

        The problem's own inputs need it for the result's errors, and outputs that jump for the
        count of excused elements. Later it takes more memory, which a huge problem cannot spare.
        """
        origins = self._checker.survey.origins
        is_smooth = bool(origins) and not any(origin.jumps for origin in origins)
        is_safe = not (self._truth_failed or self._reference.worker.is_huge)
        return draw.variation is not None and is_smooth and is_safe

    def prepare(self, draw: Draw, seed: int | None, *, deferred: bool) -> Prepared:
        """Before the reference's call."""
        group, usual = self._reference.group, draw.variation is None
        name = (draw.name, draw.label, draw.suspect, seed)
        self._uses[name] += 1
        key = (name, self._uses[name])
        known = group.answers.find(key) if group and draw.name else None
        if known and known.draw.inputs.tree == draw.inputs.tree:
            return Prepared(known.draw, partial(self._recall, known, seed), truth_may_follow=True)
        draw = draw.for_reuse()
        early = None if deferred else self._reference.truth(draw, seed)

        def expect(outputs: Values) -> list[Expected]:
            truth = self._reference.truth(draw, seed, of_last_call=True) if deferred else early
            self._truth_failed |= truth is None
            expected = self._checker.expect(outputs, truth, usual=usual)
            if group and draw.name and truth is not None:
                nbytes = draw.inputs.nbytes + outputs.nbytes + sum(t.nbytes for t in truth)
                group.answers.keep(key, Answer(draw, outputs, truth, expected), nbytes)
            return expected

        return Prepared(draw, expect, truth_may_follow=deferred)

    def _recall(self, known: Answer, seed: int | None, outputs: Values) -> list[Expected]:
        truth = known.truth
        if not self._gives_again(known, outputs):
            truth = self._reference.truth(known.draw, seed, of_last_call=True) or ()
        elif all(each.exact or each.has_truth for each in known.expected):
            for index, each in enumerate(known.expected if known.draw.variation is None else ()):
                self._checker.note_usual_scale(index, each)
            return known.expected
        return self._checker.expect(outputs, truth, usual=known.draw.variation is None)

    def _gives_again(self, known: Answer, outputs: Values) -> bool:
        """The same bits, unless its sums come in any order, as in a transposed convolution."""
        if self._checker.survey.repeatable or outputs.tree != known.outputs.tree:
            return identical_values(outputs, known.outputs)
        return all(
            Expected(each.reference, None, each.tolerances).is_near(tensor, _ATOMICS_SHARE)
            for each, tensor in zip(known.expected, outputs.tensors, strict=True)
        )
