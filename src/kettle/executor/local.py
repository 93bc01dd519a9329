"""Runs jobs on judges on this machine."""

import asyncio
import threading
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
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
from kettle.records.job import Job
from kettle.records.job_record import Failure
from kettle.records.result import Outcome, failed_outcome
from kettle.sandbox.policy import clean_environment, left_exposed


class SandboxWarning(UserWarning):
    pass


class _Ticket:
    """Lets the caller reach the judge that a job was given to."""

    def __init__(self) -> None:
        self.judge: JudgeProcess | None = None
        self.cancelled = False
        self.drawn_at = time.monotonic()


class LocalExecutor:
    """Up to `judges` jobs at a time on one device. It belongs to no event loop."""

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
        self._judges: set[JudgeProcess] = set()
        self._idle: list[JudgeProcess] = []
        self._threads = ThreadPoolExecutor(judges, thread_name_prefix="kettle-judge")
        self._machine: Future[Machine] = self._threads.submit(self._greet_first_judge)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for judge in self._judges:
                judge.interrupt()
        self._threads.shutdown(cancel_futures=True)
        for judge in list(self._judges):
            self._retire(judge)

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
                if ticket.judge is not None:
                    ticket.judge.interrupt()
            raise

    def _greet_first_judge(self) -> Machine:
        judge = self._take_judge()
        try:
            machine = judge.machine()
        except MachineError:
            self._retire(judge)
            raise
        self._idle.append(judge)
        if machine.sandbox_missing:
            missing = ", ".join(machine.sandbox_missing)
            message = f"This host lacks {missing}, so solutions are only partly confined."
            if exposed := left_exposed(machine.sandbox):
                message += f" They can reach {' and '.join(exposed)}."
            warnings.warn(message, SandboxWarning, stacklevel=1)
        return machine

    def _run(self, job: Job, progress: Progress, ticket: _Ticket) -> Outcome:
        judge, healthy = None, False
        try:
            self._machine.result()  # bounded by the judge's own deadline to start
            judge = ticket.judge = self._take_judge()
            if ticket.cancelled:
                raise MachineError("The job was cancelled.")
            judge.machine()
            queue_s = time.monotonic() - ticket.drawn_at
            outcome = judge.run(job, progress).after_waiting(queue_s)
            healthy = True
        except MachineError as error:
            failure = Failure(verdict="harness_error", reason="no_judge", message=str(error))
            outcome = failed_outcome(job.task, failure)
        finally:
            with self._lock:
                ticket.judge = None
                if judge is not None and healthy and not ticket.cancelled:
                    self._idle.append(judge)
                    judge = None
            if judge is not None:
                self._retire(judge)
        return outcome

    def _take_judge(self) -> JudgeProcess:
        while True:
            with self._lock:
                if self._closed:
                    raise MachineError("The executor is closed.")
                if not self._idle:
                    judge = JudgeProcess(self._kind, self._cache_dir, self._env, self._readable)
                    self._judges.add(judge)
                    return judge
                judge = self._idle.pop()
            if judge.alive:
                return judge
            self._retire(judge)

    def _retire(self, judge: JudgeProcess) -> None:
        with self._lock:
            self._judges.discard(judge)
        judge.close()
