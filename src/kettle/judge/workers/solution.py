"""The solution's side: whether it is admitted, its loading, and the builds that it asks for."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from kettle.backends.table import lacking
from kettle.compiler.builder import Built
from kettle.compiler.errors import BuildLimitError, CompileError
from kettle.compiler.request import BuildRequest
from kettle.judge.context import JobContext
from kettle.judge.workers.blame import blame_solution, describe_limit
from kettle.judge.workers.handle import Fault, WorkerHandle
from kettle.judge.workers.needs import backend_of, model_folders, shared_files, unmet_need
from kettle.judge.workers.side import JitCache, Side
from kettle.problems.formats.table import FORMATS
from kettle.problems.source import clean_solution
from kettle.records.device import Machine
from kettle.records.job import Job
from kettle.records.job_record import Build, JobFailed
from kettle.wire import protocol, replies

_PATHS_BY_COST = ("none", "cached", "fast", "stock")
T = TypeVar("T")


class Solution(Side):
    def __init__(
        self, context: JobContext, source: str, worker: WorkerHandle | None = None
    ) -> None:
        super().__init__(context, worker or context.workers.take_for(source))
        self._source = source
        self._jit_cache = JitCache(context, source)
        self._compiled_just_in_time = False
        self.build = Build()
        self.build_error: str | None = None
        self.extensions: list[tuple[BuildRequest, Built]] = []
        self._jit_started: tuple[float, float] | None = None  # when, and the running time left

    def load(self, *, classic: bool = False) -> None:
        request = protocol.Load(
            role="solution",
            format=self._context.job.problem.format,
            source=self._source,
            precision=self._context.settings.precision,
            files=shared_files(self._context.job.problem),
            models=model_folders(self._context.job.problem),
            classic=classic,
        )
        self._jit_cache.restore(self)
        self.ask(request, replies.Done, "at import")

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Import and build while the reference gets ready, whose faults come first."""
        self._context.notes.progress("Loading the solution")
        with ThreadPoolExecutor(1) as pool:
            loading = pool.submit(self.load)
            try:
                yield
            except BaseException:
                self._context.workers.abandon()
                raise
            loading.result()  # bounded by the limits on building and running

    def load_while(self, prepare_reference: Callable[[], T]) -> T:
        with self.loading(), self._context.workers.using_device():
            return prepare_reference()

    def save_jit_builds(self) -> None:
        if self._compiled_just_in_time:
            self._jit_cache.save(self)

    def blame(self, fault: Fault, doing: str, *, loading: bool) -> JobFailed:
        if fault.raised and (lack := unmet_need(self._source, self._context, fault.raised.text)):
            return lack
        if self.build_error and fault.raised:  # whatever it raised then, this is the likely cause
            message = self.build_error
            if fault.raised.cause != "build":
                message += f"\nThe solution went on, and failed {doing}: {fault.raised.text}"
            return JobFailed("compile_error", "build_failed", message)
        device = self._context.host.machine.device.kind
        if fault.raised and (missing := lacking(self._source, fault.raised.text, device)):
            return JobFailed("harness_error", *missing)
        if fault.timed_out and self._jit_started:
            return self._build_limit("time")
        return blame_solution(fault, doing, self._context.settings.limits, loading=loading)

    def _serve(self, request: replies.WorkerReply) -> bool:
        match request:
            case replies.BuildWanted():
                self._build(request.request)
                return True
            case replies.JitStarted():
                self._end_jit()  # a failed one, which autotuners skip, reports no end
                self._compiled_just_in_time = True
                self._context.notes.progress("Compiling a kernel")
                self._jit_started = time.monotonic(), self.worker.seconds_left
                self.worker.seconds_left = self._build_seconds_left()
            case replies.JitFinished():
                self._end_jit()
        return super()._serve(request)

    def _build(self, request: BuildRequest) -> None:
        context = self._context
        if (request.cuda_sources or request.with_cuda) and not context.workers.on_gpu:
            message = (
                "This solution is CUDA, and it is being graded on the CPU. It needs an NVIDIA GPU "
                "and a CUDA build of torch; C++ and Triton solutions can be graded here."
            )
            raise JobFailed("harness_error", "no_gpu", message)
        with context.workers.leaving_device():
            start = time.monotonic()
            try:
                built = context.host.builder.build(
                    request,
                    self._build_seconds_left(),
                    context.notes.progress,
                    stock=context.settings.stock_build,
                    runner=context.workers.run_confined,
                )
                context.builds.append(built)
            except CompileError as error:
                context.builds.append(error)
                self.build_error = error.explain(self._source)
                built = None
            except BuildLimitError as error:
                raise self._build_limit(error.limit) from error
            finally:
                self._charge(time.monotonic() - start)
        if built is None:
            self.worker.answer(protocol.BuildFinished(error=self.build_error))
            return
        self.build_error = None  # it caught the earlier failure, and has another way
        if all(earlier != request for earlier, _ in self.extensions):
            self.extensions.append((request, built))
        self.build = Build(
            path=max(self.build.path, built.path, key=_PATHS_BY_COST.index),
            seconds=self.build.seconds,
            fallback_reason=self.build.fallback_reason or built.fallback_reason,
        )
        with built.library.open("rb") as library:
            finished = protocol.BuildFinished(module_name=built.module_name)
            self.worker.answer(finished, [library.fileno()])

    def _end_jit(self) -> None:
        if self._jit_started:
            start, self.worker.seconds_left = self._jit_started
            self._jit_started = None
            self._charge(time.monotonic() - start)

    def _charge(self, seconds: float) -> None:
        self.build = self.build.model_copy(update={"seconds": self.build.seconds + seconds})

    def _build_seconds_left(self) -> float:
        left = self._context.settings.limits.build_s - self.build.seconds
        if left <= 0:
            raise self._build_limit("time")
        return left

    def _build_limit(self, limit: str) -> JobFailed:
        message = f"The build passed {describe_limit(limit, self._context.settings.limits)}."
        if limit == "time":
            return JobFailed("timeout", "build_time_limit", message)
        return JobFailed("compile_error", f"{limit}_limit", message)


class Admitted(NamedTuple):
    source: str  # as it will run
    backend: str | None  # that its text points to
    interpreter: str | None  # the language whose interpreter runs it here, so that it is not timed


def admit(job: Job, machine: Machine) -> Admitted:
    """Refuse what cannot run here."""
    settings, missing = job.settings, machine.sandbox_missing
    if missing and settings.require_sandbox:
        message = f"This host lacks {', '.join(missing)}, and a whole sandbox is required."
        raise JobFailed("harness_error", "sandbox_incomplete", message)
    size, limit = len(job.solution.encode()), settings.limits.source_bytes
    if size > limit:
        message = f"The solution has {size:,} bytes; the limit is {limit:,} (source_bytes)."
        raise JobFailed("compile_error", "source_limit", message)
    source = clean_solution(job.solution, FORMATS[job.problem.format].entry_name)
    backend = backend_of(source, job.problem, machine)
    if backend is None:
        return Admitted(source, None, None)
    interpreted = backend.is_interpreted(machine.device.kind)
    return Admitted(source, backend.name, backend.language if interpreted else None)
