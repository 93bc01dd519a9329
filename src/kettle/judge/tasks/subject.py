"""A solution, or the reference, set up for the tools that look at it and give no verdict."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kettle.common.errors import MachineError
from kettle.compiler.builder import Built
from kettle.compiler.request import BuildRequest
from kettle.judge.context import Context
from kettle.judge.correctness.trials import OWN_INPUTS
from kettle.judge.failure import JobFailed
from kettle.judge.timing.benchmark import hold_for, measurement_of, method_of
from kettle.judge.timing.roofline import floor_of, try_measuring_ceilings
from kettle.judge.workers.handle import WorkerHandle
from kettle.judge.workers.opening import admit, load_while
from kettle.judge.workers.reference import Reference
from kettle.judge.workers.side import CallStyle, Side
from kettle.judge.workers.solution import Solution
from kettle.records.job_record import Build, Failure, TimingMethod
from kettle.records.roofline import Floor
from kettle.wire import protocol

_REPORT_TIMEOUT_S = 60
_MOST_JIT_FILES = 200


@dataclass(frozen=True)
class Probed:
    """What a wrapper left. Its output and its files are hostile input."""

    status: int
    output: str
    scratch: Path  # kept until the job ends
    failure: Failure | None  # why the call did not get through


class Subject:
    """Make one, then use `opened()`. Steps raise `JobFailed`; `build` is valid even then."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._solution: Solution | None = None
        self.source: str | None = None  # None: the subject is the reference

    @contextlib.contextmanager
    def opened(self, *, call: bool = True) -> Iterator[None]:
        """Loaded, and with a GPU held. The first call triggers lazy and Triton builds."""
        context = self._context
        workload = context.workloads[-1]
        if context.job.task == "profile":
            try_measuring_ceilings(context)
        if context.job.inspection.of_reference:
            self._reference = Reference(context, workload)
            with context.using_device():
                self._reference.construct_first()
        else:
            self.source = admit(context)[0]
            self._reference = Reference(context, workload)
            self._solution = Solution(context, self.source)
            load_while(context, self._solution, self._reference.construct_first)
        with context.finishing_on_device():
            self._draw = self._reference.draw(OWN_INPUTS, "first")
            if call:
                self._call_first()
            yield

    @property
    def build(self) -> Build:
        return self._solution.build if self._solution else Build()

    @property
    def build_error(self) -> str | None:
        """Of a build whose failure the solution caught."""
        return self._solution.build_error if self._solution else None

    @property
    def extensions(self) -> list[tuple[BuildRequest, Built]]:
        """Those built so far, in probes too."""
        return self._solution.extensions if self._solution else []

    def watched_call(self) -> protocol.Trace:
        trace = self._side.call(self._draw, CallStyle("watched")).trace
        assert trace is not None  # Side.call sees to that
        return trace

    def timed_calls(self, count: int) -> tuple[TimingMethod, list[protocol.Measurement]]:
        """By the judge's own timer. Under CUPTI each lists its kernels."""
        context, side = self._context, self._side
        with context.lock.held():
            hold_s = hold_for(measurement_of(side.call(self._draw, CallStyle("timed"))))
            style = CallStyle("timed", hold_s=hold_s, warm=not context.on_gpu, list_kernels=True)
            timed = [measurement_of(side.call(self._draw, style)) for _ in range(count)]
        return method_of([side], held=timed[-1].held), timed

    def floor(self) -> Floor | None:
        return floor_of(self._context, self._draw, self._reference.survey(self._draw))

    def jit_binaries(self) -> list[Path]:
        """Triton's .cubin and .ptx files. The solution wrote them: read them with `copy_out`."""
        found = [
            Path(folder, name)
            for folder, _, names in os.walk(self._side.worker.scratch)  # follows no link
            for name in names
            if name.endswith((".cubin", ".ptx"))
        ]
        return sorted(found)[:_MOST_JIT_FILES]

    def probe(self, worker: WorkerHandle, *, warm: bool = True) -> Probed:
        """One call between cuProfilerStart and cuProfilerStop, in a worker with a wrapper.

        Start that worker early, with `context.wrapped_worker`: it has to import torch.
        """
        failure = None
        with self._context.leaving_device():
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
            side.construct(self._reference.model)
            request = protocol.Probe(inputs=side.give(self._draw), warm=warm)
            side.ask(request, protocol.Done, f"on {self._draw.label}")
        except JobFailed as failed:
            return failed.failure
        return None

    @property
    def _side(self) -> Side:
        return self._solution or self._reference

    def _call_first(self) -> None:
        if self._solution:
            self._solution.construct(self._reference.model)
        self.watched_call()
        if self._solution:
            self._solution.save_jit_builds()

    def _twin(self, worker: WorkerHandle) -> Side:
        if self._solution is None or self.source is None:
            return Reference(self._context, self._context.workloads[-1], worker=worker)
        twin = Solution(self._context, self.source, worker)
        twin.extensions = self._solution.extensions
        twin.load()
        return twin
