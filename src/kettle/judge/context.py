"""What all the steps of one job share."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from kettle.common.cache import Cache
from kettle.common.errors import UsageError
from kettle.compiler.builder import Builder
from kettle.judge.device_lock import DeviceLock
from kettle.judge.failure import JobFailed
from kettle.judge.seeds import Seeds
from kettle.judge.workers.handle import Setup, WorkerHandle
from kettle.problems.workloads import select_workloads
from kettle.records.device import Machine
from kettle.records.job import Job, Settings, Workload
from kettle.sandbox.command import Runner, Wrapper


@dataclass(frozen=True)
class Context:
    job: Job
    machine: Machine
    seeds: Seeds
    builder: Builder
    cache_dir: Path
    cache: Cache
    lock: DeviceLock
    setup: Setup  # of this job's workers
    new_worker: Callable[[Setup], WorkerHandle]
    make_scratch: Callable[[], Path]  # removed when the job has ended
    run: Runner  # a confined command
    progress: Callable[[str], None]
    abandon: Callable[[], None]  # kills this job's workers and builds, without waiting
    close_workers: Callable[[], None]
    holds_much_memory: Callable[[], bool]
    flags: set[str] = field(default_factory=set)

    @property
    def settings(self) -> Settings:
        return self.job.settings

    @property
    def workloads(self) -> list[Workload]:
        try:
            return select_workloads(self.job.problem, self.settings.sizes)
        except UsageError as error:
            raise JobFailed("problem_error", "unknown_size", str(error)) from error

    @property
    def on_gpu(self) -> bool:
        return self.machine.device.kind == "cuda"

    def wrapped_worker(self, wrapper: Wrapper) -> WorkerHandle:
        return self.new_worker(replace(self.setup, wrapper=wrapper))

    def using_device(self) -> contextlib.AbstractContextManager[None]:
        """A GPU is taken for any code that runs on it; the CPU only for timing."""
        return self.lock.held() if self.on_gpu else contextlib.nullcontext()

    def leaving_device(self) -> contextlib.AbstractContextManager[None]:
        """For a wait. A large job keeps the device: others would find its memory still taken."""
        return contextlib.nullcontext() if self.holds_much_memory() else self.lock.released()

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
                if self.on_gpu and self.holds_much_memory():
                    self.close_workers()
                    torch.cuda.empty_cache()
