"""Turns the arguments of a `load_inline` call into a library, by the quickest way that is true."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from kettle.common.cache import Cache
from kettle.common.errors import MachineError
from kettle.compiler.diagnostics.explain import without_paths
from kettle.compiler.errors import NeedsStockBuild
from kettle.compiler.fast.build import FastBuild
from kettle.compiler.fast.shared import Shared
from kettle.compiler.request import BuildRequest
from kettle.compiler.sources import without_name
from kettle.compiler.steps import StepRunner
from kettle.compiler.stock import build_stock
from kettle.compiler.toolchain import Toolchain, find_toolchain
from kettle.sandbox.command import Command, Completed, Runner


@dataclass(frozen=True)
class Built:
    library: Path
    # Dotted, and different for each library: pybind11 remembers modules by their full name, while
    # Python looks for the entry point by the last part.
    module_name: str
    path: Literal["fast", "stock", "cached"]
    fallback_reason: str | None = None


class Builder:
    """Safe to use from several threads, and from several processes on one cache."""

    def __init__(
        self, cache_dir: Path, scratch_root: Path, run: Runner, capability: tuple[int, int] | None
    ) -> None:
        self._cache = Cache(cache_dir)
        self._scratch_root = scratch_root
        self._run = run
        self._capability = capability

    def build(
        self,
        request: BuildRequest,
        timeout_s: float,
        progress: Callable[[str], None],
        *,
        stock: bool = False,
    ) -> Built:
        """Raises CompileError, BuildLimitError or MachineError."""
        request = without_name(request)
        ran = []

        def run(command: Command) -> Completed:
            ran.append(command)
            return self._run(command)

        steps = self._steps(run)
        with _disk_faults():
            reason = None
            try:
                if stock:
                    raise NeedsStockBuild("a setting that asks for it")
                shared = Shared(steps, progress)
                library = FastBuild(request, shared, self._capability).run(timeout_s)
            except NeedsStockBuild as fallback:
                reason = without_paths(" ".join(str(fallback).split())[:300])
                progress(f"Using the stock build, which is slow, because of {reason}")
                ran.clear()
                library = build_stock(request, steps, self._capability, timeout_s)
        name = f"kettle_{library.parent.name}.{request.name}"
        return Built(library, name, "cached" if not ran else "stock" if reason else "fast", reason)

    def _steps(self, run: Runner) -> StepRunner:
        return StepRunner(self._cache, self._scratch_root, run, self._toolchain)

    @cached_property
    def _toolchain(self) -> Toolchain:
        return find_toolchain()


@contextmanager
def _disk_faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = "the disk is full" if full else str(error)
        raise MachineError(f"A build could not use its files: {cause}.") from error
