"""Finding the valid choices among ties under which the reference gives the solution's answer.

First the rules that most kernels keep, then the indices that the answer shows, then a search.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from kettle.worker.reference.choices import Choice, Policy, as_rows
from kettle.worker.reference.tie_search import TieSearch

Tensors = Sequence[torch.Tensor]

_SEARCH_S = 20
_SHOWN_FROM = 0.9  # the share of an output's indices that fit, for it to be a choice's indices
_ULPS, _LEAST_TOLERANCE = 4, 2e-4


@dataclass(frozen=True)
class Found:
    policy: Policy
    certain: bool  # that no other choice comes closer


def find_choices(
    run: Callable[[Policy], Tensors],
    answer: Tensors,
    rounding: float,
    *,
    in_step: bool,
    search: bool,
) -> Found:
    """`in_step`: other ranks run too, so the number of runs must not depend on what is found."""
    distance = _Distance(answer, rounding)
    shown = _Shown(answer)
    policies: tuple[Policy, ...] = (*_RULES, shown)
    best, least = policies[0], math.inf
    for policy in policies:
        missed = float(distance.between(run(policy), answer).sum())
        if missed < least:
            best, least = policy, missed
        if least == 0 and not in_step:
            return Found(best, certain=True)
    if shown.shows_all or in_step or not search:
        return Found(best, certain=shown.shows_all)
    ties = TieSearch(run, distance.between, answer, best, time.monotonic() + _SEARCH_S)
    certain = ties.improve()
    return Found(ties.policy(), certain)


def _lowest_first(choice: Choice) -> torch.Tensor:
    return choice.positions


def _highest_first(choice: Choice) -> torch.Tensor:
    return -choice.positions


def _sorted_anyway(rule: Policy, choice: Choice) -> torch.Tensor:
    return rule(choice) if choice.in_order else choice.preferring(choice.ranked(rule(choice)))


_RULES: tuple[Policy, ...] = (
    partial(_sorted_anyway, _lowest_first),
    partial(_sorted_anyway, _highest_first),
    _lowest_first,
)


class _Shown:
    """Chooses as the answer does, where an output holds the indices, or unsorted values."""

    def __init__(self, answer: Tensors) -> None:
        self._answer = answer
        self.shows_all = True

    def __call__(self, choice: Choice) -> torch.Tensor:
        usual = _RULES[0](choice)
        ranked = choice.ranked(usual)[:, : choice.count]
        for rows in self._outputs_like(choice, floats=False):
            indices = rows.long().clamp(0, choice.keys.shape[1] - 1)
            for part in (ranked[:, : rows.shape[1]], ranked[:, -rows.shape[1] :]):
                if _fitting_share(choice, indices, part) >= _SHOWN_FROM:
                    priority = choice.preferring(indices)
                    if part.data_ptr() != ranked.data_ptr():  # the end of a sort
                        width = choice.keys.shape[1]
                        priority = torch.where(priority < width, priority + 2 * width, priority)
                    return priority
        self.shows_all = False
        for rows in () if choice.in_order else self._outputs_like(choice, floats=True):
            if rows.shape == ranked.shape:
                places = rows.double().argsort(dim=1, stable=True, descending=choice.descending)
                return choice.preferring(torch.empty_like(ranked).scatter(1, places, ranked))
        return usual

    def _outputs_like(self, choice: Choice, *, floats: bool) -> Iterator[torch.Tensor]:
        """As rows. An output may be reshaped, or keep only a part of each row."""
        for output in self._answer:
            width, rest = divmod(output.numel(), len(choice.keys))
            if not rest and 0 < width <= choice.count and output.is_floating_point() == floats:
                shape = (*choice.shape[: choice.axis], width, *choice.shape[choice.axis + 1 :])
                yield as_rows(output.reshape(shape), choice.axis)


def _fitting_share(choice: Choice, indices: torch.Tensor, valid: torch.Tensor) -> float:
    theirs, ours = (choice.keys.gather(1, each) for each in (indices, valid))
    if not choice.in_order:
        theirs, ours = theirs.sort(dim=1).values, ours.sort(dim=1).values
    return float((theirs == ours).float().mean())


class _Distance:
    """Only guides the search; the judge holds what is found to its own bounds."""

    def __init__(self, answer: Tensors, rounding: float) -> None:
        self._answer, self._rounding = answer, rounding

    def between(self, first: Tensors, second: Tensors) -> torch.Tensor:
        """For each element of the answer. It is concave, so one right element beats two closer."""
        parts = [
            self._one(ours, theirs).flatten()
            if ours.shape == theirs.shape == like.shape
            else torch.ones(like.numel(), device=like.device)
            for ours, theirs, like in zip(first, second, self._answer, strict=True)
        ]
        return torch.cat([part.to(parts[0].device) for part in parts])

    def _one(self, ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
        theirs = theirs.to(ours.device)
        if not ours.is_floating_point():
            return (ours != theirs).float()
        rounding = max(self._rounding, torch.finfo(ours.dtype).eps)
        ours, theirs = ours.float(), theirs.float()
        size = ours.abs().nan_to_num_(0, 0)
        apart = (ours - theirs).abs_().div_(size + size.nanmedian())
        apart.masked_fill_((ours == theirs) | (ours.isnan() & theirs.isnan()), 0)
        tolerance = max(_ULPS * rounding, _LEAST_TOLERANCE)
        return apart.nan_to_num_(4, 4).sub_(tolerance).clamp_(0, 4).sqrt_()
