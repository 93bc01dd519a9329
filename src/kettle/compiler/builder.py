"""Turns the arguments of `load_inline` or `load` into a library, by the quickest true way."""

import errno
import json
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from kettle.backends.example_job import WARMING
from kettle.common.cache import Cache
from kettle.common.errors import MachineError
from kettle.compiler.cudnn import with_cudnn
from kettle.compiler.cutlass import with_cutlass
from kettle.compiler.diagnostics.parsing import last_words, parse_diagnostics
from kettle.compiler.errors import CompileError, NeedsStockBuild
from kettle.compiler.fast.backlog import Backlog
from kettle.compiler.fast.build import FastBuild, brief, slow_notice
from kettle.compiler.fast.recipes import LIBRARY
from kettle.compiler.fast.shared import SharedParts
from kettle.compiler.flags import arch_list, line_flags
from kettle.compiler.request import BuildRequest, stock_sources, without_name
from kettle.compiler.steps import BuildStep, StepFailed, StepRunner, native
from kettle.compiler.toolchain import Toolchain, find_toolchain
from kettle.sandbox.command import Command, Completed, Runner

_INLINE_ONLY = {
    *("cpp_sources", "cuda_sources", "functions"),
    *("with_pytorch_error_handling", "no_implicit_headers"),
}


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
        self,
        cache_dir: Path,
        scratch_root: Path,
        run: Runner,
        capability: tuple[int, int] | None,
        run_aside: Runner | None = None,
    ) -> None:
        """With `run_aside`, which outlasts a job, builds need not wait for precompiled headers."""
        self._cache = Cache(cache_dir)
        self._scratch_root = scratch_root
        self._run, self._run_aside = run, run_aside
        self._backlog: Backlog | None = None
        self._capability = capability
        self._indexed: set[tuple[bool, bool]] = set()

    def build(
        self,
        request: BuildRequest,
        timeout_s: float,
        progress: Callable[[str], None],
        *,
        stock: bool = False,
        runner: Runner | None = None,  # for this build alone
    ) -> Built:
        """Raises CompileError, BuildLimitError or MachineError."""
        warms = request.name.startswith(WARMING)
        request = with_cutlass(without_name(request))
        request = with_cudnn(request, self._toolchain.torch, self._toolchain.env)
        ran = []

        def run(command: Command) -> Completed:
            ran.append(command)
            return (runner or self._run)(command)

        steps = StepRunner(self._cache, self._scratch_root, run, self._toolchain)
        if self._run_aside and not self._backlog:
            self._backlog = Backlog(replace(steps, run=self._run_aside))
        shared = SharedParts(steps, progress, self._indexed, None if warms else self._backlog)
        with _disk_faults(), self._noting(shared.missed):
            try:
                if stock:
                    raise NeedsStockBuild("a setting that asks for it")
                build = FastBuild(request, shared, self._capability)
                library, reason = build.run(timeout_s), build.slow_because
            except NeedsStockBuild as fallback:
                reason = brief(str(fallback))
                progress(slow_notice(reason))
                ran.clear()
                library = _build_stock(request, steps, self._capability, timeout_s)
        name = f"kettle_{library.parent.name}.{request.name}"
        return Built(library, name, "cached" if not ran else "stock" if reason else "fast", reason)

    def catch_up(self) -> None:
        """After a job, whose timing it would disturb: precompile what its builds did without."""
        if self._backlog:
            self._backlog.start()

    @contextmanager
    def _noting(self, missed: list[BuildStep]) -> Iterator[None]:
        """After a failure too, since the next attempt will have the same flags."""
        try:
            yield
        finally:
            if self._backlog:
                self._backlog.add(missed)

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


def _build_stock(
    request: BuildRequest, steps: StepRunner, capability: tuple[int, int] | None, timeout_s: float
) -> Path:
    """By torch's own function, in a confined process."""
    if shutil.which("ninja", path=steps.toolchain.env["PATH"]) is None:
        raise MachineError("The stock build needs ninja, which was not found: pip install ninja.")
    arguments = request.model_dump(mode="json", exclude={"arch_list", "from_files"})
    files = stock_sources(request) if request.from_files else {}
    if files:
        arguments = {name: value for name, value in arguments.items() if name not in _INLINE_ONLY}
        arguments["sources"] = list(files)
    arguments["extra_cuda_cflags"][:0] = line_flags(request)
    step = BuildStep(
        programs=[[sys.executable, "stock.py", LIBRARY]],
        products=[LIBRARY],
        texts=native("stock.py") | files | {"arguments.json": json.dumps(arguments)},
        env={"TORCH_CUDA_ARCH_LIST": arch_list(request, capability), "CUDA_VISIBLE_DEVICES": ""},
    )
    try:
        return steps.make(step, time.monotonic() + timeout_s) / LIBRARY
    except StepFailed as failure:
        diagnostics = parse_diagnostics(str(failure)) or [last_words(str(failure))]
        raise CompileError(diagnostics, stock_sources(request), by_stock=True) from failure
