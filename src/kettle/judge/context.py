"""What a task is given. It hands each of its steps the parts that the step needs."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from kettle.common.cache import Cache
from kettle.common.errors import UsageError
from kettle.compiler.builder import Builder, Built
from kettle.compiler.errors import CompileError
from kettle.judge.group import Group, new_secret
from kettle.judge.workers.pool import WorkerPool
from kettle.problems.workloads import select_workloads
from kettle.records.device import Machine
from kettle.records.job import Job, Settings, Workload
from kettle.records.job_record import JobFailed

TIMED = "timed"  # among the purposes of a seed


class Seeds:
    """One secret for each evaluation or group, from which every seed is derived."""

    def __init__(self, chosen: int | None, *, shared: bool = False) -> None:
        self.secret = new_secret() if chosen is None else chosen
        # Timed calls are where an answer that is known beforehand would pay.
        self._timed_secret = new_secret() if shared else self.secret

    def derive(self, *purpose: object) -> int:
        """One way, so the seeds that a solution does see say nothing of its inputs."""
        secret = self._timed_secret if TIMED in purpose else self.secret
        digest = hashlib.blake2b(repr((secret, *purpose)).encode(), digest_size=6).digest()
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
    group: Group | None = None

    @property
    def settings(self) -> Settings:
        return self.job.settings

    @property
    def workloads(self) -> list[Workload]:
        try:
            return select_workloads(self.job.problem, self.settings.sizes)
        except UsageError as error:
            raise JobFailed("problem_error", "unknown_size", str(error)) from error

    @contextlib.contextmanager
    def naming(self, workload: Workload) -> Iterator[None]:
        """Of several workloads, a failure says on which it happened."""
        try:
            yield
        except JobFailed as failed:
            if len(self.workloads) == 1:
                raise
            message = f"At size {workload.name}: {failed}"
            raise JobFailed(failed.failure.verdict, failed.failure.reason, message) from failed

    def for_only(self, workload: Workload) -> "JobContext":
        sizes = () if workload.name is None else (workload.name,)
        settings = self.settings.model_copy(update={"sizes": sizes})
        return replace(self, job=self.job.model_copy(update={"settings": settings}))
