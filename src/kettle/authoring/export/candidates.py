"""The kernels of a run that were found correct, the fastest first."""

import warnings
from dataclasses import dataclass
from pathlib import Path

from kettle.common.errors import UsageError
from kettle.problems.source import clean_solution
from kettle.records.events import EpisodeEnded, EpisodeStarted, ToolFinished
from kettle.records.result import Result
from kettle.runs.layout import event_logs, read_events

_MOST_LISTED = 10


@dataclass(frozen=True)
class Candidate:
    started: EpisodeStarted
    solution: str
    result: Result

    @property
    def speedup(self) -> float:
        return self.result.timing.speedup if self.result.timing else 0


def find_candidates(run: Path, problem: str | None) -> dict[str, list[Candidate]]:
    """By the problem's name; never empty. `problem` is that name, its end, or its file."""
    if not (logs := event_logs(run)):
        raise UsageError(f"{run} is not a run folder: it holds no episode.")
    found: dict[str, list[Candidate]] = {}
    for log in logs:
        try:
            events = read_events(log)
        except UsageError as error:
            warnings.warn(f"Left out: {error}", stacklevel=2)
            continue
        if not events or not isinstance(started := events[0], EpisodeStarted):
            continue
        kernels = found.setdefault(started.problem.name, [])
        for event in events:
            match event:
                case (
                    EpisodeEnded(result=Result() as result, solution=str(source))
                    | ToolFinished(outcome=Result() as result, solution=str(source))
                ) if result.verdict == "correct":
                    kernels.append(Candidate(started, clean_solution(source), result))
    if problem is not None:
        found = {name: found[name] for name in _named(problem, list(found))}
    if not any(found.values()):
        raise UsageError(f"{run} holds no correct kernel for {_listed(list(found))}.")
    return {name: _ranked(kernels) for name, kernels in found.items() if kernels}


def _ranked(kernels: list[Candidate]) -> list[Candidate]:
    distinct: dict[str, Candidate] = {}
    for kernel in sorted(kernels, key=lambda kernel: -kernel.speedup):
        distinct.setdefault(kernel.solution, kernel)
    return list(distinct.values())


def _named(wanted: str, names: list[str]) -> list[str]:
    stem = wanted.removesuffix(".py")
    ends = [n for n in names if f"/{n}".endswith(f"/{stem}") or f"/{stem}".endswith(f"/{n}")]
    if not ends:
        raise UsageError(f"The run has no problem {wanted!r}. It has {_listed(names)}.")
    return [stem] if stem in names else ends


def _listed(names: list[str]) -> str:
    rest = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")
