"""A search in rounds: where each kernel came from, and the speedup against tokens and time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kettle.common import units
from kettle.records.events import ModelReplied
from kettle.report.plots import Line, Mark, Plot, log_axis
from kettle.runs.episode_log import EpisodeLog, best_kernels
from kettle.scores.summary import Summary

_SERIES = 0


class Descendant(NamedTuple):
    name: str
    page: str
    speedup: float | None  # of its best kernel
    is_correct: bool
    parent: "Descendant | None"


@dataclass(frozen=True)
class SearchView:
    run: str
    episodes: list[Descendant]
    line_of_best: list[Descendant]  # from the first round on
    plots: dict[str, Plot]  # by what the speedup is drawn against


def searches(
    episodes: Sequence[Summary], log_of: Callable[[str], EpisodeLog | None]
) -> Iterator[SearchView]:
    """One for each run that took this problem past a first round."""
    for run in dict.fromkeys(each.entrant.run for each in episodes if each.round > 1):
        own = sorted(
            (e for e in episodes if e.entrant.run == run), key=lambda e: (e.round, e.sample)
        )
        if logs := {each.page: log for each in own if (log := log_of(each.page))}:
            yield _view(run, logs)


def _view(run: str, logs: dict[str, EpisodeLog]) -> SearchView:
    by_id: dict[str | None, Descendant] = {}
    for page, log in logs.items():
        best, start = log.best, log.started
        by_id[start.episode_id] = Descendant(
            _name(log), page, best.speedup if best else None, bool(best), by_id.get(start.parent)
        )
    line: list[Descendant] = []
    kernels = best_kernels(logs.values())
    ancestor = by_id[kernels[0].started.episode_id] if kernels else None
    while ancestor:
        line.insert(0, ancestor)
        ancestor = ancestor.parent
    return SearchView(run, list(by_id.values()), line, _plots(list(logs.values())))


def _plots(logs: list[EpisodeLog]) -> dict[str, Plot]:
    """A round takes as long as its longest episode, so a pause between starts does not count."""
    lengths_s: dict[int, float] = {}
    for log in logs:
        lengths_s[log.started.round] = max(log.seconds, lengths_s.get(log.started.round, 0))
    ends, replies = [], []
    for log in logs:
        began_s = sum(each for number, each in lengths_s.items() if number < log.started.round)
        for event, at_s in zip(log.events, log.clock_s, strict=True):
            if isinstance(event, ModelReplied) and (usage := event.reply.usage):
                replies.append((began_s + at_s, usage.input_tokens + usage.output_tokens))
        if (best := log.best) and best.speedup:
            ends.append((began_s + log.seconds, _name(log), best.speedup))
    ends.sort()
    by_tokens = [(sum(n for at_s, n in replies if at_s <= end[0]), *end[1:]) for end in ends]
    plots = {"time": _plot("Seconds", ends)} if ends else {}
    if ends and by_tokens[0][0]:
        plots["tokens"] = _plot("Tokens of all its episodes", by_tokens)
    return plots


def _plot(title: str, points: Sequence[tuple[float, str, float]]) -> Plot:
    marks = [Mark(name, x, speedup, _SERIES, units.ratio(speedup)) for x, name, speedup in points]
    x = log_axis(title, [mark.x for mark in marks], _tick)
    y = log_axis("Speedup over eager PyTorch", [mark.y for mark in marks], "{:g}×".format, 2)
    best = [(marks[0].x, marks[0].y)]
    for mark in marks:
        best += [(mark.x, best[-1][1]), (mark.x, max(mark.y, best[-1][1]))]
    return Plot(x, y, [Line("curve", [*best, (x.high, best[-1][1])], _SERIES)], marks)


def _tick(value: float) -> str:
    return f"{value:,.0f}" if value >= 1 else f"{value:g}"


def _name(log: EpisodeLog) -> str:
    return f"Round {log.started.round}, sample {log.started.sample}"
