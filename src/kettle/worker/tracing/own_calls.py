"""Calls of the solution's own functions, for where CUPTI cannot say what ran."""

import functools
import inspect
from collections.abc import Callable, Iterable
from time import perf_counter_ns
from types import ModuleType
from typing import Any

import torch

_NO_WORK = ("__init__", "__repr__", "__new__")


class OwnCalls:
    """Wraps each function, so that it is seen from any thread and through any alias."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, int]] | None = None  # name and nanoseconds, while watched
        self.library_ns = 0  # spent in PyTorch's operators, which is not the function's own time

    def follow_extension(self, loaded: object, operators: Iterable[str]) -> None:
        for name, value in list(vars(loaded).items()) if isinstance(loaded, ModuleType) else ():
            if inspect.isbuiltin(value):
                setattr(loaded, name, self._noting(value, name))
            elif isinstance(value, type):
                for method, function in list(vars(value).items()):
                    if type(function).__name__ == "instancemethod" and method not in _NO_WORK:
                        setattr(value, method, self._noting(function, f"{name}.{method}"))
        for name in {operator.partition(".")[0] for operator in operators}:
            namespace, _, short_name = name.partition("::")
            packet = getattr(getattr(torch.ops, namespace), short_name)
            overloads = [getattr(packet, overload) for overload in packet.overloads()]
            for operator in (packet, *overloads):
                operator._op = self._noting(operator._op, name)

    def follow_launches(self, kernel_type: type, method: str) -> None:
        name = f"{kernel_type.__module__.partition('.')[0].capitalize()} kernel"
        setattr(kernel_type, method, self._noting(getattr(kernel_type, method), name))

    def _noting(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        @functools.wraps(function)
        def noted(*args: Any, **kwargs: Any) -> Any:
            calls = self.calls
            if calls is None:
                return function(*args, **kwargs)
            start, library_ns = perf_counter_ns(), self.library_ns
            result = function(*args, **kwargs)
            calls.append((name, perf_counter_ns() - start - (self.library_ns - library_ns)))
            return result

        return noted
