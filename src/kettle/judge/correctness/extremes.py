"""Trials with values as extreme as the reference stays sound on."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from kettle.judge.correctness.checker import Checker, DrawDropped, WrongOutput
from kettle.judge.draws import OWN_INPUTS, Draw, beyond_sentinels, calls_of
from kettle.judge.recipe import Recipe
from kettle.judge.workers.side import Side

_SOUND = 0.02  # the reference's own RMS error
# These do to large values what they do not do to small ones.
_CURVED = """
    attention clamp erf exp gelu hard maximum minimum mish sigmoid silu soft tanh
"""
_HIDING_SCALE = "embedding norm sqrt std var"
_MOST_CURVES_IN_SHALLOW = 8
_LARGE_GAIN = 32  # stands in for a trained gain and the matrix after it


@dataclass
class Extremes:
    checker: Checker
    solution: Side
    trial: Callable[[Draw, float], object]  # drops a draw on which the reference errs by more
    set_up: Callable[[], None]  # makes the solution match a newly constructed reference

    def try_large_weights(self, base: Draw) -> None:
        """Behind a norm or a bounded function, no input reaches a soft cap or an overflow."""
        reference, survey = self.checker.reference, self.checker.survey
        curves = calls_of(survey, _CURVED.split())
        hidden = curves > 1 or not base.variable or calls_of(survey, _HIDING_SCALE.split())
        if not (curves and hidden):
            return
        draw = _with_large_weights(base)
        for share in (1, 1 / 3, 0) if curves <= _MOST_CURVES_IN_SHALLOW else (1 / 3, 0):
            reference.enlarge_parameters(share)
            self.solution.load_state(reference.state(), again=True)
            with contextlib.suppress(DrawDropped):
                self.trial(draw, _SOUND)
                break
        reference.enlarge_parameters(None)
        self.solution.load_state(reference.state(), again=True)

    def try_large_gains(self, base: Draw) -> None:
        """No load reaches packed weights, so both sides are constructed with large norm gains."""
        reference, survey = self.checker.reference, self.checker.survey
        recipe, curves = reference.recipe, calls_of(survey, _CURVED.split())
        is_shallow = 0 < curves <= _MOST_CURVES_IN_SHALLOW
        if not (recipe.varied and is_shallow and calls_of(survey, _HIDING_SCALE.split())):
            return
        self._construct(
            replace(recipe, varied=recipe.varied.model_copy(update={"gain": _LARGE_GAIN}))
        )
        with contextlib.suppress(DrawDropped):
            self.trial(_with_large_weights(base), _SOUND)
        self._construct(recipe)

    def try_beyond_sentinels(self, base: Draw) -> None:
        for side in ("maximum", "minimum"):
            self._try_until_sound(beyond_sentinels(base, self.checker.survey, side))

    def _try_until_sound(self, draws: list[tuple[Draw, Draw]]) -> None:
        """Failing the mirror image too is rounding at such a size, as in exp2(x * c - m * c)."""
        scorecard = self.checker.scorecard
        for draw, mirror in draws:
            before = replace(scorecard)
            try:
                with self._forgetting_state():
                    self.trial(draw, math.inf if draw is draws[-1][0] else _SOUND)
                return
            except DrawDropped:
                continue
            except WrongOutput:
                if not self._fails(mirror):
                    raise
            vars(scorecard).update(vars(before))

    def _fails(self, draw: Draw) -> bool:
        try:
            with contextlib.suppress(DrawDropped), self._forgetting_state():
                self.trial(draw, math.inf)
        except WrongOutput:
            return True
        return False

    @contextlib.contextmanager
    def _forgetting_state(self) -> Iterator[None]:
        """Extreme values, or a NaN, must not stay in a module's cache or statistics."""
        try:
            yield
        except WrongOutput:
            self._start_afresh()
            raise
        if self.checker.reference.keeps_state or not self.checker.survey.repeatable:
            self._start_afresh()

    def _start_afresh(self) -> None:
        self._construct(self.checker.reference.recipe)

    def _construct(self, recipe: Recipe) -> None:
        self.checker.reference.construct(recipe)
        self.set_up()


def _with_large_weights(base: Draw) -> Draw:
    suspect = "Look at what only large values reach: a cap, a clamp or an exponential."
    return replace(base, label=f"{OWN_INPUTS} with weights of trained size", suspect=suspect)
