"""Runs jobs on judges on this machine."""

import asyncio
import math
import threading
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kettle.common.cache import default_cache_dir
from kettle.common.errors import MachineError
from kettle.executor.base import Progress
from kettle.executor.host import (
    readable_folders,
    require_supported_system,
    select_device,
)
from kettle.executor.judge_process import JudgeProcess
from kettle.records.device import Machine
from kettle.records.job import Job, Problem
from kettle.records.job_record import Failure
from kettle.records.result import Outcome, failed_outcome
from kettle.sandbox.policy import clean_environment, left_exposed

# Of one group on one judge. A GPU does one at a time anyway, while a CPU runs trials side by side.
_MOST_TOGETHER_ON_CPU = 4


class SandboxWarning(UserWarning):
    pass


@dataclass(eq=False)
class _Bench:
    """A judge, and what it is doing or did last."""

    judge: JudgeProcess
    jobs: int = 0
    group: str | None = None
    problem: Problem | None = None
    is_healthy: bool = True


class _Ticket:
    """Lets the caller reach the judge that a job was given to."""

    def __init__(self) -> None:
        self.bench: _Bench | None = None
        self.cancelled = False
        self.drawn_at = time.monotonic()


class LocalExecutor:
    """Up to `judges` jobs at a time on one device. It belongs to no event loop.

    Each has a judge to itself, except that those of one group share one.
    """

    def __init__(
        self,
        device: str = "auto",
        judges: int = 1,
        cache_dir: Path | None = None,
        readable: Sequence[str | Path] = (),
    ):
        require_supported_system()
        self._readable = readable_folders(readable)
        self._kind, device_env = select_device(device)
        # Idle OpenMP threads would otherwise spin while a worker is being timed.
        self._env = clean_environment() | device_env | {"OMP_WAIT_POLICY": "PASSIVE"}
        self._cache_dir = cache_dir or default_cache_dir()
        self._lock = threading.Lock()
        self._closed = False
        self._benches: list[_Bench] = []  # the one that has been idle for longest comes first
        self._threads = ThreadPoolExecutor(judges, thread_name_prefix="kettle-judge")
        self._machine: Future[Machine] = self._threads.submit(self._greet_first_judge)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for bench in self._benches:
                bench.judge.interrupt()
        self._threads.shutdown(cancel_futures=True)
        while self._benches:
            self._benches.pop().judge.close()

    async def machine(self) -> Machine:
        return await asyncio.shield(asyncio.wrap_future(self._machine))

    async def submit(self, job: Job, progress: Progress | None = None) -> Outcome:
        ticket = _Ticket()
        work = self._threads.submit(self._run, job, progress or (lambda _: None), ticket)
        try:
            return await asyncio.wrap_future(work)
        except asyncio.CancelledError:
            with self._lock:
                ticket.cancelled = True
                if ticket.bench is not None:  # a group is cancelled as a whole
                    ticket.bench.is_healthy = False
                    ticket.bench.judge.interrupt()
            raise

    def _greet_first_judge(self) -> Machine:
        ticket, healthy = _Ticket(), False
        try:
            machine = self._take_judge(ticket).machine()
            healthy = True
        finally:
            self._give_back(ticket, healthy=healthy)
        if machine.sandbox_missing:
            missing = ", ".join(machine.sandbox_missing)
            message = f"This host lacks {missing}, so solutions are only partly confined."
            if exposed := left_exposed(machine.sandbox):
                message += f" They can reach {' and '.join(exposed)}."
            warnings.warn(message, SandboxWarning, stacklevel=1)
        return machine

    def _run(self, job: Job, progress: Progress, ticket: _Ticket) -> Outcome:
        healthy = False
        try:
            machine = self._machine.result()  # bounded by the judge's own deadline to start
            most = _MOST_TOGETHER_ON_CPU if machine.device.kind == "cpu" else math.inf
            judge = self._take_judge(ticket, job, most)
            judge.machine()
            queue_s = time.monotonic() - ticket.drawn_at
            outcome = judge.run(job, progress).after_waiting(queue_s)
            healthy = True
        except MachineError as error:
            failure = Failure(verdict="harness_error", reason="no_judge", message=str(error))
            outcome = failed_outcome(job.task, failure)
        finally:
            self._give_back(ticket, healthy=healthy)
        return outcome

    def _take_judge(self, ticket: _Ticket, job: Job | None = None, most: float = 1) -> JudgeProcess:
        """Its group's, or else one that has kept its problem's workers, or else any idle one."""
        group, problem = (job.group, job.problem) if job else (None, None)
        while True:
            with self._lock:
                if self._closed:
                    raise MachineError("The executor is closed.")
                if ticket.cancelled:
                    raise MachineError("The job was cancelled.")
                usable = [each for each in self._benches if each.is_healthy]
                idle = [each for each in usable if not each.jobs]
                choices = (
                    *(b for b in usable if group and b.group == group and b.jobs < most),
                    *(each for each in idle if each.problem == problem),
                    *idle,
                )
                bench = ticket.bench = choices[0] if choices else self._start_judge()
                bench.jobs, bench.group, bench.problem = bench.jobs + 1, group, problem
            if not choices or bench.judge.alive:
                return bench.judge
            self._give_back(ticket, healthy=False)

    def _start_judge(self) -> _Bench:
        judge = JudgeProcess(self._kind, self._cache_dir, self._env, self._readable)
        self._benches.append(_Bench(judge))
        return self._benches[-1]

    def _give_back(self, ticket: _Ticket, *, healthy: bool) -> None:
        with self._lock:
            bench, ticket.bench = ticket.bench, None
            if bench is None:
                return
            bench.jobs -= 1
            bench.is_healthy &= healthy
            self._benches.remove(bench)
            if bench.is_healthy or bench.jobs:
                self._benches.append(bench)
                return
        bench.judge.close()
