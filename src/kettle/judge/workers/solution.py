"""The solution's side, and the builds that it asks for."""

import time

from kettle.compiler.builder import Built
from kettle.compiler.errors import BuildLimitError, CompileError
from kettle.compiler.request import BuildRequest
from kettle.judge.context import Context
from kettle.judge.failure import JobFailed
from kettle.judge.workers.blame import blame_solution, describe_limit
from kettle.judge.workers.handle import Fault, WorkerHandle
from kettle.judge.workers.jit_cache import JitCache
from kettle.judge.workers.side import Side
from kettle.records.job_record import Build
from kettle.wire import protocol

_PATHS_BY_COST = ("none", "cached", "fast", "stock")


class Solution(Side):
    def __init__(self, context: Context, source: str, worker: WorkerHandle | None = None) -> None:
        super().__init__(context, worker)
        self._source = source
        self.worker.service = self._serve
        self._jit_cache = JitCache(context, source)
        self._compiled_just_in_time = False
        self.build = Build()
        self.build_error: str | None = None
        self.extensions: list[tuple[BuildRequest, Built]] = []
        self._jit_started: tuple[float, float] | None = None  # when, and the running time left

    def load(self, *, classic: bool = False) -> None:
        request = protocol.Load(
            role="solution",
            source=self._source,
            precision=self._context.settings.precision,
            default_tf32=classic,
        )
        self._jit_cache.restore(self)
        self.ask(request, protocol.Done, "at import", loading=True)

    def save_jit_builds(self) -> None:
        if self._compiled_just_in_time:
            self._jit_cache.save(self)

    def blame(self, fault: Fault, doing: str, *, loading: bool) -> JobFailed:
        if self.build_error and fault.raised:  # whatever it raised then, this is the likely cause
            message = self.build_error
            if fault.raised.cause != "build":
                message += f"\nThe solution went on, and failed {doing}: {fault.raised.text}"
            return JobFailed("compile_error", "build_failed", message)
        if fault.timed_out and self._jit_started:
            return self._build_limit("time")
        return blame_solution(fault, doing, self._context.settings.limits, loading=loading)

    def _serve(self, request: protocol.Reply) -> bool:
        match request:
            case protocol.BuildWanted():
                self._build(request.request)
            case protocol.RoomWanted():  # outputs that do not fit are not the reference's
                self.worker.answer(protocol.Proceed())
            case protocol.JitStarted():
                self._end_jit()  # a failed one, which autotuners skip, reports no end
                self._compiled_just_in_time = True
                self._context.progress("Compiling a kernel")
                self._jit_started = time.monotonic(), self.worker.seconds_left
                self.worker.seconds_left = self._build_seconds_left()
                self._off_device.enter_context(self._context.leaving_device())
                self.worker.answer(protocol.Proceed())
            case protocol.JitFinished():
                self._end_jit()
                self._off_device.close()
                self.worker.answer(protocol.Proceed())
            case _:
                return False
        return True

    def _build(self, request: BuildRequest) -> None:
        context = self._context
        if (request.cuda_sources or request.with_cuda) and not context.on_gpu:
            message = (
                "This solution is CUDA, and it is being graded on the CPU. It needs an NVIDIA GPU "
                "and a CUDA build of torch; C++ and Triton solutions can be graded here."
            )
            raise JobFailed("harness_error", "no_gpu", message)
        with context.leaving_device():
            start = time.monotonic()
            try:
                built = context.builder.build(
                    request,
                    self._build_seconds_left(),
                    context.progress,
                    stock=context.settings.stock_build,
                )
            except CompileError as error:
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
