"""Calls of the solution's own functions: in which language, and on the CPU for how long."""

import functools
import inspect
from collections.abc import Callable, Iterable
from time import perf_counter_ns
from types import ModuleType
from typing import Any, NamedTuple

import torch

from kettle.backends.backend import Backend
from kettle.backends.table import default_backend

_NO_WORK = ("__init__", "__repr__", "__new__")


class OwnCall(NamedTuple):
    name: str
    backend: str
    nanoseconds: int
    returned_plain_values: bool  # such as a number that it computed from a tensor


class OwnCalls:
    """Wraps each function, so that it is seen from any thread and through any alias."""

    def __init__(self, device: torch.device) -> None:
        self._extension_backend = default_backend(device.type).name
        self.calls: list[OwnCall] | None = None  # while watched
        self.backends: set[str] = set()  # of every call so far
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

    def follow_function(self, function: Callable[..., Any], name: str) -> Callable[..., Any]:
        """Of an extension that is no Python module."""
        return self._noting(function, name)

    def follow_launches(self, kernel_type: type, method: str, backend: Backend) -> None:
        launch = getattr(kernel_type, method)
        if method not in vars(kernel_type):  # its base class's launches are another language's
            launch = inspect.unwrap(launch)
        setattr(
            kernel_type, method, self._noting(launch, f"{backend.language} kernel", backend.name)
        )

    def _noting(
        self, function: Callable[..., Any], name: str, jit_backend: str | None = None
    ) -> Callable[..., Any]:
        backend = jit_backend or self._extension_backend

        @functools.wraps(function)
        def noted(*args: Any, **kwargs: Any) -> Any:
            self.backends.add(backend)
            calls = self.calls
            if calls is None:
                return function(*args, **kwargs)
            start, library_ns = perf_counter_ns(), self.library_ns
            result = function(*args, **kwargs)
            nanoseconds = perf_counter_ns() - start - (self.library_ns - library_ns)
            plain = not jit_backend and bool(args or kwargs) and _has_plain_values(result)
            calls.append(OwnCall(name, backend, nanoseconds, plain))
            return result

        return noted


def _has_plain_values(result: object) -> bool:
    if isinstance(result, list | tuple):
        return any(map(_has_plain_values, result))
    return result is not None and not isinstance(result, torch.Tensor)
