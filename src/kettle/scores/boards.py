"""Episodes, grouped into leaderboards and scored."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeVar

from kettle.records.job_record import TimingMethod
from kettle.scores.coverage import Coverage
from kettle.scores.figures import (
    Figures,
    Problems,
    gains,
    of_known_speed,
    timed_figures,
    untimed_figures,
)
from kettle.scores.summary import Apart, Conditions, Entrant, Subject, Summary

Breakdown = Literal["level", "suite"]
K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Score:
    entrant: Entrant
    part: str | int | None  # in a breakdown, the suite or the level
    is_part: bool
    episodes: Sequence[Summary]
    problems: Problems
    apart: Counter[Apart]
    degenerate: int
    untimed_problems: int  # solved, but by no kernel that was timed
    coverage: Coverage  # of its run
    gains: dict[Subject, float]  # of the problems in `speedup_overall`
    figures: Figures  # over all timing methods
    speed_names: frozenset[str]  # those of the figures that rest on timings
    # The board's usual method comes first. None: no episode on the board was timed.
    timings: dict[TimingMethod | None, Figures]

    @property
    def counted(self) -> int:
        return len(self.episodes) - self.apart.total()

    @property
    def total_cost_usd(self) -> float | None:
        return total_cost_usd(self.episodes)

    @property
    def fallbacks(self) -> int:
        return sum(episode.fallback for episode in self.episodes)

    @property
    def untimed(self) -> int:
        return sum(episode.is_untimed for episode in self.episodes)

    @property
    def disturbed(self) -> int:
        return sum(episode.is_disturbed for episode in self.episodes)

    @property
    def by_other_method(self) -> int:
        usual = next(iter(self.timings))
        return sum(episode.timed.method != usual for episode in self.episodes if episode.timed)

    @property
    def not_started(self) -> int | None:
        """None if the run does not tell. A plan names no levels or suites."""
        count = self.coverage.not_started_of(self.entrant)
        return None if count and self.is_part else count


class Board:
    """The episodes that ran under the same conditions."""

    def __init__(
        self, conditions: Conditions, episodes: Sequence[Summary], coverage: Mapping[str, Coverage]
    ) -> None:
        self._coverage = coverage
        self.conditions = conditions
        self.episodes = episodes
        self.methods = Counter(episode.timed.method for episode in episodes if episode.timed)
        self.method = max(sorted(self.methods), key=self.methods.__getitem__, default=None)
        # A problem is degenerate for every entrant, whichever episode found that out.
        self.degenerate = {e.problem for e in episodes if "degenerate_problem" in e.flags}
        self.problems = grouped(episodes, lambda episode: episode.problem)
        samples = Counter((e.entrant, e.problem) for e in episodes if not e.apart)
        most = max(samples.values(), default=1)
        self.ks = sorted({most, *(2**power for power in range(most.bit_length()))})

    @property
    def title(self) -> str:
        return describe(self.conditions)

    def mark(self, episode: Summary) -> str:
        """A dagger, if it was timed by another method than most of the board's were."""
        return "†" if episode.timed and episode.timed.method != self.method else ""

    @cached_property
    def scores(self) -> list[Score]:
        """Best first: by speedup_overall, then by fast_1, then by the correct rate."""
        groups = sorted(grouped(self.episodes, lambda episode: episode.entrant).items())
        return sorted((self._score(own) for _, own in groups), key=_rank)

    @property
    def is_uneven(self) -> bool:
        """Whether its rows are averaged over different problems."""
        run = {frozenset(samples[0].problem for samples in s.problems) for s in self.scores}
        timed = {frozenset(score.gains) for score in self.scores}
        return any(len(covered - {frozenset()}) > 1 for covered in (run, timed))

    def scores_by(self, breakdown: Breakdown) -> list[Score]:
        parts = [
            self._score(own, part, is_part=True)
            for score in self.scores
            for part, own in grouped(
                score.episodes, lambda episode: getattr(episode.problem, breakdown)
            ).items()
        ]
        return sorted(parts, key=lambda score: (score.part is None, score.part or 0))

    def _score(
        self, own: Sequence[Summary], part: str | int | None = None, *, is_part: bool = False
    ) -> Score:
        entrant, counted = own[0].entrant, [episode for episode in own if not episode.apart]
        problems = list(grouped(counted, lambda episode: episode.problem).values())
        used = {episode.timed.method for episode in counted if episode.timed}
        known = of_known_speed(problems)
        untimed_problems = len(self._sound(problems)) - len(self._sound(known))
        # In a run with no timing, the failures alone would give a speed of 1× and a fast_p of 0.
        if not used and any(e.is_untimed and not e.is_disturbed for e in counted):
            known = []
        sound = self._sound(known)
        speed = timed_figures(known, sound, self.ks)
        return Score(
            entrant=entrant,
            part=part,
            is_part=is_part,
            episodes=own,
            problems=problems,
            apart=Counter(episode.apart for episode in own if episode.apart),
            degenerate=len(problems) - len(self._sound(problems)),
            untimed_problems=untimed_problems,
            coverage=self._coverage.get(entrant.run) or Coverage(entrant.run),
            gains=gains(sound),
            figures=untimed_figures(problems, self._sound(problems), self.ks) | speed,
            speed_names=frozenset(speed),
            timings={
                method: speed if used <= {method} else timed_figures(known, sound, self.ks, method)
                for method in (self.method, *sorted(used - {self.method}))
            },
        )

    def _sound(self, problems: Problems) -> Problems:
        return [samples for samples in problems if samples[0].problem not in self.degenerate]


