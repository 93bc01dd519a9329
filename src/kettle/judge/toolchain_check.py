"""Tells a broken toolchain from a broken solution, by building an example that is known to be good.

The example is a job of its own, which gets nothing from the solution: no flag, file or process.
So a solution can cause the check, but cannot make it fail.
"""

import time
from collections.abc import Callable, Sequence

from kettle.backends.backend import Backend
from kettle.backends.cuda import CUDA
from kettle.backends.example_job import example_job
from kettle.backends.table import default_backend, detect_backend
from kettle.compiler.builder import Built
from kettle.compiler.errors import CompileError
from kettle.problems.source import clean_solution
from kettle.records.job import Job
from kettle.records.job_record import Failure
from kettle.records.result import Outcome, failed_outcome

Builds = Sequence[Built | CompileError]

_TRUSTED_FOR_S = 60
_BUILD_REASONS = ("build_failed", "load_failed", "crashed", "exited")


class ToolchainCheck:
    def __init__(self, device: str) -> None:
        self._device = device
        self._trusted_until: dict[tuple[str, bool], float] = {}

    def reviewed(
        self, job: Job, outcome: Outcome, builds: Builds, run: Callable[[Job], Outcome]
    ) -> Outcome:
        """The machine's failure instead, if it may be to blame and the example fails too."""
        if not (backend := self._suspect(job, outcome, builds)):
            return outcome
        for stock in [False, True] if builds and _was_stock(builds[-1]) else [False]:
            if time.monotonic() < self._trusted_until.get((backend.name, stock), 0):
                continue
            example = run(example_job(backend, "compile", stock=stock))
            if failure := example.failure:
                message = (
                    f"This machine cannot build and run kettle's own {backend.language} example, "
                    f"so the solution was not judged. Run `kettle doctor`.\n{failure.message}"
                )
                fault = Failure(verdict="harness_error", reason="machine_fault", message=message)
                return failed_outcome(job.task, fault)
            self._trusted_until[backend.name, stock] = time.monotonic() + _TRUSTED_FOR_S
            if example.spent:  # a wait for the device is not taken from an episode's time
                outcome = outcome.after_waiting(example.spent.queue_s)
        return outcome

    def _suspect(self, job: Job, outcome: Outcome, builds: Builds) -> Backend | None:
        failure = outcome.failure
        if failure is None or failure.reason not in (*_BUILD_REASONS, "exception"):
            return None
        backend = detect_backend(clean_solution(job.solution))
        if backend and backend.jit:  # it compiles at any call, and raises whatever its tools do
            return backend
        if failure.verdict != "compile_error" or not (builds or outcome.build.seconds):
            return None
        if backend is CUDA and not builds and "cpp_extension" not in job.solution:
            return None  # NVRTC needs none of what the example does
        if builds and isinstance(builds[-1], CompileError) and builds[-1].is_plain:
            return None
        return default_backend(self._device)


def _was_stock(build: Built | CompileError) -> bool:
    return build.by_stock if isinstance(build, CompileError) else bool(build.fallback_reason)
