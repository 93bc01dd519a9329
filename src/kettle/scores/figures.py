"""The figures of one entrant. Each is averaged over a problem's samples, then over problems."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

from kettle.records.baselines import OTHER_BASELINES
from kettle.records.job_record import TimingMethod
from kettle.scores.estimators import Figure, best_of, geometric_mean, mean, rate
from kettle.scores.summary import Subject, Summary, Timed

THRESHOLDS = (0, 1, 1.5, 2)

Problems = Sequence[Sequence[Summary]]  # of each problem, the episodes that count
Figures = dict[str, Figure]
_Reading = Callable[[Summary], float | None]


def untimed_figures(problems: Problems, sound: Problems, ks: Sequence[int]) -> Figures:
    """Those that kettle's timing method has no part in. `sound` leaves out degenerate problems."""
    figures = {
        "correct": rate(_means(problems, _is_correct)),
        **{f"pass_at_{k}": rate(_bests(problems, k, _is_correct)) for k in ks if k > 1},
        "tokens": mean(_means(problems, lambda episode: episode.tokens)),
        "cost_usd": mean(_means(problems, lambda episode: episode.cost_usd)),
        "wall_clock_s": mean(_means(problems, lambda episode: episode.seconds)),
    }
    episodes = [episode for samples in problems for episode in samples]
    if any(episode.classic_pass is not None for episode in episodes):
        figures["classic_correct"] = rate(_means(problems, lambda e: bool(e.classic_pass)))
    if any(episode.classic_speedup for episode in episodes):
        for p in THRESHOLDS[1:]:
            figures[f"classic_fast_{p}"] = rate(_means(problems, _classic_above(p)))
        logarithms = _means(sound, lambda episode: _log(episode.classic_speedup))
        figures["classic_speedup"] = geometric_mean(logarithms)
    return _measured(figures)


def of_known_speed(problems: Problems) -> Problems:
    """Without untimed kernels. A problem solved by those alone goes too: it would look failed."""
    return [
        [episode for episode in samples if not episode.is_untimed]
        for samples in problems
        if any(e.timed for e in samples) or not any(e.is_untimed for e in samples)
    ]


def gains(sound: Problems) -> dict[Subject, float]:
    """Each problem's part in `speedup_overall`, as a logarithm."""
    return {samples[0].problem: fmean(map(_gain(None), samples)) for samples in sound}


def timed_figures(
    problems: Problems, sound: Problems, ks: Sequence[int], method: TimingMethod | None = None
) -> Figures:
    """Of problems `of_known_speed`: of all kernels, or of those timed by one method.

    A failure has no method, so shares are of all episodes, and those of the methods add up.
    """
    speedup = _reading(lambda timed: timed.speedup, method)

    def over(baseline: str) -> Figure | None:
        read = _reading(lambda timed: _log(timed.over.get(baseline)), method)
        return geometric_mean(_means(sound, read))

    figures = {
        "speedup_overall": geometric_mean(list(gains(sound).values())),
        **{f"fast_{p}": rate(_means(problems, _above(p, speedup))) for p in THRESHOLDS},
        "speedup_eager": geometric_mean(_means(sound, lambda episode: _log(speedup(episode)))),
        **{f"speedup_{other.name}": over(other.name) for other in OTHER_BASELINES},
        "sol": mean(_means(sound, _reading(lambda timed: timed.sol, method))),
        **{f"best_of_{k}": geometric_mean(_bests(sound, k, _gain(method))) for k in ks},
    }
    return _measured(figures)


def fast_curve(problems: Problems) -> list[tuple[float, float]]:
    """fast_p for every p: at each speedup, in rising order, the share that is faster still."""
    problems = of_known_speed(problems)
    weighted = sorted(
        (episode.timed.speedup, 1 / len(samples) / len(problems))
        for samples in problems
        for episode in samples
        if episode.timed
    )
    share = math.fsum(weight for _, weight in weighted)
    curve = [(0.0, share)]
    for value, weight in weighted:
        share -= weight
        curve.append((value, max(0.0, share)))
    return curve


def _means(problems: Problems, read: _Reading) -> list[float]:
    readings = ([v for v in map(read, samples) if v is not None] for samples in problems)
    return [fmean(values) for values in readings if values]


def _bests(problems: Problems, k: int, read: Callable[[Summary], float]) -> list[float]:
    return [best_of(k, list(map(read, samples))) for samples in problems if len(samples) >= k]


def _is_correct(episode: Summary) -> float:
    return episode.standing == "correct"


def _reading(read: Callable[[Timed], float | None], method: TimingMethod | None) -> _Reading:
    return lambda e: read(e.timed) if e.timed and method in (None, e.timed.method) else None


def _gain(method: TimingMethod | None) -> Callable[[Summary], float]:
    """Nobody would replace PyTorch by a slower kernel or a wrong one."""
    speedup = _reading(lambda timed: timed.speedup, method)
    return lambda episode: math.log(max(1.0, speedup(episode) or 0))


def _above(p: float, read: _Reading) -> _Reading:
    return lambda episode: (read(episode) or 0) > p


def _classic_above(p: float) -> _Reading:
    return lambda episode: (episode.classic_speedup or 0) > p if episode.classic_asked else None


def _log(ratio: float | None) -> float | None:
    return None if ratio is None else math.log(ratio)


def _measured(figures: dict[str, Figure | None]) -> Figures:
    return {name: figure for name, figure in figures.items() if figure}
