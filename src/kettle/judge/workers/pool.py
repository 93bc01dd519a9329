"""The workers and the device of the job at hand, and spare workers for the next job."""

import contextlib
import gc
import shutil
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from kettle.judge import hardware
from kettle.judge.device_lock import DeviceLock, building
from kettle.judge.workers.handle import Setup, WorkerHandle
from kettle.problems.hub import models_of, readable_paths
from kettle.problems.source import communicates
from kettle.records.job import Job
from kettle.records.job_record import JobFailed
from kettle.sandbox.command import Command, Completed, Wrapper
from kettle.sandbox.sandbox import Sandbox

_SPARE_WORKERS = 2


class WorkerPool:
    lock: DeviceLock  # each job has its own

    def __init__(self, sandbox: Sandbox, device: torch.device) -> None:
        self._sandbox, self._device = sandbox, device
        self.on_gpu = device.type == "cuda"
        self._setup = Setup()  # of the last job, and so most likely of the next
        self._abandoned = threading.Event()
        self._working: list[WorkerHandle] = []
        self._spare: list[WorkerHandle] = []
        self._scratches: list[Path] = []

    def begin(self, job: Job, progress: Callable[[str], None]) -> None:
        self._abandoned.clear()
        ranks, has_loopback = job.settings.world_size, "namespaces" in self._sandbox.layers
        self.lock = DeviceLock(hardware.identities(self._device, ranks), progress)
        if ranks > 1 and not has_loopback:
            message = "Ranks talk over a private loopback, and this host lacks user namespaces."
            raise JobFailed("harness_error", "sandbox_incomplete", message)
        # A problem that communicates gets a process group even for one rank, where it can.
        grouped = has_loopback and (ranks > 1 or communicates(job.problem))
        models = tuple(path for name in models_of(job.problem) for path in readable_paths(name))
        self._setup = Setup(job.settings.limits, ranks if grouped else None, readable=models)

    def get_ready(self) -> None:
        """Between jobs, when nobody is waiting: start the next job's workers, and clean up."""
        # Ranks would start on further GPUs, which other judges are using.
        if self._setup.world_size is None:
            self._working += [s for s in self._spare if not s.setup.suits(self._setup)]
            self._spare = [spare for spare in self._spare if spare not in self._working]
            while len(self._spare) < _SPARE_WORKERS:
                self._spare.append(WorkerHandle(self._sandbox, self._device, self._setup))
        self.close_all()
        while self._scratches:
            shutil.rmtree(self._scratches.pop(), ignore_errors=True)
        gc.collect()
        torch.cuda.empty_cache()

    def take(self, setup: Setup | None = None, *, wrapper: Wrapper | None = None) -> WorkerHandle:
        """A fresh worker, by default with the job's limits and ranks."""
        setup = setup or replace(self._setup, wrapper=wrapper)
        worker = next((spare for spare in self._spare if spare.setup.suits(setup)), None)
        if worker is None:
            worker = WorkerHandle(self._sandbox, self._device, setup)
        else:
            self._spare.remove(worker)
        worker.seconds_left = setup.limits.run_s
        self._working.append(worker)
        return worker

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

    def using_device(self) -> contextlib.AbstractContextManager[None]:
        """A GPU is taken for any code that runs on it; the CPU only for timing."""
        return self.lock.held() if self.on_gpu else contextlib.nullcontext()

    @contextlib.contextmanager
    def leaving_device(self) -> Iterator[None]:
        """For a build. A large job keeps the device: others would find its memory still taken."""
        leaving = contextlib.nullcontext() if self._hold_much_memory() else self.lock.released()
        with leaving, building():
            yield

    @contextlib.contextmanager
    def finishing_on_device(self) -> Iterator[None]:
        """A job's last use of the device. A large one leaves the memory free for the next."""
        with self.using_device():
            try:
                yield
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # they hold tensors
                raise
            finally:
                if self.on_gpu and self._hold_much_memory():
                    self.close_all()
                    torch.cuda.empty_cache()

    def _hold_much_memory(self) -> bool:
        return any(worker.holds_much_memory for worker in self._working)
