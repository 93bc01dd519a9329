"""A judge's workers that no job has: spare ones, and those kept for a problem's next job."""

import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from kettle.judge.workers.handle import Setup, WorkerHandle
from kettle.records.job import Problem
from kettle.sandbox.sandbox import Sandbox

_SPARE = 2
_MOST_KEPT, _MOST_KEPT_BYTES = 8, 2**31
_KEPT_FOR_S = 300
_MOST_JOBS = 100  # whatever a problem's code leaks, it leaks for no longer


@dataclass(frozen=True)
class _Kept:
    worker: WorkerHandle
    role: Hashable
    nbytes: int
    since: float


class Stock:
    """Any thread may use it.

    A kept worker has run one problem's code and never a solution's. Problems may come from
    strangers too, so it serves no other.
    """

    def __init__(self, sandbox: Sandbox, device: torch.device) -> None:
        self.sandbox, self.device = sandbox, device
        self._lock = threading.Lock()
        self._spare: list[WorkerHandle] = []
        self._problem: Problem | None = None
        self._kept: list[_Kept] = []
        self._killed: list[WorkerHandle] = []

    def fresh(self, setup: Setup) -> WorkerHandle:
        with self._lock:
            for spare in self._spare:
                if spare.setup.suits(setup):
                    self._spare.remove(spare)
                    return spare
        return WorkerHandle(self.sandbox, self.device, setup)

    def refill(self, setup: Setup) -> None:
        with self._lock:
            self._kill([spare for spare in self._spare if not spare.setup.suits(setup)])
            self._spare = [spare for spare in self._spare if spare.setup.suits(setup)]
            while len(self._spare) < _SPARE:
                self._spare.append(WorkerHandle(self.sandbox, self.device, setup))

    def turn_to(self, problem: Problem | None) -> None:
        """Give up what was kept for any other."""
        with self._lock:
            if problem != self._problem:
                self._problem = problem
                self._evict(len(self._kept))

    def keep(self, problem: Problem, role: Hashable, worker: WorkerHandle, nbytes: int) -> None:
        worker.jobs += 1
        with self._lock:
            if problem != self._problem or worker.jobs >= _MOST_JOBS or nbytes > _MOST_KEPT_BYTES:
                self._kill([worker])
                return
            self._kept.append(_Kept(worker, role, nbytes, time.monotonic()))
            while (
                len(self._kept) > _MOST_KEPT
                or sum(kept.nbytes for kept in self._kept) > _MOST_KEPT_BYTES
            ):
                self._evict(1)

    def kept(self, problem: Problem, role: Hashable, setup: Setup) -> WorkerHandle | None:
        """The last one that was used, which is the warmest."""
        with self._lock:
            for kept in reversed(self._kept if problem == self._problem else []):
                if kept.role == role and kept.worker.setup.suits(setup):
                    self._kept.remove(kept)
                    return kept.worker
        return None

    def thin_out(self) -> None:
        """For an idle judge: one worker for each role is enough, and not for ever."""
        with self._lock:
            oldest = time.monotonic() - _KEPT_FOR_S
            latest = {kept.role: kept for kept in self._kept if kept.since > oldest}.values()
            self._kill([kept.worker for kept in self._kept if kept not in latest])
            self._kept = [kept for kept in self._kept if kept in latest]

    def bury(self) -> None:
        """Wait for the workers that were given up, and remove their files."""
        with self._lock:
            killed, self._killed = self._killed, []
        for worker in killed:
            worker.close()

    def _evict(self, count: int) -> None:
        self._kill([kept.worker for kept in self._kept[:count]])
        del self._kept[:count]

    def _kill(self, workers: list[WorkerHandle]) -> None:
        for worker in workers:
            worker.kill()
        self._killed += workers
