"""How every job on a solution begins: refuse what cannot run, then load both sides at once."""

import importlib.util
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kettle.backends.backend import Backend
from kettle.backends.table import detect_backend
from kettle.common.extras import install_command
from kettle.judge.context import Context
from kettle.judge.failure import JobFailed
from kettle.judge.workers.solution import Solution
from kettle.problems.source import clean_solution

T = TypeVar("T")


def admit(context: Context) -> tuple[str, Backend | None]:
    """The solution's source as it will run, and its backend."""
    settings, missing = context.settings, context.machine.sandbox_missing
    if missing and settings.require_sandbox:
        message = f"This host lacks {', '.join(missing)}, and a whole sandbox is required."
        raise JobFailed("harness_error", "sandbox_incomplete", message)
    size, limit = len(context.job.solution.encode()), settings.limits.source_bytes
    if size > limit:
        message = f"The solution has {size:,} bytes; the limit is {limit:,} (source_bytes)."
        raise JobFailed("compile_error", "source_limit", message)
    source = clean_solution(context.job.solution)
    backend = detect_backend(source)
    if backend and backend.jit and importlib.util.find_spec(backend.jit.package) is None:
        command = install_command(backend.jit.package)
        message = f"This solution needs {backend.language}, which is not installed: {command}"
        raise JobFailed("harness_error", backend.missing_reason, message)
    if backend and backend.is_interpreted(context.machine.device.kind):
        context.flags.add("untimed_interpreter")
    return source, backend


def load_while(context: Context, solution: Solution, prepare_reference: Callable[[], T]) -> T:
    """Import and build the solution while the reference gets ready, whose faults come first."""
    context.progress("Loading the solution")
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(solution.load)
        try:
            with context.using_device():
                prepared = prepare_reference()
        except BaseException:
            context.abandon()
            raise
        loading.result()  # bounded by the limits on building and running
    return prepared
