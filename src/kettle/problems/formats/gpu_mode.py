"""GPU MODE's format: `task.yml` names the files, and lists the tests and the benchmarks."""

import functools
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from kettle.common.errors import UsageError
from kettle.problems.formats.documents import Document, load_yaml, spelled, validated
from kettle.problems.formats.format import (
    LIMIT_BYTES,
    Format,
    ProblemFile,
    Score,
    folder_name,
    marked_folders,
)
from kettle.problems.replies import defines
from kettle.problems.source import read_source, read_text
from kettle.records.formats import PassRule
from kettle.records.job import Problem, Workload
from kettle.records.result import Timing, geomean

TASK, REFERENCE = "task.yml", "reference.py"
_NEEDED = ("ref_kernel", "generate_input", "check_implementation")
_Plain = bool | int | float | str | None
Arguments = dict[str, _Plain | list[_Plain]]


class _File(Document):
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
    source: str


class _Config(Document):
    main: str = "eval.py"


class Task(Document):
    files: tuple[_File, ...]
    description: str = ""
    config: _Config = Field(default_factory=_Config)
    tests: tuple[Arguments, ...] = ()
    benchmarks: tuple[Arguments, ...] = ()
    ranking_by: Literal["last", "mean", "geom"] = "last"
    multi_gpu: bool = False

    @property
    def cases(self) -> dict[str, Arguments]:
        kinds = ("test", self.tests), ("benchmark", self.benchmarks)
        return {f"{kind}-{n}": case for kind, cases in kinds for n, case in enumerate(cases, 1)}

    @property
    def modules(self) -> list[_File]:
        """Neither the solution, nor the harness that kettle stands in for."""
        python = (file for file in self.files if file.name.endswith(".py"))
        return [f for f in python if f.source != "@SUBMISSION@" and f.name != self.config.main]


@functools.lru_cache(maxsize=8)
def task_in(text: str, name: str = TASK) -> Task:
    return validated(Task, load_yaml(text, name), name)


def _find(place: Path) -> Iterator[ProblemFile]:
    for folder in marked_folders(place, TASK, (REFERENCE,)):
        yield ProblemFile(GPU_MODE.name, folder / TASK, folder_name(place, folder))


def _read(file: ProblemFile) -> Problem:
    files = {TASK: read_text(file.path, LIMIT_BYTES)}
    for module in task_in(files[TASK], str(file.path)).modules:
        path = file.path.parent / module.source
        # Its text reaches prompts and reports, so a task must not name just any file.
        if "\0" in module.source or path.resolve().suffix != ".py":
            raise UsageError(f"{file.path}: the source of {module.name} is not a Python file.")
        files[module.name] = read_source(path, LIMIT_BYTES)
    return _assemble(file.name, files, str(file.path))


def _assemble(name: str, files: Mapping[str, str], where: str = TASK) -> Problem:
    names = [module.name for module in task_in(files[TASK], where).modules]
    if REFERENCE not in names:
        raise UsageError(f"{where} does not list {REFERENCE} among its `files`.")
    if missing := [each for each in names if each not in files]:
        raise UsageError(f"{where} lists {missing[0]}, which is missing.")
    others = {each: files[each] for each in (TASK, *names) if each != REFERENCE}
    return Problem(name=name, source=files[REFERENCE], files=others, format=GPU_MODE.name)


def _workloads(problem: Problem) -> dict[str, Workload]:
    task, obstacle = task_in(problem.files[TASK]), None
    if not any(defines(problem.source, name) for name in _NEEDED):
        message = f"Only its own eval.py can run this task: it has no {' or '.join(_NEEDED)}."
        obstacle = "unsupported", message
    return {
        name: Workload(
            name=name,
            source=problem.source,
            sizes_key=name,
            values=spelled({key: value for key, value in case.items() if key != "seed"}),
            timed=name.startswith("benchmark"),
            world_size=ranks if isinstance(ranks := case.get("world_size"), int) else None,
            obstacle=obstacle,
            rule=PassRule(by_checker=True, any_dtype=True),
        )
        for name, case in task.cases.items()
    }


def _score(problem: Problem, timings: Mapping[str, Timing]) -> Score:
    times_us = [timing.solution.mean_us for timing in timings.values()]
    return {
        "last": Score(times_us[-1], "μs at the last benchmark"),
        "mean": Score(statistics.fmean(times_us), "μs, the mean of the benchmarks"),
        "geom": Score(geomean(times_us), "μs, the geometric mean of the benchmarks"),
    }[task_in(problem.files[TASK]).ranking_by]


def _notes(problem: Problem) -> str:
    description = task_in(problem.files[TASK]).description.strip()
    types = problem.files.get("task.py", "").strip()
    return f"{description}\n\ntask.py reads:\n\n```python\n{types}\n```" if types else description


GPU_MODE = Format(
    name="gpu_mode",
    benchmark="GPU MODE",
    find=_find,
    read=_read,
    from_files=lambda files: _assemble("problem", files) if TASK in files else None,
    workloads=_workloads,
    definitions=_NEEDED,
    entry_name="custom_kernel",
    timed="all",
    is_function=True,
    takes_one_argument=True,
    shared_as=REFERENCE,
    score=_score,
    notes=_notes,
)
