"""Matching solution files to their problems by name."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from kettle.common.errors import UsageError
from kettle.problems.formats.table import FORMATS
from kettle.records.job import Problem

_KERNELBENCH = re.compile(r"level_(\d{1,9})_problem_(\d{1,9})_sample_(\d{1,9})_kernel\.py")
_SUFFIXES = (".py", ".cu", ".cpp", ".json")
_NAMED_BY_FOLDER = ("solution", "submission", "kernel")


def match_solutions(folder: Path, problems: Sequence[Problem]) -> dict[Path, Problem | None]:
    """Each Python file under `folder`, with the problem that its name points to.

    Other kinds of file count only where they are named for another benchmark's problem.
    """
    by_number: dict[tuple[int | None, int | None], list[Problem]] = defaultdict(list)
    by_ending: dict[tuple[str, ...], list[Problem]] = defaultdict(list)
    for problem in problems:
        by_number[problem.level, problem.number].append(problem)
        for ending in _endings(problem.name.split("/")):
            by_ending[ending].append(problem)

    def candidates(path: Path) -> list[Problem]:
        if found := _KERNELBENCH.fullmatch(path.name):
            return by_number[int(found[1]), int(found[2])]
        # NAME.py, or NAME.ANYTHING.py for several of one problem; folders tell namesakes apart.
        stems = (path.stem, path.stem.rpartition(".")[0])
        endings: Iterable[tuple[str, ...]] = (
            e for stem in stems for e in _endings([*path.parent.parts, stem])
        )
        if path.stem in _NAMED_BY_FOLDER:
            endings = chain(endings, _endings(path.parent.parts))
        return next((by_ending[ending] for ending in endings if by_ending[ending]), [])

    matches: dict[Path, Problem | None] = {}
    for path in sorted(path for path in folder.rglob("*") if path.suffix in _SUFFIXES):
        relative = path.relative_to(folder)
        if any(part.startswith(".") for part in relative.parts) or not path.is_file():
            continue
        fitting = candidates(relative)
        if path.suffix != ".py" and not any(FORMATS[each.format].benchmark for each in fitting):
            continue
        if len(fitting) > 1:
            raise UsageError(
                f"{path} fits both {fitting[0].name} and {fitting[1].name}. "
                "Choose among the problems by level or variant."
            )
        matches[path] = fitting[0] if fitting else None
    return matches


def kernelbench_sample(path: Path) -> int | None:
    """The sample in a KernelBench name, counted from 1 where KernelBench counts from 0."""
    found = _KERNELBENCH.fullmatch(path.name)
    return int(found[3]) + 1 if found else None


def _endings(parts: Sequence[str]) -> list[tuple[str, ...]]:
    """The longest first."""
    return [tuple(parts[start:]) for start in range(len(parts))]
