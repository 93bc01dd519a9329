"""The kernels of a run that were found correct, the fastest first."""

from dataclasses import replace
from pathlib import Path

from kettle.common.errors import UsageError
from kettle.problems.formats.table import FORMATS
from kettle.problems.source import clean_solution
from kettle.runs.candidate import Candidate, ranked
from kettle.runs.episode_log import EpisodeLog, best_kernels
from kettle.runs.folder import RunFolder

_MOST_LISTED = 10


def find_candidates(run: Path, problem: str | None) -> dict[str, list[Candidate]]:
    """By the problem's name; never empty. `problem` is that name, its end, or its file."""
    if not RunFolder(run).logs():
        raise UsageError(f"{run} is not a run folder: it holds no episode.")
    found: dict[str, list[EpisodeLog]] = {}
    for _, log in RunFolder(run).episodes():
        found.setdefault(log.started.problem.name, []).append(log)
    if problem is not None:
        found = {name: found[name] for name in _named(problem, list(found))}
    kernels = {name: each for name, logs in found.items() if (each := _best_first(logs))}
    if not kernels:
        raise UsageError(f"{run} holds no correct kernel for {_listed(list(found))}.")
    return kernels


def _best_first(logs: list[EpisodeLog]) -> list[Candidate]:
    """Each episode's `best` leads, since another kernel's better time may have been luck."""
    bests = best_kernels(logs)
    distinct: dict[str, Candidate] = {}
    for each in [*bests, *ranked(each for log in logs for each in log.candidates())]:
        if each.is_correct and each.solution:
            solution = clean_solution(
                each.solution, FORMATS[each.started.problem.format].entry_name
            )
            distinct.setdefault(solution, replace(each, solution=solution))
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
