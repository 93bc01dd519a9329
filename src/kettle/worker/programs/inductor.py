"""Inductor compiles with the device lent to others, and takes it back to benchmark.

It does both in turns: matrix products are benchmarked in the middle of a compilation, and other
kernels at their first call, which compiles further variants of them.
"""

import functools
import pkgutil
import threading
from collections.abc import Callable

import torch

# Each makes tensors on the device or times something there. None is public, so a torch may lack
# some; every measurement then still passes through the last three.
ON_DEVICE = (
    "select_algorithm:AlgorithmSelectorCache.benchmark",
    "fx_passes.pad_mm:_should_pad",
    "codegen.triton:TritonScheduling.benchmark_codegened_module",
    "runtime.benchmarking:benchmarker.benchmark",
    "runtime.benchmarking:benchmarker.benchmark_gpu",
    "runtime.benchmarking:benchmarker.benchmark_cpu",
)
OFF_DEVICE = ("runtime.triton_heuristics:CachingAutotuner._precompile_config",)


class DeviceTurns:
    """Starts on the device. Steps nest, and each returns to the state that it found."""

    def __init__(self, give_up: Callable[[], None], take_back: Callable[[], None]) -> None:
        self._moves = {False: give_up, True: take_back}
        self._on_device = [True]

    def enter(self, *, on_device: bool) -> None:
        self._on_device.append(on_device)
        if on_device != self._on_device[-2]:
            self._moves[on_device]()

    def leave(self) -> None:
        if self._on_device.pop() != self._on_device[-1]:
            self._moves[self._on_device[-1]]()

    def follow_inductor(self) -> None:
        # Its C++ header is too large to keep, and would be made anew even for a cached kernel.
        pkgutil.resolve_name("torch._inductor.config").cpp_cache_precompile_headers = False
        torch._dynamo.callback.on_compile_start(lambda _: self.enter(on_device=False))
        torch._dynamo.callback.on_compile_end(lambda _: self.leave())
        for place in (*ON_DEVICE, *OFF_DEVICE):
            if found := find(place):
                setattr(*found, self.around(getattr(*found), on_device=place in ON_DEVICE))

    def around(self, step: Callable[..., object], *, on_device: bool) -> Callable[..., object]:
        @functools.wraps(step)
        def in_its_turn(*args: object, **kwargs: object) -> object:
            if threading.current_thread().name.startswith("ThreadPool"):  # these only compile
                return step(*args, **kwargs)
            self.enter(on_device=on_device)
            try:
                return step(*args, **kwargs)
            finally:
                self.leave()

        return in_its_turn


def find(place: str) -> tuple[object, str] | None:
    """What has that attribute, and its name."""
    module, _, path = place.partition(":")
    holder, _, name = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(f"torch._inductor.{module}:{holder}")
    except (ImportError, AttributeError):
        return None
    return (owner, name) if hasattr(owner, name) else None
