"""How each figure is titled, written and explained, for pages and the terminal alike."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from kettle.common import units
from kettle.records.baselines import OTHER_BASELINES
from kettle.scores.boards import Board, Score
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
    solved_only: bool = False

    @property
    def is_classic(self) -> bool:
        return self.name.startswith("classic_")

    def value(self, score: Score) -> str:
        """With a dagger if it holds kernels that were timed by another method."""
        mark = "†" if score.by_other_method and self.name == "speedup_overall" else ""
        return _FORMATS[self.kind](score.figures[self.name].value) + mark

    def over(self, score: Score) -> str:
        """How many problems the figure is of, unless it is of all."""
        count = score.figures[self.name].problems
        if self.solved_only:
            return f"{count:,} solved"
        return "" if count == len(score.problems) else f"{count:,} of {len(score.problems):,}"

    def interval(self, score: Score) -> str:
        figure = score.figures[self.name]
        if figure.interval is None:
            return ""
        low, high = figure.interval
        if self.kind == "share":
            return f"{math.floor(100 * low)}–{math.ceil(100 * high)}"
        if self.kind == "ratio":
            return units.interval(figure.interval)
        return "–".join(map(_FORMATS[self.kind], figure.interval))


INTERVALS = (
    "Below each figure is its 95 % interval, from five problems on, and the number of problems if "
    "that is not all of them."
)
OTHER_METHOD = "Timed by another method than most, as a kernel that waits for the device is."
_OVERALL = (
    "Overall",
    "speedup_overall, which ranks the rows: the geometric mean of the speedup over eager PyTorch "
    "on all problems. A failed or slower kernel counts as 1×. Degenerate and untimed problems are "
    "left out.",
)
_CORRECT = "Correct", "The share of correct samples, averaged over all problems."
_FAST = (
    "fast_p",
    "The share that is correct and more than p times as fast as eager PyTorch, averaged over all "
    "problems.",
)
_SPEEDUP = (
    "vs a baseline",
    "The geometric mean of the speedup, over solved problems only. Solving fewer can raise it, so "
    "it does not compare rows. Degenerate and untimed problems are left out.",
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
    "The same figure by KernelBench's test and timer, whatever kettle's verdict.",
)
_SPENT = "Tokens, cost, time", "The mean for one episode, over the problems where it was recorded."


def views(board: Board, scores: Sequence[Score]) -> dict[str, list[Column]]:
    """Groups of columns, without the figures that nobody has."""
    known = {name for score in scores for name in score.figures}
    correct = Column("correct", "Correct", "share", _CORRECT)
    fast = [Column(f"fast_{p}", f"fast_{p}", "share", _FAST) for p in THRESHOLDS[1:]]
    eager = Column("speedup_eager", "vs eager", "ratio", _SPEEDUP, solved_only=True)
    groups = {
        "Scores": [
            Column("speedup_overall", "Overall", "ratio", _OVERALL),
            correct,
            *fast,
            eager,
            *(
                replace(eager, name=f"speedup_{other.name}", title=f"vs {other.name}")
                for other in OTHER_BASELINES
            ),
            Column("sol", "SOL", "share", _SOL, solved_only=True),
        ],
        "Samples": [
            Column("correct", "pass@1", "share", _PASS),
            *(Column(f"pass_at_{k}", f"pass@{k}", "share", _PASS) for k in board.ks[1:]),
            *(Column(f"best_of_{k}", f"best of {k}", "ratio", _BEST) for k in board.ks),
        ],
        "Classic": [
            column
            for ours in (correct, *fast, eager)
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
    if not any(episode.classic_asked for episode in board.episodes):
        del groups["Classic"]
    kept = {view: [c for c in columns if c.name in known] for view, columns in groups.items()}
    return {view: columns for view, columns in kept.items() if columns or view == "Scores"}


def _classic(ours: Column) -> Column:
    name = f"classic_{ours.name.removesuffix('_eager')}"
    return replace(ours, name=name, title="Classic", meaning=_CLASSIC)


def remarks(score: Score) -> list[str]:
    """All that keeps a row from being a plain count of submissions on every problem."""
    untimed = f"{score.untimed:,} correct but untimed"
    said = {
        f"{score.not_started or 0:,} not started": score.not_started,
        units.count(score.degenerate, "degenerate problem"): score.degenerate,
        untimed + (f" ({score.disturbed:,} disturbed)" if score.disturbed else ""): score.untimed,
        units.count(score.fallbacks, "fallback"): score.fallbacks,
        f"† {score.by_other_method:,} timed by another method": score.by_other_method,
        f"apart: {set_apart(score)}": score.apart.total(),
    }
    return [remark for remark, count in said.items() if count]


def set_apart(score: Score) -> str:
    """The episodes that count neither for nor against the model."""
    return ", ".join(
        f"{count:,} unfinished" if why == "unfinished" else units.count(count, f"{why} fault")
        for why, count in sorted(score.apart.items())
    )
