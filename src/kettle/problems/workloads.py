"""The sizes at which a problem can be graded."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from kettle.common.errors import UsageError
from kettle.problems.formats.table import FORMATS
from kettle.records.job import Problem, Settings, Workload

ALL = "all"
_OBSTACLES = {"missing_file": "a file is missing", "unsupported": "not supported"}


def named_workloads(problem: Problem) -> dict[str, Workload]:
    return FORMATS[problem.format].workloads(problem)


def sizes_in_brief(problem: Problem) -> str:
    """Another benchmark's are numbered, and some may be unable to run."""
    workloads = named_workloads(problem)
    if not FORMATS[problem.format].benchmark:
        return ", ".join(workloads)
    kinds = (list(names) for _, names in groupby(workloads, lambda name: name.rpartition("-")[0]))
    text = ", ".join(f"{k[0]} to {k[-1]}" if len(k) > 2 else ", ".join(k) for k in kinds)
    obstacles = Counter(each.obstacle[0] for each in workloads.values() if each.obstacle)
    for reason, count in obstacles.items():
        text += f" ({_OBSTACLES[reason]}{f' for {count}' if count < len(workloads) else ''})"
    return text or "(no workloads)"


def size_names(problem: Problem, names: Sequence[str]) -> tuple[str, ...]:
    """With `all` spelt out, unless the problem has a size of that name.

    Another benchmark's problem does not run as it is written, so there no names mean all.
    """
    if not names and FORMATS[problem.format].benchmark:
        return tuple(named_workloads(problem))
    if ALL not in names or ALL in (known := named_workloads(problem)):
        return tuple(names)
    return tuple(each for name in names for each in (known if name == ALL else [name]))


def times_all(problem: Problem, settings: Settings) -> bool:
    """Otherwise only the last workload is timed."""
    return (settings.timed or FORMATS[problem.format].timed) == ALL


def select_workloads(problem: Problem, names: Sequence[str]) -> list[Workload]:
    """With no names, the problem as it is written."""
    if not (names := size_names(problem, names)):
        lack = ("unknown_size", f"{problem.name} has no workloads.")
        obstacle = lack if FORMATS[problem.format].benchmark else None
        return [Workload(name=None, source=problem.source, obstacle=obstacle)]
    known = named_workloads(problem)
    if unknown := [name for name in names if name not in known]:
        choices = f"Its sizes are {', '.join(known)}." if known else "It declares no SIZES."
        raise UsageError(f"{problem.name} has no size {unknown[0]!r}. {choices}")
    *earlier, last = (known[name] for name in names)
    return [*earlier, last.model_copy(update={"timed": True})]
