"""The operators of other threads, Python's and C++'s, which a dispatch mode does not see."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch._C import _profiler
from torch._ops import OpOverload

from kettle.sandbox.libc import memory_file
from kettle.worker.tracing.flow import Flow
from kettle.worker.tracing.operators import OperatorMode, OperatorTally, computes, is_composite

# The observer's JSON is not valid where an argument holds a quote.
_NODE = re.compile(
    r'"id": (\d+), "name": "[^"]*", "ctrl_deps": (\d+),\s*"inputs": (.*)\s*"outputs": .*\s*'
    r'.*"op_schema", "type": "string", "value": "(?:aten::(\w+)(?:\.(\w+))?)?'
)
_ELEMENTS = re.compile(r'\[\d+,\d+,\d+,(\d+),\d+,"')
_THREAD = threading.local()


@contextlib.contextmanager
def counting_other_threads(tally: OperatorTally) -> Iterator[None]:
    """Through PyTorch's execution trace, its one observer that is not bound to a thread."""
    descriptor = memory_file()
    try:
        with unobserved():
            with _quietly():
                _profiler._add_execution_trace_observer(f"/proc/self/fd/{descriptor}")
                _profiler._enable_execution_trace_observer()
            try:
                yield
            finally:
                with _quietly():
                    _profiler._disable_execution_trace_observer()
                _profiler._remove_execution_trace_observer()
        with open(descriptor, "rb", closefd=False) as trace:
            _count(trace.read().decode(errors="replace"), tally)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def following_other_threads(flow: Flow) -> Iterator[None]:
    """Into the threads that a call starts, and the work that it hands to a pool."""
    start, submit, active = threading.Thread.start, ThreadPoolExecutor.submit, threading.Event()

    def followed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        torch._C._push_on_torch_dispatch_stack(_FlowMode(flow, active))
        try:
            return function(*args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def start_followed(thread: threading.Thread) -> None:
        target = vars(thread).get("_target")
        if getattr(target, "__module__", None) != ThreadPoolExecutor.__module__:
            vars(thread)["run"] = partial(followed, thread.run)
        start(thread)

    def submit_followed(pool: ThreadPoolExecutor, /, *args: Any, **kwargs: Any) -> Any:
        return submit(pool, followed, *args, **kwargs)

    thread_type: Any = threading.Thread
    pool_type: Any = ThreadPoolExecutor
    thread_type.start, pool_type.submit = start_followed, submit_followed
    active.set()
    try:
        yield
    finally:
        active.clear()
        thread_type.start, pool_type.submit = start, submit


class _FlowMode(OperatorMode):
    def __init__(self, flow: Flow, active: threading.Event) -> None:
        super().__init__()
        self._flow, self._active = flow, active

    def run(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not self._active.is_set():
            return func(*args, **kwargs)
        with unobserved():
            fed = self._flow.feeds(func, args, kwargs)
        result = func(*args, **kwargs)
        with unobserved():
            self._flow.note(func, args, kwargs, result, fed=fed)
        return result


def _count(trace: str, tally: OperatorTally) -> None:
    """As a dispatch mode would: what composite operators call, and nothing that others do."""
    inside: set[str] = set()
    nodes = sorted(_NODE.findall(trace), key=lambda node: int(node[0]))  # parents first
    for id_, parent, inputs, name, overload in nodes:
        packet = getattr(torch.ops.aten, name, None) if name else None
        operator = getattr(packet, overload or "default", None)
        if parent in inside:
            inside.add(id_)
        elif operator is not None and not is_composite(operator):
            inside.add(id_)
            if computes(operator):
                tally.note(operator, sum(map(int, _ELEMENTS.findall(inputs))))


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For this thread alone."""
    was_observed = getattr(_THREAD, "observed", True)
    _THREAD.observed = False
    torch._C._autograd._enable_record_function(False)
    try:
        yield
    finally:
        _THREAD.observed = was_observed
        torch._C._autograd._enable_record_function(was_observed)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The observer's log lines would stand in a crash's message as the solution's last output."""
    kept, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 2)
    os.close(nowhere)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
