"""A judge: one device, one job or one group at a time, and workers kept ready for the next."""

import errno
import gc
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from kettle.common.cache import Cache
from kettle.common.errors import MachineError
from kettle.compiler.builder import Builder, Built
from kettle.compiler.errors import CompileError
from kettle.judge import hardware
from kettle.judge.context import Host, JobContext, Notes, Seeds
from kettle.judge.device_lock import building
from kettle.judge.group import Group
from kettle.judge.tasks.table import TASKS
from kettle.judge.timing.roofline import known_ceilings
from kettle.judge.toolchain_check import ToolchainCheck
from kettle.judge.warming import warm_up
from kettle.judge.workers.handle import Setup
from kettle.judge.workers.pool import WorkerPool
from kettle.judge.workers.stock import Stock
from kettle.problems.formats.table import FORMATS
from kettle.problems.source import clean_solution
from kettle.records.device import Machine
from kettle.records.job import Job, Limits
from kettle.records.job_record import Failure, JobFailed, Spent
from kettle.records.result import Outcome, failed_outcome
from kettle.sandbox.command import Command, Completed
from kettle.sandbox.policy import LAYERS
from kettle.sandbox.sandbox import Sandbox

_MOST_CACHED_BYTES = 2**28


class Judge:
    """Each job has a thread of its own."""

    def __init__(self, device_kind: str, cache_dir: Path, sandbox: Sandbox) -> None:
        device = hardware.find_device(device_kind)
        self._stock = Stock(sandbox, device)
        self._stock.refill(Setup())  # their contexts start while this one does
        cache = Cache(cache_dir)
        cache.prepare()
        machine = Machine(
            device=hardware.describe(device),
            versions=hardware.versions(device),
            sandbox=sandbox.layers,
            sandbox_missing=tuple(layer for layer in LAYERS if layer not in sandbox.layers),
        )
        self.machine = machine.model_copy(update={"ceilings": known_ceilings(cache, machine)})
        if device.type == "cuda":
            warm_up(device)
        capability = machine.device.gpu.capability if machine.device.gpu else None
        aside = partial(_run_aside, sandbox, device.type)
        builder = Builder(cache_dir, sandbox.scratch_root, aside, capability, aside)
        self._host = Host(self.machine, cache_dir, cache, builder)
        self._toolchain = ToolchainCheck(device.type)
        self._lock = threading.Lock()
        self._group: Group | None = None
        self._jobs = 0  # under way

    def serve(
        self, job: Job, progress: Callable[[str], None], deliver: Callable[[Outcome], None]
    ) -> None:
        """The outcome is delivered before the cleaning up."""
        pools: list[WorkerPool] = []
        with self._lock:
            self._jobs += 1
        try:
            deliver(self._run(job, progress, pools))
        finally:
            for workers in pools:
                workers.clean_up()
            with self._lock:
                self._jobs -= 1
            gc.collect()
            if not self._jobs:
                _free_memory(_MOST_CACHED_BYTES)
            self._host.builder.catch_up()

    def rest(self) -> None:
        """When no job has come for a moment: give up what only a busy judge needs."""
        with self._lock:
            if self._jobs:
                return
            had_group, self._group = self._group is not None, None
        self._stock.thin_out()
        self._stock.bury()
        if had_group:
            gc.collect()
        _free_memory(0)

    def _run(self, job: Job, progress: Callable[[str], None], pools: list[WorkerPool]) -> Outcome:
        def run_example(example: Job) -> Outcome:
            progress("Checking that the toolchain works")
            pools[-1].close_all()
            pools.append(WorkerPool(self._stock, example))
            return self._attempt(example, progress, pools[-1], [], None)

        builds: list[Built | CompileError] = []
        self._stock.turn_to(job.problem)
        pools.append(WorkerPool(self._stock, job))
        outcome = self._attempt(job, progress, pools[0], builds, self._group_of(job))
        if outcome.failure and outcome.failure.reason in ("out_of_memory", "machine_fault"):
            self._group = None
            self._stock.turn_to(None)
        return self._toolchain.reviewed(job, outcome, builds, run_example)

    def _group_of(self, job: Job) -> Group | None:
        with self._lock:
            # A starting kernel would see the draws, and it may be one of the solutions.
            if job.group is None or job.task != "evaluate" or job.start is not None:
                self._group = None
                return None
            if self._group is None or not self._group.is_for(job):
                self._group = Group(job, self.machine)
            source = clean_solution(job.solution, FORMATS[job.problem.format].entry_name)
            return self._group if self._group.admits(source) else None

    def _attempt(
        self,
        job: Job,
        progress: Callable[[str], None],
        workers: WorkerPool,
        builds: list[Built | CompileError],
        group: Group | None,
    ) -> Outcome:
        start, chosen = time.monotonic(), job.settings.seed
        seeds = Seeds(group.secret, shared=chosen is None) if group else Seeds(chosen)
        try:
            workers.begin(progress)
            context = JobContext(job, seeds, Notes(progress), workers, self._host, builds, group)
            outcome = TASKS[job.task](context)
            workers.hand_back()
        except JobFailed as failed:
            return failed_outcome(job.task, failed.failure)
        except Exception as error:  # noqa: BLE001 (none of these is the solution's fault)
            return failed_outcome(job.task, _harness_failure(error, seeds.secret))
        finally:
            workers.abandon()
            if group and group.leader is job:
                group.rehearsed.set()
        lock = workers.lock
        running_s = max(time.monotonic() - start - outcome.build.seconds - lock.waited_s, 0)
        spent = Spent(queue_s=lock.waited_s, device_s=lock.held_s if workers.on_gpu else running_s)
        return outcome.model_copy(update={"spent": spent})


def _run_aside(sandbox: Sandbox, device_kind: str, command: Command) -> Completed:
    """Between jobs and during them. A GPU's timings need not wait for one core's work."""
    if device_kind != "cpu":
        return sandbox.run(replace(command, argv=["nice", *command.argv]), Limits())
    with building():  # a disturbed timing waits for it, so it must not give way to other load
        return sandbox.run(command, Limits())


def _free_memory(from_bytes: int) -> None:
    """Getting it back from the driver takes the next job time on the device."""
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > from_bytes:
        torch.cuda.empty_cache()


def _harness_failure(error: Exception, seed: int) -> Failure:
    if isinstance(error, MachineError):
        reason, message = "machine_fault", str(error)
    elif isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate" in str(error):
        reason, message = "out_of_memory", "The judge ran out of memory on this problem."
    elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        reason, message = "disk_full", f"The disk is full: {error}"
    else:
        details = "".join(traceback.format_exception(error))[-3000:]
        reason = "internal_error"
        message = f"This is a bug in kettle, under --seed {seed}:\n{details}"
    return Failure(verdict="harness_error", reason=reason, message=message)
