"""An episode's best speedup turn by turn, against the best baseline and the floor."""

import math
from collections.abc import Iterator, Sequence

from kettle.common import units
from kettle.records.job_record import BLAMELESS
from kettle.records.result import Result, geomean
from kettle.report.plots import Axis, Line, Mark, Plot, log_axis
from kettle.runs.episode_log import EpisodeLog
from kettle.runs.turns import Attempt

_TIMED, _PROFILED = 0, 2  # their series
_MOST_TICKS = 10


def progress(episode: EpisodeLog) -> Plot | None:
    """None if nothing was timed, since a speedup needs eager PyTorch's time."""
    outcomes = [*(step.outcome for step in episode.steps), episode.result]
    timed = [each for each in outcomes if isinstance(each, Result) and each.timing]
    if not timed or not episode.turns:
        return None
    if not (marks := sorted(_kernels(episode, timed[-1]), key=lambda mark: mark.x)):
        return None
    last = max(episode.turns)
    turns = range(1, last + 1, math.ceil(max(1, last) / _MOST_TICKS))
    x = Axis("Turn", 0.5, last + 0.5, {turn: str(turn) for turn in turns}, logarithmic=False)
    best = [(marks[0].x, marks[0].y)]
    for mark in marks:
        best += [(mark.x, best[-1][1]), (mark.x, max(mark.y, best[-1][1]))]
    levels = list(_levels(timed))
    heights = [*(height for _, height, _ in levels), *(mark.y for mark in marks)]
    y = log_axis("Speedup over eager PyTorch", [*heights, 1.15 * max(heights)], "{:g}×".format)
    lines = [Line(kind, [(x.low, up), (x.high, up)], label=label) for kind, up, label in levels]
    return Plot(x, y, [*lines, Line("curve", [*best, (x.high, best[-1][1])], _TIMED)], marks)


def _kernels(episode: EpisodeLog, latest: Result) -> Iterator[Mark]:
    for attempt in episode.attempts.values():
        final = episode.result if attempt is episode.submitted else None
        if mark := _mark(attempt, final, latest):
            yield mark
    if not episode.submitted and episode.result and (speedup := episode.result.speedup):
        # A one-shot reply, which no tool was given.
        yield Mark("The reply", max(episode.turns), speedup, _TIMED, units.ratio(speedup))


def _mark(attempt: Attempt, final: Result | None, latest: Result) -> Mark | None:
    """Only of a kernel that passed every check it was given: a wrong one can have any speed."""
    outcomes = [*(step.outcome for step in attempt.steps), final]
    results = [o for o in outcomes if isinstance(o, Result) and o.verdict not in BLAMELESS]
    if not results or any(result.verdict != "correct" for result in results):
        return None
    turn = attempt.steps[0].turn
    name = f"Turn {turn}, {attempt.name}"
    if speedups := [result.speedup for result in results if result.speedup]:
        return Mark(name, turn, speedups[-1], _TIMED, units.ratio(speedups[-1]))
    timing, *other_sizes = latest.timings
    if other_sizes:  # a profile is of one size, and no estimate of the mean
        return None
    for profile in (step.profile for step in reversed(attempt.steps)):
        if profile and profile.time_us and profile.method == timing.method:
            speedup = timing.reference.median_us / profile.time_us
            return Mark(name, turn, speedup, _PROFILED, f"about {units.ratio(speedup)}, profiled")
    return None


def _levels(timed: Sequence[Result]) -> Iterator[tuple[str, float, str]]:
    """The CSS class, the speedup over eager PyTorch, and the label of each level line."""
    baselines = {"Eager PyTorch": 1.0} | {
        row.label: (result.speedup or 0) / other.speedup
        for result in timed
        for row, other in result.other_gains.items()
        if other.speedup > 0
    }
    name = max(baselines, key=baselines.__getitem__)
    yield "guide", baselines[name], f"Best baseline: {name}, {units.ratio(baselines[name])}"
    for result in reversed(timed):
        if floor_us := geomean(each.floor.time_us if each.floor else 0 for each in result.timings):
            most = result.medians_us[1] / floor_us
            yield "roof", most, f"At the floor: {units.ratio(most)}"
            return
