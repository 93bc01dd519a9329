"""kettle eval --traces: a result as SOL-ExecBench's or flashinfer-bench's traces."""

import json
from pathlib import Path

from kettle.common.errors import UsageError
from kettle.executor.grader import Grader
from kettle.problems.formats.sol import FLASHINFER, SOL
from kettle.problems.formats.traces import trace_of
from kettle.problems.solutions import solution_files
from kettle.problems.source import clean_solution
from kettle.problems.workloads import select_workloads
from kettle.records.job import Job, Problem, Settings
from kettle.records.result import Result


def check_traceable(path: Path, problem: Problem, settings: Settings) -> None:
    """Before any time is spent on grading."""
    if problem.format not in (SOL.name, FLASHINFER.name):
        raise UsageError("--traces is for the problems of SOL-ExecBench and flashinfer-bench.")
    if not settings.timing or settings.timed == "last":
        raise UsageError("A trace that passes needs its time, so --traces times every workload.")
    if select_workloads(problem, settings.sizes)[0].name is None:
        raise UsageError(f"{problem.name} has no workloads to write traces for.")
    _append(path, "")


async def write_traces(path: Path, name: str, job: Job, result: Result, grader: Grader) -> str:
    """Adds to the file, and says what it added. `name` is for a solution that has none."""
    sizes = [str(workload.name) for workload in select_workloads(job.problem, job.settings.sizes)]
    results = dict.fromkeys(sizes, result)
    if result.verdict not in ("correct", "compile_error"):
        # Grading stopped at the first failure and kept no time, so the others go one by one.
        failed = [row.name for row in result.workloads if row.verdict == result.verdict]
        others = [size for size in sizes if size not in failed]
        settings = (job.settings.model_copy(update={"sizes": (size,)}) for size in others)
        jobs = [job.model_copy(update={"settings": each}) for each in settings]
        results |= zip(others, await grader.grade_many(jobs), strict=True)
    traces = [trace_of(job.problem, _name(job) or name, *pair) for pair in results.items()]
    _append(path, "".join(f"{json.dumps(trace)}\n" for trace in traces))
    added = f"Added {len(traces)} trace(s) to {path}."
    if open_ended := sum(trace["evaluation"] is None for trace in traces):
        return f"{added} {open_ended} have no evaluation, as they were not graded or not timed."
    return added


def _name(job: Job) -> str | None:
    try:
        files = solution_files(clean_solution(job.solution), SOL)
    except UsageError:  # the result says so
        return None
    return files.manifest.name if files and files.manifest else None


def _append(path: Path, text: str) -> None:
    try:
        with path.open("a+b") as file:
            if text and file.tell():
                file.seek(-1, 2)
                text = text if file.read(1) == b"\n" else f"\n{text}"
            file.write(text.encode())
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error
