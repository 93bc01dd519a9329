"""A solution, or the reference, set up for the tools that look at it and give no verdict."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kettle.common.errors import MachineError
from kettle.compiler.builder import Built
from kettle.compiler.request import BuildRequest
from kettle.judge.context import JobContext
from kettle.judge.draws import OWN_INPUTS, Draw
from kettle.judge.tasks.binaries.disassembler import Disassembler
from kettle.judge.tasks.binaries.machine_code import MachineCode, SolutionLines
from kettle.judge.tasks.nvidia_tools import Unavailable
from kettle.judge.timing.benchmark import method_of
from kettle.judge.timing.roofline import floor_of
from kettle.judge.timing.series import hold_for, measurement_of
from kettle.judge.workers.handle import WorkerHandle
from kettle.judge.workers.pool import WorkerPool
from kettle.judge.workers.reference import Reference
from kettle.judge.workers.side import Side
from kettle.judge.workers.solution import Solution, admit
from kettle.records.analysis import Launch, Profile
from kettle.records.device import GpuSpecs
from kettle.records.job_record import Failure, JobFailed, TimingMethod
from kettle.records.result import Compilation, Outcome, failed_outcome
from kettle.records.roofline import Floor
from kettle.wire import protocol, replies

_REPORT_TIMEOUT_S = 60
_MOST_JIT_FILES = 200


@dataclass(frozen=True)
class Probed:
    """What a wrapper left. Its output and its files are hostile input."""

    status: int
    output: str
    scratch: Path  # kept until the job ends
    failure: Failure | None  # why the call did not get through


class Specimen:
    """Use `opened()` first. Steps raise `JobFailed`; `solution` is valid even then."""

    def __init__(self, context: JobContext) -> None:
        self._context = context
        self.solution: Solution | None = None  # None: the specimen is the reference
        self.source = ""
        self.interpreter: str | None = None

    @contextlib.contextmanager
    def opened(self, *, call: bool = True) -> Iterator[None]:
        """Loaded, and with a GPU held. The first call triggers lazy and Triton builds."""
        context = self._context
        workload = context.workloads[-1]
        if context.job.inspection.of_reference:
            self._reference = Reference(context, workload)
            with context.workers.using_device():
                self._reference.construct_first()
        else:
            self.source, _, self.interpreter = admit(context.job, context.host.machine)
            self._reference = Reference(context, workload)
            self.solution = Solution(context, self.source)
            self.solution.load_while(self._reference.construct_first)
        with context.workers.finishing_on_device():
            self._draw = self._reference.draw(OWN_INPUTS, "first")
            if call:
                self._call_first()
            yield

    def require_gpu(self, tool: str) -> GpuSpecs:
        if gpu := self._context.host.machine.device.gpu:
            return gpu
        message = f"The {tool} reads kernels on an NVIDIA GPU, and none is in use."
        raise JobFailed("harness_error", "no_gpu", message)

    @property
    def extensions(self) -> list[tuple[BuildRequest, Built]]:
        """Those built so far, in probes too."""
        return self.solution.extensions if self.solution else []

    def watched_call(self) -> replies.Trace:
        trace = self._side.call(self._draw, "watched").trace
        assert trace is not None  # Side.call sees to that
        return trace

    def timed_calls(self, count: int) -> tuple[TimingMethod, list[replies.Measurement]]:
        return timed_calls(self._context.workers, self._side, self._draw, count)

    def floor(self) -> Floor | None:
        survey = self._reference.survey(self._draw)
        return floor_of(self._context.host, self._context.settings, self._draw, survey)

    def code_of(
        self, gpu: GpuSpecs, launched: Sequence[replies.Work]
    ) -> dict[str, list[MachineCode]]:
        """By symbol: all its extensions' kernels, and those of `launched` that a JIT compiled."""
        workers = self._context.workers
        tools = Disassembler(workers.run_confined, workers.make_scratch, gpu.capability)
        found = [
            code
            for request, built in self.extensions
            if request.cuda_sources
            for code in tools.of_library(built.library, SolutionLines(self.source, request))
        ]
        files, lines = self._jit_binaries(), SolutionLines(self.source)
        for work in launched:
            found += tools.of_jit(files, work.symbol, launch_of(work), lines)
        by_symbol: dict[str, list[MachineCode]] = {}
        for code in found:
            by_symbol.setdefault(code.symbol, []).append(code)
        return by_symbol

    def _jit_binaries(self) -> list[Path]:
        """The JITs' .cubin and .ptx files. The solution wrote them: read them with `copy_out`."""
        found = [
            Path(folder, name)
            for folder, _, names in os.walk(self._side.worker.scratch)  # follows no link
            for name in names
            if name.endswith((".cubin", ".ptx"))
        ]
        return sorted(found)[:_MOST_JIT_FILES]

    def probe(self, worker: WorkerHandle, *, warm: bool = True) -> Probed:
        """One call between cuProfilerStart and cuProfilerStop, in a worker with a wrapper.

        Start that worker early, with `WorkerPool.take`: it has to import torch.
        """
        failure = None
        with self._context.workers.leaving_device():
            try:
                worker.ready()
            except MachineError as error:
                failure = Failure(verdict="harness_error", reason="tool_failed", message=str(error))
        failure = failure or self._call_in(worker, warm)
        ended = worker.finish(_REPORT_TIMEOUT_S)
        return Probed(ended.status, ended.output, worker.scratch, failure)

    def _call_in(self, worker: WorkerHandle, warm: bool) -> Failure | None:
        try:
            side = self._twin(worker)
            self._construct(side)
            request = protocol.Probe(inputs=side.give(self._draw), warm=warm)
            side.ask(request, replies.Done, f"on {self._draw.label}")
        except JobFailed as failed:
            return failed.failure
        return None

    @property
    def _side(self) -> Side:
        return self.solution or self._reference

    def _call_first(self) -> None:
        if self.solution:
            self._construct(self.solution)
        self.watched_call()
        if self.solution:
            self.solution.save_jit_builds()

    def _construct(self, side: Side) -> None:
        side.construct(self._reference.recipe)
        if self._context.settings.backward:  # this pairs the parameters, which may be renamed
            side.load_state(self._reference.state())

    def _twin(self, worker: WorkerHandle) -> Side:
        if self.solution is None:
            return Reference(self._context, self._context.workloads[-1], worker=worker)
        twin = Solution(self._context, self.source, worker)
        twin.extensions = self.solution.extensions
        twin.load()
        return twin


