"""Episodes, grouped into leaderboards and scored."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeVar

from kettle.records.job_record import TimingMethod
from kettle.scores.figures import Figures, Problems, timed_figures, untimed_figures
from kettle.scores.summary import Apart, Conditions, Entrant, Summary, Timed

Breakdown = Literal["level", "suite"]
K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Score:
    entrant: Entrant
    part: str | int | None  # in a breakdown, the suite or the level
    episodes: Sequence[Summary]
    problems: Problems
    apart: Counter[Apart]
    degenerate: int
    figures: Figures
    # The board's usual method comes first. None: no episode on the board was timed.
    timings: dict[TimingMethod | None, Figures]

    @property
    def counted(self) -> int:
        return len(self.episodes) - self.apart.total()

    @property
    def total_cost_usd(self) -> float | None:
        return total_cost_usd(self.episodes)

    @property
    def lines(self) -> list[tuple[TimingMethod | None, Figures]]:
        """A table's lines: the first has all figures, and any other only its method's."""
        (method, first), *others = self.timings.items()
        return [(method, self.figures | first), *others]


class Board:
    """The episodes that ran under the same conditions."""

    def __init__(self, conditions: Conditions, episodes: Sequence[Summary]) -> None:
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

    def usual_timing(self, episode: Summary) -> Timed | None:
        """Its timing, if that is by the method that most of the board's are."""
        return episode.timed if episode.timed and episode.timed.method == self.method else None

    @cached_property
    def scores(self) -> list[Score]:
        """Best first: by fast_1, then by the correct rate, then by the speedup."""
        groups = sorted(grouped(self.episodes, lambda episode: episode.entrant).items())
        return sorted((self._score(entrant, None, own) for entrant, own in groups), key=self._rank)

    @property
    def is_uneven(self) -> bool:
        """Whether its rows are averaged over different problems."""
        covered = {frozenset(samples[0].problem for samples in s.problems) for s in self.scores}
        return len(covered - {frozenset()}) > 1

    def scores_by(self, breakdown: Breakdown) -> list[Score]:
        parts = [
            self._score(score.entrant, part, own)
            for score in self.scores
            for part, own in grouped(
                score.episodes, lambda episode: getattr(episode.problem, breakdown)
            ).items()
        ]
        return sorted(parts, key=lambda score: (score.part is None, score.part or 0))

    def _score(self, entrant: Entrant, part: str | int | None, own: Sequence[Summary]) -> Score:
        counted = [episode for episode in own if not episode.apart]
        by_problem = grouped(counted, lambda episode: episode.problem)
        problems = list(by_problem.values())
        sound = [each for problem, each in by_problem.items() if problem not in self.degenerate]
        used = {episode.timed.method for episode in counted if episode.timed}
        methods = [self.method, *sorted(used - {self.method})]
        # With no correct kernel, fast_p is 0. With correct ones and no timing, it is unknown.
        known = used or all(episode.standing != "correct" for episode in counted)
        return Score(
            entrant,
            part,
            own,
            problems,
            Counter(episode.apart for episode in own if episode.apart),
            len(problems) - len(sound),
            untimed_figures(problems, sound, self.ks),
            {m: timed_figures(problems, sound, self.ks, m) if known else {} for m in methods},
        )

    def _rank(self, score: Score) -> list[float]:
        _, figures = score.lines[0]
        names = ("fast_1", "correct", "speedup_eager")
        return [-round(figures[name].value, 9) if name in figures else 0.5 for name in names]


def boards(episodes: Iterable[Summary]) -> list[Board]:
    """The largest first."""
    groups = sorted(grouped(episodes, lambda episode: episode.conditions).items())
    return sorted((Board(*group) for group in groups), key=lambda board: -len(board.episodes))


def describe(conditions: Conditions) -> str:
    size = f"size {conditions.size}" if conditions.size else ""
    ranks = f"{conditions.world_size} ranks" if conditions.world_size > 1 else ""
    return " · ".join(filter(None, (conditions.device, conditions.precision, size, ranks)))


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
