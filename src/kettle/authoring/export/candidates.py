"""The kernels to export: a file, or those of a run that were correct, the fastest first."""

from pathlib import Path

from kettle.authoring.export.checks import Offer
from kettle.authoring.new import CAPTURED
from kettle.common.errors import UsageError, spell
from kettle.problems.arguments import Source, paths_from, problem_from, solution_from
from kettle.problems.formats.table import FORMATS
from kettle.problems.source import clean_solution
from kettle.problems.workloads import ALL, select_workloads
from kettle.records.job import Settings
from kettle.runs.candidate import ranked
from kettle.runs.episode_log import EpisodeLog, best_kernels
from kettle.runs.folder import RunFolder

_MOST_LISTED = 10
_OF_THE_RUN = {"sizes": "size", "precision": "precision", "world_size": "world_size"}


def find_offers(first: Source, second: Source | None, given: Settings) -> dict[str, list[Offer]]:
    """From a run folder and perhaps one of its problems, or from a problem and a solution."""
    is_text = isinstance(first, str) and "\n" in first
    if second is None or (not is_text and RunFolder(paths_from(first)[0]).logs()):
        if fixed := sorted(given.model_fields_set & set(_OF_THE_RUN)):
            raise UsageError(
                f"A run's kernels are exported with the run's own {spell(_OF_THE_RUN[fixed[0]])}. "
                "To change it, export a problem and a solution."
            )
        if second is None and (is_text or Path(first).suffix == ".py"):
            raise UsageError("Give a solution after the problem, or give a run folder.")
        return find_candidates(Path(first).expanduser(), None if second is None else str(second))
    problem = problem_from(first)
    if not given.sizes and CAPTURED in problem.source:  # its sizes are the user's own calls
        given = given.model_copy(update={"sizes": (ALL,)})
    select_workloads(problem, given.sizes)  # refuses an unknown size
    entry_name = FORMATS[problem.format].entry_name
    solution = clean_solution(solution_from(second, given.limits), entry_name)
    origin = "the given text" if "\n" in str(second) else Path(second).name
    return {problem.name: [Offer(problem, solution, given, origin)]}


def find_candidates(run: Path, problem: str | None) -> dict[str, list[Offer]]:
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


def _best_first(logs: list[EpisodeLog]) -> list[Offer]:
    """Each episode's `best` leads, since another kernel's better time may have been luck."""
    bests = best_kernels(logs)
    distinct: dict[str, Offer] = {}
    for each in [*bests, *ranked(each for log in logs for each in log.candidates())]:
        if each.is_correct and each.solution:
            run = each.started
            solution = clean_solution(each.solution, FORMATS[run.problem.format].entry_name)
            kind = run.machine.device.kind
            offer = Offer(run.problem, solution, run.settings, run.episode_id, kind, run.model)
            distinct.setdefault(solution, offer)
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