def _rank(score: Score) -> list[float]:
    """An unknown speed ranks as no gain, so that it does not fall behind a row of failures."""
    unknown = {"speedup_overall": 1.0, "fast_1": 0.0, "correct": -1.0}
    known = {name: figure.value for name, figure in score.figures.items()}
    return [-round(known.get(name, value), 9) for name, value in unknown.items()]


def boards(episodes: Iterable[Summary], coverage: Mapping[str, Coverage]) -> list[Board]:
    """The largest first."""
    groups = sorted(grouped(episodes, lambda episode: episode.conditions).items())
    found = (Board(conditions, own, coverage) for conditions, own in groups)
    return sorted(found, key=lambda board: -len(board.episodes))


def describe(conditions: Conditions) -> str:
    size = f"size {conditions.size}" if conditions.size else ""
    ranks = f"{conditions.world_size} ranks" if conditions.world_size > 1 else ""
    passes = "forward and backward" * conditions.backward
    return " · ".join(filter(None, (conditions.device, conditions.precision, size, ranks, passes)))


def total_cost_usd(episodes: Iterable[Summary]) -> float | None:
    """What was spent, on faults too."""
    costs = [episode.cost_usd for episode in episodes if episode.cost_usd is not None]
    return sum(costs) if costs else None


def notes(entrants: Iterable[Entrant]) -> dict[Entrant, str]:
    """What is said beside each model's name: its tool set, and whatever else tells them apart."""
    distinct = sorted(set(entrants))
    backends, runs = ({getattr(e, field) for e in distinct} for field in ("backend", "run"))

    def note(entrant: Entrant) -> str:
        parts = (
            entrant.stand_in,
            entrant.tool_set and f"tools: {entrant.tool_set.replace(',', ', ')}",
            entrant.backend if len(backends) > 1 else "",
            entrant.run if len(runs) > 1 else "",
        )
        return " · ".join(filter(None, parts))

    return {entrant: note(entrant) for entrant in distinct}


def grouped(episodes: Iterable[Summary], key: Callable[[Summary], K]) -> dict[K, list[Summary]]:
    groups = defaultdict(list)
    for episode in episodes:
        groups[key(episode)].append(episode)
    return dict(groups)
