"""What each trial's outputs should be. A group works that out once, for its first solution."""

from collections import Counter
from collections.abc import Callable, Hashable

from kettle.judge.correctness.checker import Checker
from kettle.judge.correctness.compare import Expected
from kettle.judge.draws import Draw
from kettle.judge.group import Answer
from kettle.wire.elements import identical
from kettle.wire.tree import Values

Expect = Callable[[Values], list[Expected]]  # takes what the reference's call has yielded


class Answers:
    """The reference is called for every solution, and has to give the same bits as for the first.

    So a module with state, or with other weights by now, is never held to a stale answer.
    """

    def __init__(self, checker: Checker) -> None:
        self._checker, self._reference = checker, checker.reference
        self._uses: Counter[Hashable] = Counter()

    def prepare(self, draw: Draw, seed: int | None) -> tuple[Draw, Expect]:
        """Before the reference's call. Go on with the draw that it returns."""
        group, usual = self._reference.group, draw.variation is None
        name = (draw.name, draw.label, draw.suspect, seed)
        self._uses[name] += 1
        key = (name, self._uses[name])
        known = group.answers.find(key) if group and draw.name else None
        if known and known.draw.inputs.tree == draw.inputs.tree:
            return known.draw, lambda outputs: self._recall(known, seed, outputs)
        draw = draw.for_reuse()
        truth = self._reference.truth(draw, seed)

        def expect(outputs: Values) -> list[Expected]:
            expected = self._checker.expect(outputs, truth, usual=usual)
            if group and draw.name and truth is not None:
                nbytes = draw.inputs.nbytes + outputs.nbytes + sum(t.nbytes for t in truth)
                group.answers.keep(key, Answer(draw, outputs, truth, expected), nbytes)
            return expected

        return draw, expect

    def _recall(self, known: Answer, seed: int | None, outputs: Values) -> list[Expected]:
        truth, pairs = known.truth, zip(outputs.tensors, known.outputs.tensors, strict=False)
        if outputs.tree != known.outputs.tree or not all(identical(*pair) for pair in pairs):
            truth = self._reference.truth(known.draw, seed, of_last_call=True) or ()
        elif all(each.exact or each.has_truth for each in known.expected):
            for index, each in enumerate(known.expected if known.draw.variation is None else ()):
                self._checker.note_usual_scale(index, each)
            return known.expected
        return self._checker.expect(outputs, truth, usual=known.draw.variation is None)
