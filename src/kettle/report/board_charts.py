"""The charts of a leaderboard."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from kettle.common import units
from kettle.report.plots import Axis, Line, Mark, Plot, log_axis
from kettle.runs.candidate import rank
from kettle.scores.boards import Board, grouped
from kettle.scores.figures import fast_curve
from kettle.scores.headline import SIGNS, Standing, comparison
from kettle.scores.summary import Entrant, Subject, Summary, Timed

_STANDINGS = list(SIGNS)
_SLOWEST_SHOWN = 0.3
_HEAT_STEPS = (1, 1.5, 2, 4)


@dataclass(frozen=True)
class OutcomeRow:
    standing: Standing
    label: str
    reason: str
    counts: list[int]  # for each entrant


@dataclass(frozen=True)
class Chip:
    page: str
    kind: str  # its CSS classes
    text: str
    title: str


@dataclass(frozen=True)
class GridCell:
    chips: list[Chip]  # for each sample
    best: Timed | None


@dataclass(frozen=True)
class GridRow:
    problem: Subject
    cells: list[GridCell]  # for each entrant
    best: Timed | None
    solved: bool


def fast_p(board: Board, series: dict[Entrant, int]) -> Plot | None:
    if board.method is None:
        return None
    curves = {
        score.entrant: fast_curve(score.problems)
        for score in board.scores
        if "fast_0" in score.figures
    }
    speedups = [
        max(_SLOWEST_SHOWN, timed.speedup)
        for episode in board.episodes
        if (timed := episode.timed) and episode.problem not in board.degenerate
    ]
    x = log_axis("p: speedup over eager PyTorch", [0.9, 2, *speedups], _times, base=2)
    shares = {quarter / 4: units.whole_share(quarter / 4) for quarter in range(5)}
    lines = [Line("guide", [(1, 0), (1, 1)])]
    for entrant, curve in reversed(curves.items()):
        points = [curve[0]]
        for (_, before), (p, share) in pairwise(curve):
            if p < x.high:
                points += [(p, before), (p, share)]
        lines.append(Line("curve", [*points, (x.high, points[-1][1])], series[entrant]))
    marks = [
        Mark(s.entrant.model, p, figure.value, series[s.entrant], _fast_note(p, figure.value))
        for s in reversed(board.scores)
        for p in (1, 2)
        if (figure := s.figures.get(f"fast_{p}"))
    ]
    return Plot(x, Axis("Share of problems", 0, 1, shares, logarithmic=False), lines, marks)


def speedup_against_cost(board: Board, series: dict[Entrant, int]) -> Plot | None:
    """Against tokens, where no prices were given."""
    for name, title, label, tick in (
        ("cost_usd", "Cost of an episode", units.dollars, units.dollars),
        ("tokens", "Tokens in an episode (no prices were given)", units.compact, _round_count),
    ):
        marks = [
            Mark(
                score.entrant.model,
                cost.value,
                speedup.value,
                series[score.entrant],
                f"{units.ratio(speedup.value)} for {label(cost.value)}",
                speedup.interval,
            )
            for score in board.scores
            if (cost := score.figures.get(name)) and cost.value > 0
            if (speedup := score.figures.get("speedup_overall")) and board.method
        ]
        if marks:
            x = log_axis(title, (mark.x for mark in marks), tick)
            heights = [1.0, *(mark.y * margin for mark in marks for margin in (0.75, 1.3))]
            y = log_axis("Overall speedup", heights, _times, base=2)
            return Plot(x, y, [Line("guide", [(x.low, 1), (x.high, 1)])], marks)
    return None


def outcomes(board: Board) -> list[OutcomeRow]:
    """Correct ones first, then failures from the most common down, then what is counted apart."""
    tallies = [Counter(map(_outcome, score.episodes)) for score in board.scores]
    total = sum(tallies, Counter())
    order = sorted(total, key=lambda kind: (_STANDINGS.index(kind[0]), -total[kind], kind))
    return [OutcomeRow(*kind, [tally[kind] for tally in tallies]) for kind in order]


def grid(board: Board) -> list[GridRow]:
    rows = []
    for problem, episodes in board.problems.items():
        groups = grouped(sorted(episodes, key=lambda e: e.sample), lambda e: e.entrant)
        cells = [
            GridCell([_chip(board, each, len(own) == 1) for each in own], _fastest(own))
            for own in (groups.get(score.entrant, []) for score in board.scores)
        ]
        solved = any(episode.standing == "correct" for episode in episodes)
        rows.append(GridRow(problem, cells, _fastest(episodes), solved))
    return sorted(rows, key=lambda row: natural(row.problem.name))


def ranking(board: Board) -> list[tuple[int | None, Summary]]:
    """Best first. Only kernels that were timed get a rank."""
    ranked = [episode for episode in board.episodes if episode.timed]
    ranked.sort(key=lambda episode: rank(True, episode.timed.speedup if episode.timed else None))
    others = [episode for episode in board.episodes if not episode.timed]
    others.sort(key=lambda e: (_STANDINGS.index(e.standing), e.entrant, e.sample))
    return [*enumerate(ranked, start=1), *((None, episode) for episode in others)]


def natural(name: str) -> list[tuple[str, int]]:
    """A sort key by which problem 9 comes before problem 10."""
    return [(text, int(n or -1)) for text, n in re.findall(r"([^0-9]*)([0-9]{0,9})", name)]


def _fastest(episodes: Sequence[Summary]) -> Timed | None:
    timings = (episode.timed for episode in episodes if episode.timed)
    return max(timings, key=lambda timed: timed.speedup, default=None)


def _chip(board: Board, episode: Summary, has_room: bool) -> Chip:
    _, label, reason = _outcome(episode)
    title = f"Sample {episode.sample}: {label}" + (f", {reason}" if reason else "")
    if timed := episode.timed:
        heat = sum(timed.speedup > step for step in _HEAT_STEPS)
        text = f"{units.figure(timed.speedup, 3 if has_room else 2)}×"
        return Chip(episode.page, f"correct heat-{heat}", text + board.mark(episode), title)
    text = SIGNS[episode.standing] + (f" {label}" if has_room else "")
    return Chip(episode.page, episode.standing, text, title)


def _outcome(episode: Summary) -> tuple[Standing, str, str]:
    if episode.standing != "correct":
        return episode.standing, episode.label, episode.reason or ""
    speed = comparison(episode.timed.interval) if episode.timed else "not timed"
    return episode.standing, episode.label, speed


def _times(value: float) -> str:
    return f"{value:g}×"


def _round_count(value: float) -> str:
    return re.sub(r"\.0+(?=\D)", "", units.compact(value))


def _fast_note(p: int, share: float) -> str:
    return f"fast_{p} is {units.whole_share(share)}"
