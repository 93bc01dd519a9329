"""The sizes at which a problem can be graded."""

from collections.abc import Sequence

from kettle.common.errors import UsageError
from kettle.problems.formats.table import FORMATS
from kettle.records.job import Problem, Workload


def named_workloads(problem: Problem) -> dict[str, Workload]:
    return FORMATS[problem.format].workloads(problem)


def select_workloads(problem: Problem, names: Sequence[str]) -> list[Workload]:
    """With no names, the problem as it is written. The last is the one that is timed."""
    if not names:
        return [Workload(name=None, source=problem.source)]
    known = named_workloads(problem)
    if unknown := [name for name in names if name not in known]:
        choices = f"Its sizes are {', '.join(known)}." if known else "It declares no SIZES."
        raise UsageError(f"{problem.name} has no size {unknown[0]!r}. {choices}")
    return [known[name] for name in names]
