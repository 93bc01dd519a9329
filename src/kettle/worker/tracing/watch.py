"""Watching one call: which operators ran, which code was the solution's own, and for how long."""

import bisect
import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from time import perf_counter_ns
from typing import Any

import torch
from torch import nn
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.jit._fuser import optimized_execution
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from kettle.wire.replies import Trace
from kettle.wire.tree import Values, tensor_nodes
from kettle.worker.clocks.cupti import Activity
from kettle.worker.clocks.timers import Clock, CuptiClock
from kettle.worker.clocks.work import WorkItem, summarise
from kettle.worker.memory.guards import Guards
from kettle.worker.tracing.flow import Flow
from kettle.worker.tracing.operators import OperatorMode, OperatorTally, computes, kind_of
from kettle.worker.tracing.own_calls import OwnCall, OwnCalls
from kettle.worker.tracing.threads import (
    counting_other_threads,
    following_other_threads,
    unobserved,
)

_COMPOSITE = DispatchKey.CompositeImplicitAutograd


class CallWatcher(OperatorMode):
    """Also has the tensors that a call allocates guarded, and poisoned if they are left unset."""

    def __init__(self, clock: Clock, device: torch.device, guards: Guards) -> None:
        super().__init__()
        self._guards = guards
        self._inner_key = cache(self._key_that_calls_other_operators)
        self._backend = DispatchKey.CUDA if device.type == "cuda" else DispatchKey.CPU
        self._cupti = clock.cupti if isinstance(clock, CuptiClock) else None
        self._now: Callable[[], int] = self._cupti.now_ns if self._cupti else perf_counter_ns
        self.own_calls = OwnCalls(device)
        self._flow: Flow | None = None
        self._followed: Flow | None = None  # the same, during a call in which it is followed
        self._program: object = None  # of the last watched call
        self._result_used = False  # once that is shown for a program, its flow is left alone
        self._library_kernels: set[str] = set()
        self._capturing: OperatorTally | None = None
        self._begin()

    def follow_solution(self) -> None:
        self._flow = Flow()
        self._follow_graphs()

    def _follow_graphs(self) -> None:
        """Count a graph's operators at each replay, where no operator is dispatched."""
        graph_type: Any = torch.cuda.CUDAGraph
        begin, end, replay = graph_type.capture_begin, graph_type.capture_end, graph_type.replay

        outside_watched_call = contextlib.ExitStack()

        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
            begin(graph, *args, **kwargs)
            graph.kettle_operators = self._capturing = OperatorTally()
            if self not in _get_current_dispatch_mode_stack():
                outside_watched_call.enter_context(self)

        def capture_end(graph: Any) -> None:
            outside_watched_call.close()
            self._capturing = None
            end(graph)

        def counted_replay(graph: Any) -> None:
            self._operators.add(graph.kettle_operators)
            self._replayed = True
            replay(graph)

        graph_type.capture_begin, graph_type.capture_end = capture_begin, capture_end
        graph_type.replay = counted_replay

    @contextlib.contextmanager
    def watching(
        self, program: nn.Module | None = None, inputs: Sequence[torch.Tensor] = ()
    ) -> Iterator[None]:
        self._begin()
        self._empty_input = any(tensor.numel() == 0 for tensor in inputs)
        self._is_first, self._program = program is not self._program, program
        self._result_used &= not self._is_first
        with contextlib.ExitStack() as stack:
            if self._flow and program is not None and not self._result_used:
                state = (*program.parameters(), *program.buffers())
                stack.enter_context(self._following(self._flow, (*inputs, *state)))
            if self._flow:
                stack.enter_context(counting_other_threads(self._operators))
            if "torch._dynamo" in sys.modules:  # torch.compile's output is not own code
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(optimized_execution(False))  # nor is TorchScript's
            if self._cupti:
                self._cupti.record_device(True)
                self._cupti.drain()
                self._cupti.record_host_calls(True)
                stack.callback(self._cupti.record_host_calls, False)
            self.own_calls.calls = self._own_host_calls
            stack.callback(setattr, self.own_calls, "calls", None)
            stack.enter_context(self)
            yield
        self._finished_ns = self._now()

    def trace(self, answer: Values) -> Trace:
        """What the last watched call did. The device must have finished it."""
        calls = self._own_host_calls
        own = [WorkItem(call.name, True, call.nanoseconds) for call in calls]
        work = summarise(self._device_launches() if self._cupti else own + self._host_calls)
        # A first call may tune, and it meets the module's constants for the first time.
        if self._flow and not (self._result_used or self._is_first):
            nodes = zip(tensor_nodes(answer.tree).values(), answer.tensors, strict=True)
            tensors = (tensor for node, tensor in nodes if node.device != "python")
            plain = any(call.returned_plain_values for call in calls)
            self._result_used = plain or self._flow.reaches(tensors)
        backends = {call.backend for call in calls}
        if self._replayed or (not calls and any(each.own for each in work)):
            backends = self.own_calls.backends  # launched by what an earlier call left behind
        return Trace(
            operators=self._operators.uses(),
            work=work,
            backends=tuple(sorted(backends)),
            result_used=self._result_used,
            empty_input=self._empty_input,
            empty_outputs=bool(answer.tensors) and not answer.nbytes,
        )

    def run(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if key := self._inner_key(func):
            with self:
                return func._op_dk(key, *args, **kwargs)
        flow, fed = self._followed, False
        if flow:
            with self._aside():
                fed = flow.feeds(func, args, kwargs)
        if self._capturing is None:
            with self._aside():
                self._guards.before_operator(func, args)
        start = self._now()
        result = func(*args, **kwargs)
        (self._capturing or self._operators).count(func, args)
        if computes(func):
            self._host_calls.append(WorkItem(func._schema.name, False, self._now() - start))
        end = self._now()
        self._operator_spans += (start, end)
        self.own_calls.library_ns += end - start
        if self._capturing is None:
            with self._aside():
                self._guards.after_operator(func, args, result)
        if flow:
            with self._aside():
                flow.note(func, args, kwargs, result, fed=fed)
        return result

    @contextlib.contextmanager
    def _following(self, flow: Flow, given: Sequence[torch.Tensor]) -> Iterator[None]:
        flow.begin(given)
        self._followed = flow
        try:
            with flow.following_into_python(self._aside), following_other_threads(flow):
                yield
        finally:
            self._followed = None

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """For the watcher's own work, which is neither the solution's nor PyTorch's."""
        start = self._now()
        with torch._C._DisableTorchDispatch(), unobserved():
            yield
        end = self._now()
        self._poison_spans += (start, end)
        self.own_calls.library_ns += end - start

    def _begin(self) -> None:
        self._operators = OperatorTally()
        self._operator_spans: list[int] = []  # start, end, start, end...
        self._poison_spans: list[int] = []
        self._host_calls: list[WorkItem] = []
        self._own_host_calls: list[OwnCall] = []
        self._is_first = self._empty_input = False
        self._finished_ns = 0
        self._replayed = False

    def _key_that_calls_other_operators(self, operator: OpOverload) -> DispatchKey | None:
        """Custom operators, and composite ones in inference mode, would hide what they call."""
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        name = operator.name()
        if kind_of(operator) == "custom":
            keys = (self._backend, DispatchKey.CompositeExplicitAutograd)
            return next((key for key in (*keys, _COMPOSITE) if has_kernel(name, key)), None)
        if (computes(operator) or operator.is_view) and has_kernel(name, _COMPOSITE):
            return None if has_kernel(name, self._backend) else _COMPOSITE
        return None

    def _device_launches(self) -> Iterator[WorkItem]:
        assert self._cupti is not None
        activities, call_starts = self._cupti.drain()
        self._cupti.record_device(False)  # or the next call would first read those of the checks
        launched = [
            (activity, call_starts[activity.correlation])
            for activity in activities
            if call_starts.get(activity.correlation, self._finished_ns) < self._finished_ns
        ]
        for activity, at in launched:
            if _within(self._operator_spans, at):
                self._library_kernels.add(activity.name)
        for activity, at in launched:
            if not _within(self._poison_spans, at):
                yield WorkItem.of(activity, own=self._is_own(activity, at))

    def _is_own(self, activity: Activity, launched_at: int) -> bool:
        if _within(self._operator_spans, launched_at) or activity.is_pytorch_kernel:
            return False
        # A graph's kernels are launched outside any operator, so there only the name can tell.
        return not (self._replayed and activity.name in self._library_kernels)


def _within(spans: list[int], moment: int) -> bool:
    return bisect.bisect_right(spans, moment) % 2 == 1
