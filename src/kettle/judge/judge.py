"""A judge: one device, one job at a time, and workers kept ready for the next."""

import errno
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from kettle.common.cache import Cache
from kettle.common.errors import MachineError
from kettle.compiler.builder import Builder, Built
from kettle.compiler.errors import CompileError
from kettle.judge import hardware
from kettle.judge.context import Host, JobContext, Notes, Seeds
from kettle.judge.tasks.table import TASKS
from kettle.judge.timing.roofline import known_ceilings
from kettle.judge.toolchain_check import ToolchainCheck
from kettle.judge.workers.pool import WorkerPool
from kettle.records.device import Machine
from kettle.records.job import Job
from kettle.records.job_record import Failure, JobFailed, Spent
from kettle.records.result import Outcome, failed_outcome
from kettle.sandbox.policy import LAYERS
from kettle.sandbox.sandbox import Sandbox


class Judge:
    def __init__(self, device_kind: str, cache_dir: Path, sandbox: Sandbox) -> None:
        device = hardware.find_device(device_kind)
        self.workers = WorkerPool(sandbox, device)
        self.workers.get_ready()  # their contexts start while this one does
        cache = Cache(cache_dir)
        cache.prepare()
        machine = Machine(
            device=hardware.describe(device),
            versions=hardware.versions(device),
            sandbox=sandbox.layers,
            sandbox_missing=tuple(layer for layer in LAYERS if layer not in sandbox.layers),
        )
        self.machine = machine.model_copy(update={"ceilings": known_ceilings(cache, machine)})
        capability = machine.device.gpu.capability if machine.device.gpu else None
        builder = Builder(cache_dir, sandbox.scratch_root, self.workers.run_confined, capability)
        self._host = Host(self.machine, cache_dir, cache, builder)
        self._toolchain = ToolchainCheck(device.type)

    def run(self, job: Job, progress: Callable[[str], None]) -> Outcome:
        def run_example(example: Job) -> Outcome:
            progress("Checking that the toolchain works")
            self.workers.close_all()
            return self._attempt(example, progress, [])

        builds: list[Built | CompileError] = []
        outcome = self._attempt(job, progress, builds)
        fault = self._toolchain.fault_behind(job, outcome, builds, run_example)
        return failed_outcome(job.task, fault) if fault else outcome

    def _attempt(
        self, job: Job, progress: Callable[[str], None], builds: list[Built | CompileError]
    ) -> Outcome:
        start, seeds, workers = time.monotonic(), Seeds(job.settings.seed), self.workers
        try:
            workers.begin(job, progress)
            context = JobContext(job, seeds, Notes(progress), workers, self._host, builds)
            outcome = TASKS[job.task](context)
        except JobFailed as failed:
            return failed_outcome(job.task, failed.failure)
        except Exception as error:  # noqa: BLE001 (none of these is the solution's fault)
            return failed_outcome(job.task, _harness_failure(error, seeds.secret))
        finally:
            workers.abandon()
        lock = workers.lock
        running_s = max(time.monotonic() - start - outcome.build.seconds - lock.waited_s, 0)
        spent = Spent(queue_s=lock.waited_s, device_s=lock.held_s if workers.on_gpu else running_s)
        return outcome.model_copy(update={"spent": spent})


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