def timed_calls(
    workers: WorkerPool, side: Side, draw: Draw, count: int
) -> tuple[TimingMethod, list[replies.Measurement]]:
    """By the judge's own timer. Under CUPTI each lists its kernels."""
    with workers.lock.held():
        hold_s = hold_for(measurement_of(side.call(draw, "timed")))
        options = {"hold_s": hold_s, "warm": not workers.on_gpu, "list_kernels": True}
        timed = [measurement_of(side.call(draw, "timed", **options)) for _ in range(count)]
    return method_of([side], held=timed[-1].held), timed


def on_specimen(task: Callable[[JobContext, Specimen], Outcome]) -> Callable[[JobContext], Outcome]:
    """The task's record says what was built, whether the task got through or not."""

    def run(context: JobContext) -> Outcome:
        specimen = Specimen(context)
        try:
            found = task(context, specimen)
        except (JobFailed, Unavailable) as error:
            found = failed_outcome(context.job.task, error.failure)
        if isinstance(found, Profile):
            found = found.model_copy(update={"of_reference": context.job.inspection.of_reference})
        solution = specimen.solution
        return found.model_copy(update={"build": solution.build}) if solution else found

    return run


def compile_solution(_: JobContext, specimen: Specimen) -> Compilation:
    with specimen.opened():
        # It may have caught a build's error, but the author wants to know.
        if specimen.solution and specimen.solution.build_error:
            raise JobFailed("compile_error", "build_failed", specimen.solution.build_error)
    return Compilation()


def launch_of(work: replies.Work) -> Launch | None:
    return Launch(**work.shape.model_dump()) if work.shape else None
