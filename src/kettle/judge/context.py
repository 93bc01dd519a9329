"""What a task is given. It hands each of its steps the parts that the step needs."""

import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from kettle.common.cache import Cache
from kettle.common.errors import UsageError
from kettle.compiler.builder import Builder, Built
from kettle.compiler.errors import CompileError
from kettle.judge.workers.pool import WorkerPool
from kettle.problems.workloads import select_workloads
from kettle.records.device import Machine
from kettle.records.job import Job, Settings, Workload
from kettle.records.job_record import JobFailed


class Seeds:
    """One secret for each evaluation, from which every seed is derived."""

    def __init__(self, chosen: int | None) -> None:
        # 53 bits survive JSON in any language.
        self.secret = secrets.randbits(53) if chosen is None else chosen

    def derive(self, *purpose: object) -> int:
        """One way, so the seeds that a solution does see say nothing of its inputs."""
        digest = hashlib.blake2b(repr((self.secret, *purpose)).encode(), digest_size=6).digest()
        return int.from_bytes(digest)


@dataclass(frozen=True)
class Notes:
    """What steps tell the user, even if the job then fails. No step reads them."""

    progress: Callable[[str], None]
    flags: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Host:
    """The machine, and what all jobs on it share."""

    machine: Machine
    cache_dir: Path
    cache: Cache
    builder: Builder


@dataclass(frozen=True)
class JobContext:
    job: Job
    seeds: Seeds
    notes: Notes
    workers: WorkerPool
    host: Host
    builds: list[Built | CompileError] = field(default_factory=list)  # the solution's, so far

    @property
    def settings(self) -> Settings:
        return self.job.settings

    @property
    def workloads(self) -> list[Workload]:
        try:
            return select_workloads(self.job.problem, self.settings.sizes)
        except UsageError as error:
            raise JobFailed("problem_error", "unknown_size", str(error)) from error

    def for_only(self, workload: Workload) -> "JobContext":
        sizes = () if workload.name is None else (workload.name,)
        settings = self.settings.model_copy(update={"sizes": sizes})
        return replace(self, job=self.job.model_copy(update={"settings": settings}))
