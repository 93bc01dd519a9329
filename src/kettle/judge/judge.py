"""A judge: one device, one job at a time, and workers kept ready for the next."""

import errno
import gc
import shutil
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from kettle.common.cache import Cache
from kettle.common.errors import MachineError
from kettle.compiler.builder import Builder
from kettle.judge import hardware
from kettle.judge.context import Context
from kettle.judge.device_lock import DeviceLock
from kettle.judge.failure import JobFailed
from kettle.judge.seeds import Seeds
from kettle.judge.tasks.evaluation import Evaluation
from kettle.judge.tasks.inspection import check_problem, compile_solution, find_roofline
from kettle.judge.timing.roofline import known_ceilings
from kettle.judge.workers.handle import Setup, WorkerHandle
from kettle.problems.source import communicates
from kettle.records.device import Machine
from kettle.records.job import Job, Task
from kettle.records.job_record import Failure, Spent
from kettle.records.result import Outcome, failed_outcome
from kettle.sandbox.command import Command, Completed
from kettle.sandbox.policy import LAYERS
from kettle.sandbox.sandbox import Sandbox

Tasks = Mapping[Task, Callable[[Context], Outcome]]

_TASKS: Tasks = {
    "evaluate": lambda context: Evaluation(context).run(),
    "compile": compile_solution,
    "roofline": find_roofline,
    "check_problem": check_problem,
}
_SPARE_WORKERS = 2


class Judge:
    def __init__(self, device_kind: str, cache_dir: Path, sandbox: Sandbox, more: Tasks) -> None:
        self._tasks = {**_TASKS, **more}
        self._sandbox = sandbox
        self._device = hardware.find_device(device_kind)
        self._setup = Setup()  # of the last job, and so most likely of the next
        self._abandoned = threading.Event()
        self._working: list[WorkerHandle] = []
        self._spare: list[WorkerHandle] = []
        self._scratches: list[Path] = []
        self.get_ready()  # their contexts start while this one does
        self._cache_dir, self._cache = cache_dir, Cache(cache_dir)
        self._cache.prepare()
        machine = Machine(
            device=hardware.describe(self._device),
            versions=hardware.versions(self._device),
            sandbox=sandbox.layers,
            sandbox_missing=tuple(layer for layer in LAYERS if layer not in sandbox.layers),
        )
        self.machine = machine.model_copy(update={"ceilings": known_ceilings(self._cache, machine)})
        capability = torch.cuda.get_device_capability() if self._device.type == "cuda" else None
        self._builder = Builder(cache_dir, sandbox.scratch_root, self._run_confined, capability)

    def run(self, job: Job, progress: Callable[[str], None]) -> Outcome:
        start, seeds = time.monotonic(), Seeds(job.settings.seed)
        self._abandoned.clear()
        try:
            context = self._context(job, seeds, progress)
            outcome = self._tasks[job.task](context)
        except JobFailed as failed:
            return failed_outcome(job.task, failed.failure)
        except Exception as error:  # noqa: BLE001 (none of these is the solution's fault)
            return failed_outcome(job.task, _harness_failure(error, seeds.secret))
        finally:
            self._abandon()
        lock = context.lock
        running_s = max(time.monotonic() - start - outcome.build.seconds - lock.waited_s, 0)
        spent = Spent(queue_s=lock.waited_s, device_s=lock.held_s if context.on_gpu else running_s)
        return outcome.model_copy(update={"spent": spent})

    def get_ready(self) -> None:
        """Between jobs, when nobody is waiting: start the next job's workers, and clean up."""
        # Ranks would start on further GPUs, which other judges are using.
        if self._setup.world_size is None:
            self._working += [s for s in self._spare if not s.setup.suits(self._setup)]
            self._spare = [spare for spare in self._spare if spare not in self._working]
            while len(self._spare) < _SPARE_WORKERS:
                self._spare.append(WorkerHandle(self._sandbox, self._device, self._setup))
        self._close_workers()
        while self._scratches:
            shutil.rmtree(self._scratches.pop(), ignore_errors=True)
        gc.collect()
        torch.cuda.empty_cache()

    def _context(self, job: Job, seeds: Seeds, progress: Callable[[str], None]) -> Context:
        identities = hardware.identities(self._device, job.settings.world_size)
        self._setup = Setup(job.settings.limits, self._group_size(job))
        return Context(
            job=job,
            machine=self.machine,
            seeds=seeds,
            builder=self._builder,
            cache_dir=self._cache_dir,
            cache=self._cache,
            lock=DeviceLock(identities, progress),
            setup=self._setup,
            new_worker=self._new_worker,
            make_scratch=self._make_scratch,
            run=self._run_confined,
            progress=progress,
            abandon=self._abandon,
            close_workers=self._close_workers,
            holds_much_memory=lambda: any(w.holds_much_memory for w in self._working),
        )

    def _group_size(self, job: Job) -> int | None:
        """A problem that communicates gets a process group even for one rank, where it can."""
        ranks, has_loopback = job.settings.world_size, "namespaces" in self._sandbox.layers
        if ranks > 1 and not has_loopback:
            message = "Ranks talk over a private loopback, and this host lacks user namespaces."
            raise JobFailed("harness_error", "sandbox_incomplete", message)
        return ranks if has_loopback and (ranks > 1 or communicates(job.problem)) else None

    def _new_worker(self, setup: Setup) -> WorkerHandle:
        worker = next((spare for spare in self._spare if spare.setup.suits(setup)), None)
        if worker is None:
            worker = WorkerHandle(self._sandbox, self._device, setup)
        else:
            self._spare.remove(worker)
        worker.seconds_left = setup.limits.run_s
        self._working.append(worker)
        return worker

    def _make_scratch(self) -> Path:
        self._scratches.append(self._sandbox.make_scratch())
        return self._scratches[-1]

    def _abandon(self) -> None:
        self._abandoned.set()
        for worker in self._working:
            worker.kill()

    def _close_workers(self) -> None:
        for worker in self._working:
            worker.kill()
        while self._working:
            self._working.pop().close()

    def _run_confined(self, command: Command) -> Completed:
        return self._sandbox.run(command, self._setup.limits, self._abandoned)


def _harness_failure(error: Exception, seed: int) -> Failure:
    if isinstance(error, MachineError):
        reason, message = "machine_fault", str(error)
    elif isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate" in str(error):
        reason, message = "out_of_memory", "The judge ran out of memory on this problem."
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        reason, message = "disk_full", f"The disk is full: {error}"
    else:
        details = "".join(traceback.format_exception(error))[-3000:]
        reason, message = (
            "internal_error",
            f"This is a bug in kettle, under --seed {seed}:\n{details}",
        )
    return Failure(verdict="harness_error", reason=reason, message=message)
