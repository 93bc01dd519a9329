"""How each figure is titled, written and explained, for pages and the terminal alike."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from kettle.common import units
from kettle.scores.boards import Board, Score
from kettle.scores.estimators import Figure
from kettle.scores.figures import THRESHOLDS

_Kind = Literal["share", "ratio", "tokens", "dollars", "seconds"]
_FORMATS: dict[_Kind, Callable[[float], str]] = {
    "share": units.whole_share,
    "ratio": units.ratio,
    "tokens": units.compact,
    "dollars": units.dollars,
    "seconds": units.seconds,
}


@dataclass(frozen=True)
class Column:
    name: str  # of the figure
    title: str
    kind: _Kind
    meaning: tuple[str, str]  # a term and its definition, which several columns may share

    @property
    def is_classic(self) -> bool:
        return self.name.startswith("classic_")

    def value(self, figure: Figure) -> str:
        return _FORMATS[self.kind](figure.value)

    def interval(self, figure: Figure) -> str:
        if figure.interval is None:
            return ""
        low, high = figure.interval
        if self.kind == "share":
            return f"{math.floor(100 * low)}–{math.ceil(100 * high)}"
        if self.kind == "ratio":
            return units.interval(figure.interval)
        return "–".join(map(_FORMATS[self.kind], figure.interval))


_CORRECT = "Correct", "The share of correct samples, averaged over all problems."
_FAST = (
    "fast_p",
    "The share that is correct and more than p times as fast as eager PyTorch, averaged over all "
    "problems.",
)
_SPEEDUP = (
    "vs a baseline",
    "The geometric mean of the speedup, over the problems with a correct, timed kernel. Degenerate "
    "problems are left out.",
)
_SOL = (
    "SOL",
    "Speed of light: the least possible time over the measured time, averaged over the same "
    "problems as the speedup.",
)
_PASS = (
    "pass@k",
    "The chance that one of k samples is correct, by the unbiased estimator, averaged over the "
    "problems with at least k samples.",
)
_BEST = (
    "best of k",
    "The speedup of the fastest of k samples, by the unbiased estimator; a failed or slower kernel "
    "counts as 1×. The geometric mean over the problems with at least k samples, but for "
    "degenerate ones.",
)
_CLASSIC = (
    "Classic",
    "The same figure by KernelBench's test and timer, whatever kettle's verdict. Its speeds are "
    "recorded only under --classic.",
)
_SPENT = "Tokens, cost, time", "The mean for one episode, over the problems where it was recorded."


def views(board: Board, scores: Sequence[Score]) -> dict[str, list[Column]]:
    """Groups of columns, without the figures that nobody has."""
    known = {name for score in scores for _, figures in score.lines for name in figures}
    correct = Column("correct", "Correct", "share", _CORRECT)
    fast = [Column(f"fast_{p}", f"fast_{p}", "share", _FAST) for p in THRESHOLDS]
    eager = Column("speedup_eager", "vs eager", "ratio", _SPEEDUP)
    groups = {
        "Scores": [
            correct,
            *fast,
            eager,
            Column("speedup_compile", "vs compile", "ratio", _SPEEDUP),
            Column("speedup_start", "vs start", "ratio", _SPEEDUP),
            Column("sol", "SOL", "share", _SOL),
        ],
        "Samples": [
            Column("correct", "pass@1", "share", _PASS),
            *(Column(f"pass_at_{k}", f"pass@{k}", "share", _PASS) for k in board.ks[1:]),
            *(Column(f"best_of_{k}", f"best of {k}", "ratio", _BEST) for k in board.ks),
        ],
        "Classic": [
            column
            for ours in (correct, *fast[1:], eager)
            if (theirs := _classic(ours)).name in known
            for column in (ours, theirs)
        ],
        "Cost": [
            Column("tokens", "Tokens", "tokens", _SPENT),
            Column("cost_usd", "Cost", "dollars", _SPENT),
            Column("wall_clock_s", "Wall clock", "seconds", _SPENT),
        ],
    }
    if board.ks == [1]:
        del groups["Samples"]
    kept = {view: [c for c in columns if c.name in known] for view, columns in groups.items()}
    return {view: columns for view, columns in kept.items() if columns or view == "Scores"}


def _classic(ours: Column) -> Column:
    return Column(f"classic_{ours.name.removesuffix('_eager')}", "Classic", ours.kind, _CLASSIC)


def set_apart(score: Score) -> str:
    """The episodes that count neither for nor against the model."""
    return ", ".join(
        f"{count:,} unfinished" if why == "unfinished" else units.count(count, f"{why} fault")
        for why, count in sorted(score.apart.items())
    )
