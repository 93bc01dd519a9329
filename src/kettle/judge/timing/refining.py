"""Further samples of short calls on a GPU, at a twentieth of the cost of a round.

Their outputs are not checked, so they count only where they agree with the rounds.
"""

import statistics as stats
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from kettle.judge.timing import statistics
from kettle.judge.timing.rounds import Rounds
from kettle.judge.timing.series import Series
from kettle.judge.workers.handle import Fault
from kettle.judge.workers.reference import Reference
from kettle.records.job_record import JobFailed
from kettle.wire import protocol, replies

AFTER_ROUNDS = 3
_SHORT_US = 500
_CALLS, _TURNS = 24, 4
_UNEVEN_US = 20  # below this, a few samples may agree by chance: slow pages give them two levels
_AGREEMENT, _AGREEMENT_US = 1.15, 0.5


def refine(
    rounds: Rounds,
    sides: Sequence[Series],
    guard: Callable[[Series], AbstractContextManager[None]],
) -> bool:
    """Gives finer samples to all sides, or to none. `guard` may swallow a side's failure.

    In a group, a baseline's new samples are joined by those that it gave beside earlier solutions.
    """
    checker = rounds.checker
    if (
        any(series.median_us > _SHORT_US for series in sides)
        # The gaps after a wait depend on the host's load, which only the rounds can notice.
        or not all(series.held for series in sides if series is not rounds.solution)
        or not (checker.survey.repeatable and rounds.all_variable)
        or checker.reference.keeps_state
        or checker.settings.world_size > 1
    ):
        return False
    group = checker.reference.group
    earlier_us = group.samples_us if group else {}
    names = {s: (s.side.worker.scratch, checker.reference.workload.name) for s in sides}
    samples_us: dict[Series, list[float]] = {series: [] for series in sides}
    for turn in range(_TURNS):
        for series, own_us in samples_us.items():
            if _has_enough(own_us, turn):
                continue
            new_us = None
            with guard(series):
                new_us = _sample(rounds, series, first=turn * _CALLS)
            if new_us is None:
                return False
            own_us += new_us
            if len(own_us) < _CALLS / 2 or not _agrees(stats.median(own_us), series.times_us):
                return False
            if turn == 0 and _overlap(own_us, theirs_us := earlier_us.get(names[series], [])):
                own_us[:0] = theirs_us
    for series in sides:
        series.finer_us = samples_us[series]
        if isinstance(series.side, Reference):
            earlier_us[names[series]] = series.finer_us[-(_TURNS - 1) * _CALLS :]
    return True


def _has_enough(samples_us: Sequence[float], turn: int) -> bool:
    if turn == 0 or (len(samples_us) <= _CALLS and stats.median(samples_us) < _UNEVEN_US):
        return False
    return len(samples_us) >= _TURNS * _CALLS or statistics.is_fine(samples_us)


def _overlap(first_us: Sequence[float], second_us: Sequence[float]) -> bool:
    """Whether their medians may be the same."""
    if not second_us:
        return False
    lows, highs = zip(*map(statistics.median_interval, (first_us, second_us)), strict=True)
    return bool(max(lows) <= min(highs))


def _sample(rounds: Rounds, series: Series, first: int) -> list[float]:
    side = series.side
    request = protocol.TimeCalls(
        inputs=side.give(rounds.base), calls=_CALLS, first=first, hold_s=series.hold_s
    )
    try:
        sampled = side.ask(request, replies.Sampled, "when called in a loop")
    except JobFailed as failed:  # it may object to its weights' moving
        if isinstance(failed.__cause__, Fault) and failed.__cause__.worker_usable:
            return []
        raise
    return [m.time_us for m in sampled.measurements[:_CALLS] if m.held or not series.held]


def _agrees(median_us: float, rounds_us: Sequence[float]) -> bool:
    low_us, high_us = min(rounds_us) / _AGREEMENT, max(rounds_us) * _AGREEMENT
    return low_us - _AGREEMENT_US <= median_us <= high_us + _AGREEMENT_US
