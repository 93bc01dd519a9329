"""What every Python entry point needs: its arguments as records, judges, and an event loop."""

import asyncio
import atexit
import contextlib
import os
import threading
from collections.abc import Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, TypeVar

from kettle.common.errors import UsageError
from kettle.common.text import plain_lines
from kettle.executor.opening import open_executor
from kettle.executor.pool import Pool
from kettle.problems.catalog import find_problem
from kettle.problems.source import read_source
from kettle.records.base import parse_user_input
from kettle.records.job import Baseline, Limits, Precision, Problem, Settings

T = TypeVar("T")
PathLike = str | os.PathLike[str]
Source = PathLike  # text if it has a line break, else a path or a built-in name

_WIND_DOWN_S = 30
_FIELDS = {"size": "sizes", "baseline": "baselines"}


class Grading(TypedDict, total=False):
    """The command line's shared options, as keywords."""

    precision: Precision
    size: str | Sequence[str]
    baseline: Baseline | Sequence[Baseline]
    timing: bool
    classic: bool
    strict: bool
    energy: bool
    seed: int | None
    world_size: int
    timeout: float
    limits: Mapping[str, float]
    require_sandbox: bool


def settings_from(grading: Grading) -> Settings:
    if unknown := sorted(set(grading) - set(Grading.__annotations__)):
        known = ", ".join(Grading.__annotations__)
        raise UsageError(f"Unknown setting {unknown[0]!r}. Those of grading are: {known}.")
    values: dict[str, Any] = dict(grading)
    for keyword, field in _FIELDS.items():
        if (names := values.pop(keyword, None)) is not None:
            values[field] = names.replace(",", " ").split() if isinstance(names, str) else names
    limits = dict(values.pop("limits", {}))
    if "timeout" in values:
        limits["run_s"] = values.pop("timeout")
    return parse_user_input(Settings, limits=parse_user_input(Limits, **limits), **values)


def problem_from(problem: Source) -> Problem:
    if isinstance(problem, str) and "\n" in problem:
        return Problem(name="problem", source=plain_lines(problem))
    if not isinstance(problem, str | os.PathLike):
        raise UsageError(
            f"A problem is a path, a built-in name or source text, not a {type(problem).__name__}. "
            "kettle.new makes a problem file from a module."
        )
    return find_problem(os.fspath(problem))


def solution_from(solution: Source, limits: Limits) -> str:
    if isinstance(solution, str) and ("\n" in solution or not solution):
        return solution
    if not isinstance(solution, str | os.PathLike):
        raise UsageError(f"A solution is a path or source text, not a {type(solution).__name__}.")
    return read_source(Path(solution).expanduser(), limits.source_bytes)


def paths_from(paths: PathLike | Sequence[PathLike]) -> tuple[Path, ...]:
    several = [paths] if isinstance(paths, str | os.PathLike) else paths
    return tuple(Path(path).expanduser().absolute() for path in several)


def shared_executor(
    device: str, readable: PathLike | Sequence[PathLike] = (), scheduler: str | None = None
) -> Pool:
    """Its judges stay warm for the next call, until Python exits."""
    folders = paths_from(readable)
    with _shared.lock:
        if (key := (device, folders, scheduler)) not in _shared.executors:
            opening = open_executor(device, scheduler=scheduler, readable=folders)
            _shared.executors[key] = _shared.closing.enter_context(opening)
        return _shared.executors[key]


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """Run it on a loop of our own, since a notebook's is already running."""
    with _shared.lock:
        if _shared.loop is None:
            _shared.loop = asyncio.new_event_loop()
            threading.Thread(target=_shared.loop.run_forever, daemon=True).start()
    ended = threading.Event()

    async def watched() -> T:
        try:
            return await work
        finally:
            ended.set()

    future = asyncio.run_coroutine_threadsafe(watched(), _shared.loop)
    try:
        return future.result()  # jobs and episodes have their own deadlines
    finally:
        if future.cancel():  # on Ctrl-C, which an episode has yet to log
            ended.wait(_WIND_DOWN_S)


class _Shared:
    def __init__(self) -> None:
        self._parents: list[contextlib.ExitStack] = []
        self._reset()
        # Plain atexit comes after Python has waited for the threads that listen to the judges.
        getattr(threading, "_register_atexit", atexit.register)(lambda: self.closing.close())
        if hasattr(os, "register_at_fork"):  # a child has none of the threads
            os.register_at_fork(after_in_child=self._leave_to_parent)

    def _reset(self) -> None:
        self.lock = threading.Lock()
        self.executors: dict[object, Pool] = {}
        self.closing = contextlib.ExitStack()
        self.loop: asyncio.AbstractEventLoop | None = None

    def _leave_to_parent(self) -> None:
        self._parents.append(self.closing)  # once collected, it would close the parent's judges
        self._reset()


_shared = _Shared()
