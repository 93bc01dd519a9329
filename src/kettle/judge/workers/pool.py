"""The workers and the device of one job."""

import contextlib
import re
import shutil
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from kettle.judge import hardware
from kettle.judge.device_lock import DeviceLock, building
from kettle.judge.workers.handle import Fault, Setup, WorkerHandle
from kettle.judge.workers.stock import Stock
from kettle.problems.hub import models_of, readable_paths
from kettle.problems.source import communicates
from kettle.records.job import Job
from kettle.records.job_record import JobFailed
from kettle.sandbox.command import Command, Completed, Wrapper
from kettle.wire import protocol, replies
from kettle.wire.arena import total_bytes, warm_allocator

_MOST_KEPT_ARENA_BYTES = 2**28
_RESTING_S = 60
_MAKES_STREAMS = re.compile(r"\bStream\(|StreamCreate|StreamFromPool|GraphAdd|create_stream")
_LEAST_FREE_SHARE = 0.75
_ROOMY_BYTES = 2**35  # for the next job beside what two workers may still have cached


class WorkerPool:
    lock: DeviceLock

    def __init__(self, stock: Stock, job: Job) -> None:
        self._stock, self._sandbox, self._job = stock, stock.sandbox, job
        self.on_gpu = stock.device.type == "cuda"
        self._setup = Setup(job.settings.limits)
        self._abandoned = threading.Event()
        self._working: list[WorkerHandle] = []
        self._roles: dict[WorkerHandle, tuple[Hashable, protocol.Rest]] = {}
        self._scratches: list[Path] = []

    def begin(self, progress: Callable[[str], None]) -> None:
        job = self._job
        ranks, has_loopback = job.settings.world_size, "namespaces" in self._sandbox.layers
        self.lock = DeviceLock(hardware.identities(self._stock.device, ranks), progress)
        if ranks > 1 and not has_loopback:
            message = "Ranks talk over a private loopback, and this host lacks user namespaces."
            raise JobFailed("harness_error", "sandbox_incomplete", message)
        # A problem that communicates gets a process group even for one rank, where it can.
        grouped = has_loopback and (ranks > 1 or communicates(job.problem))
        models = tuple(path for name in models_of(job.problem) for path in readable_paths(name))
        setup = Setup(job.settings.limits, ranks if grouped else None, readable=models)
        self._setup = self._suiting(
            setup, " ".join([job.problem.source, *job.problem.files.values()])
        )
        if self.on_gpu:
            torch.cuda.synchronize()  # gives this thread the context that the driver needs

    def clean_up(self) -> None:
        """After the job, when nobody is waiting. It starts the next job's workers too."""
        # Ranks would start on further GPUs, which other judges are using.
        if self._setup.world_size is None:
            self._stock.refill(replace(self._setup, makes_streams=False))
        self.close_all()
        self._stock.bury()
        while self._scratches:
            shutil.rmtree(self._scratches.pop(), ignore_errors=True)

    def take(self, setup: Setup | None = None, *, wrapper: Wrapper | None = None) -> WorkerHandle:
        """A fresh worker, by default with the job's limits and ranks."""
        setup = setup or replace(self._setup, wrapper=wrapper)
        worker = self._stock.fresh(setup)
        worker.seconds_left = setup.limits.run_s
        self._working.append(worker)
        return worker

    def take_for(self, solution: str) -> WorkerHandle:
        return self.take(self._suiting(self._setup, solution))

    def take_kept(self, role: Hashable) -> WorkerHandle | None:
        """One that an earlier job on this problem has used in that role."""
        if worker := self._stock.kept(self._job.problem, role, self._setup):
            worker.seconds_left = self._setup.limits.run_s
            self._working.append(worker)
        return worker

    def keep_afterwards(self, worker: WorkerHandle, role: Hashable, *, unload: bool) -> None:
        """Only for a worker that runs nothing but the problem's code."""
        if worker.setup.world_size is None:
            self._roles[worker] = role, protocol.Rest(unload=unload)

    def hand_back(self, only: WorkerHandle | None = None) -> None:
        """The job has no more use for the workers that are kept afterwards."""
        for worker in [only] if only else list(self._roles):
            role, rest = self._roles.pop(worker, (None, None))
            if rest and worker.is_sound:
                with contextlib.suppress(Fault):
                    worker.seconds_left = _RESTING_S
                    worker.shed_memory(_MOST_KEPT_ARENA_BYTES)
                    nbytes = worker.ask(rest, replies.Rested).nbytes + worker.arena_bytes
                    worker.serve = lambda _: False  # it would hold on to the whole job
                    self._working.remove(worker)
                    self._stock.keep(self._job.problem, role, worker, nbytes)

    def dismiss(self, worker: WorkerHandle) -> None:
        """It waits for the worker's end only where the memory matters."""
        self.hand_back(worker)
        if worker in self._working:
            worker.kill()
            if worker.holds_much_memory:
                worker.close()

    def make_scratch(self) -> Path:
        """It is removed when the job has ended."""
        self._scratches.append(self._sandbox.make_scratch())
        return self._scratches[-1]

    def run_confined(self, command: Command) -> Completed:
        return self._sandbox.run(command, self._setup.limits, self._abandoned)

    def abandon(self) -> None:
        """Kill the job's workers and builds, without waiting."""
        self._abandoned.set()
        for worker in self._working:
            worker.kill()

    def close_all(self) -> None:
        for worker in self._working:
            worker.kill()
        while self._working:
            self._working.pop().close()

    def take_head_start(self) -> None:
        """For the judge's own tensors, before the first turn."""
        if self.on_gpu:
            warm_allocator(self._stock.device)

    def using_device(self) -> contextlib.AbstractContextManager[None]:
        """A GPU is taken for any code that runs on it; the CPU only for timing."""
        return self.lock.held() if self.on_gpu else contextlib.nullcontext()

    @contextlib.contextmanager
    def stepping_aside(self) -> Iterator[None]:
        """For work on the host. A job that fills the device keeps it, or others would fail."""
        with contextlib.ExitStack() as aside:
            if self.lock.is_mine() and not self._fill_device():
                aside.enter_context(self.lock.released())
            try:
                yield
            finally:
                aside.close()  # after a failure too, since the job may go on

    @contextlib.contextmanager
    def leaving_device(self) -> Iterator[None]:
        """For a build."""
        if self.lock.is_mine() and self._fill_device():
            yield  # whoever holds builds up may be waiting for the device
            return
        with self.lock.released(), building():
            yield

    @contextlib.contextmanager
    def finishing_on_device(self) -> Iterator[None]:
        """A job's last use of the device. A large one leaves the memory free for the next."""
        with contextlib.ExitStack() as afterwards, self.using_device():
            try:
                yield
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # they hold tensors
                raise
            finally:
                self.lock.on_release = lambda: None  # a group's next job needs the workers first
                if self.on_gpu and self._hold_much_memory():
                    self.hand_back()
                    self.close_all()
                    torch.cuda.empty_cache()
                elif self.on_gpu and total_bytes(self._stock.device) < _ROOMY_BYTES:
                    self.hand_back()
                else:  # freeing may wait a second for a driver that is making contexts
                    afterwards.callback(self._give_up_workers)

    def _give_up_workers(self) -> None:
        for worker in self._working:
            if worker not in self._roles:
                worker.kill()
        self.hand_back()

    def _suiting(self, setup: Setup, source: str) -> Setup:
        makes_streams = self.on_gpu and _MAKES_STREAMS.search(source)
        return replace(setup, makes_streams=True) if makes_streams else setup

    def _fill_device(self) -> bool:
        if not (self.on_gpu and self._hold_much_memory()):
            return False
        torch.cuda.empty_cache()
        free_bytes, all_bytes = torch.cuda.mem_get_info()
        return free_bytes < _LEAST_FREE_SHARE * all_bytes

    def _hold_much_memory(self) -> bool:
        return any(worker.holds_much_memory for worker in self._working)
