"""Whether a kernel beats the best of what a user could run in its place."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kettle.common import units
from kettle.records.baselines import OTHER_BASELINES
from kettle.records.result import Result
from kettle.scores.headline import comparison

_VERBS = {"faster": "beats", "slower": "does not beat", "cannot tell": "ties with"}


class Standing(NamedTuple):
    beats: bool
    sentence: str


def against_best_baseline(result: Result | None) -> Standing | None:
    """None unless torch.compile was tried: beating eager PyTorch alone says too little."""
    if result is None or (eager := result.gain) is None:
        return None
    missing = [row for row in OTHER_BASELINES if row.failed_flag in result.flags]
    if not any(row.compile_mode for row in (*result.other_gains, *missing)):
        return None
    timed = {"eager PyTorch": eager} | {row.title: each for row, each in result.other_gains.items()}
    title, best = min(timed.items(), key=lambda item: item[1].speedup)
    reading = comparison(best.speedup_ci)
    figures = f"{units.ratio(best.speedup)} ({units.interval(best.speedup_ci)})"
    if missing:
        left_out = " and ".join(row.title for row in missing)
        gap = f"The best baseline is unknown, since {left_out} could not be timed."
        return Standing(False, f"{gap} The kernel {_VERBS[reading]} {title}: {figures}.")
    sentence = f"The kernel {_VERBS[reading]} the best baseline, {title}: {figures}."
    return Standing(reading == "faster", sentence)


def closing_lines(results: Mapping[str, Result | None]) -> Iterator[str]:
    """One for each problem that has a standing, and a count if there are several problems."""
    standings = {name: s for name, each in results.items() if (s := against_best_baseline(each))}
    for name, standing in standings.items():
        yield f"{name}: {standing.sentence}"
    if standings and len(results) > 1:
        wins = sum(standing.beats for standing in standings.values())
        yield f"A kernel beats the best baseline on {wins} of {len(results)} problems."
