"""Graded kernels, and the one ranking that says which is the best."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from kettle.records.events import EpisodeStarted
from kettle.records.result import Result


@dataclass(frozen=True)
class Candidate:
    started: EpisodeStarted  # of the episode that graded it
    solution: str
    result: Result
    kernel_id: str | None = None

    @property
    def is_correct(self) -> bool:
        return self.result.verdict == "correct"

    @property
    def speedup(self) -> float | None:
        return self.result.speedup


def rank(is_correct: bool, speedup: float | None) -> float:
    """A sort key: the fastest first, then correct kernels that were not timed, then failures."""
    return -(speedup or 0) if is_correct else math.inf


def ranked(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Best first, and each source once. Equals keep their order."""
    distinct: dict[str, Candidate] = {}
    for each in sorted(candidates, key=lambda each: rank(each.is_correct, each.speedup)):
        distinct.setdefault(each.solution, each)
    return list(distinct.values())
