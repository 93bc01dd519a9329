"""The fast path: compiles main.cpp and the halves of cuda.cu side by side, and links them."""

import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from kettle.compiler.cxx import includes
from kettle.compiler.cxx.header_names import Names, read_names
from kettle.compiler.cxx.split import Split, needs_torch
from kettle.compiler.cxx.tokens import code_tokens
from kettle.compiler.diagnostics.parsing import parse_diagnostics
from kettle.compiler.errors import CompileError, NeedsStockBuild
from kettle.compiler.fast.error_triage import UnitContext, certain_errors, unmatched
from kettle.compiler.fast.recipes import LIBRARY, NAMES, OBJECT, Recipes
from kettle.compiler.fast.shared import SharedParts
from kettle.compiler.fast.symbols import kernel_instances, read_symbols, unloadable
from kettle.compiler.fast.units import Unit, device_unit, host_unit
from kettle.compiler.flags import sort_flags
from kettle.compiler.request import CUDA, MAIN, BuildRequest, stock_sources
from kettle.compiler.steps import BuildStep, StepFailed

T = TypeVar("T")

_MOST_WORDS = 50_000


class FastBuild:
    """One request's build. Raises `NeedsStockBuild` wherever it cannot be sure of the outcome."""

    def __init__(
        self, request: BuildRequest, shared: SharedParts, capability: tuple[int, int] | None
    ) -> None:
        if request.cuda_sources and request.with_cuda is False:
            raise NeedsStockBuild("CUDA sources with with_cuda=False")
        if not shared.is_gcc():
            raise NeedsStockBuild("a C++ compiler other than GCC")
        self._shared = shared
        self._sources = stock_sources(request)
        # Splitting runs in the judge, with no deadline, and some of it is quadratic at worst.
        if len(re.findall(r"\w+|\S", "".join(self._sources.values()))) > _MOST_WORDS:
            raise NeedsStockBuild("a very long source")
        self._flags = sort_flags(request, capability)
        with_cuda = bool(request.cuda_sources or request.with_cuda)
        self._recipes = Recipes(shared, request.name, with_cuda)
        self._module_name = request.name if request.is_python_module else None
        self._deadline = 0.0

        self._tokens = {file: code_tokens(text) for file, text in self._sources.items()}
        self._host_units = {MAIN: host_unit(MAIN, self._tokens[MAIN], self._flags.main)}
        self._split: Split | None = None
        if CUDA in self._tokens and needs_torch(self._tokens[CUDA]):
            if faults := unmatched(self._tokens[CUDA]):
                raise CompileError(faults, self._sources)
            self._split = Split(self._tokens[CUDA])
            self._host_units[CUDA] = host_unit(CUDA, self._split.host_half(), self._flags.host)

    def run(self, timeout_s: float) -> Path:
        """What is shared between solutions is built first, and not on this one's time."""
        units = list(self._host_units.values())
        bound = any(unit.uses_stand_in for unit in units)
        shared_parts: list[Callable[[], object]] = [partial(self._host_step, u) for u in units]
        shared_parts += [partial(self._index_torch, u) for u in units if u.precompiled]
        try:
            self._side_by_side(shared_parts + [self._shared.binding] * bound)
        except StepFailed as failure:
            raise self._verdict(failure, None, "the shared headers") from failure
        self._deadline = time.monotonic() + timeout_s

        in_turn = self._split is not None and self._split.has_templates
        jobs: list[Callable[[], list[Path]]] = [
            partial(self._compile_host, unit, then_device=in_turn and unit.file == CUDA)
            for unit in units
        ]
        if CUDA in self._tokens and not in_turn:
            jobs.append(lambda: [self._compile_device()])
        objects = [entry / OBJECT for entries in self._side_by_side(jobs) for entry in entries]
        return self._link([*objects, self._shared.binding()] if bound else objects)

    def _host_step(self, unit: Unit) -> BuildStep:
        return self._recipes.host(unit, self._flags.main if unit.file == MAIN else self._flags.host)

    def _index_torch(self, unit: Unit) -> None:
        """Beside the precompiling it adds no wait, and the first error would wait seconds."""
        kind = self._recipes.with_cuda, unit.file == CUDA
        if kind not in self._shared.indexed:
            self._shared.once(self._recipes.names(includes.WIDEST, by_nvcc=unit.file == CUDA))
            self._shared.indexed.add(kind)

    def _compile_host(self, unit: Unit, then_device: bool) -> list[Path]:
        host = self._compile(unit, self._host_step(unit))
        if not (then_device and self._split):
            return [host]
        # Only the compiled host half can say which instances of kernel templates it launches.
        instances = kernel_instances(read_symbols(host), self._split.defines)
        return [host, self._compile_device(instances)]

    def _compile_device(self, instances: Sequence[str] = ()) -> Path:
        tokens = self._tokens[CUDA]
        if self._split:
            tokens = self._split.device_half(re.findall(r"\w+", " ".join(instances)))
        unit = device_unit(tokens, instances, whole=self._split is None)
        return self._compile(unit, self._recipes.device(unit, self._flags.device), on_device=True)

    def _compile(self, unit: Unit, step: BuildStep, on_device: bool = False) -> Path:
        try:
            return self._shared.steps.make(step, self._deadline)
        except StepFailed as failure:
            split = self._split if unit.file == CUDA else None
            context = UnitContext(
                source=self._sources[unit.file],
                intact=split.bodies(on_device) if split else None,
                dropped_names=split.dropped_names(unit.tokens) if split else set(),
                header_names=cache(partial(self._header_names, unit)),
            )
            half = "the device half" if on_device else "the host half"
            raise self._verdict(failure, context, MAIN if unit.file == MAIN else half) from failure

    def _header_names(self, unit: Unit) -> Names:
        headers = includes.headers_of(self._tokens[unit.file])
        lacking = {h for h in headers if h in unit.dropped or includes.is_torch(h)}
        if lacking & includes.WHOLE_API:
            lacking = lacking - includes.WHOLE_API - {includes.TYPES} | {includes.WIDEST}
        steps = [self._recipes.names(header, by_nvcc=unit.file == CUDA) for header in lacking]
        make = partial(self._shared.steps.make, deadline=self._deadline)
        try:
            with ThreadPoolExecutor(4) as pool:
                return read_names([entry / NAMES for entry in pool.map(make, steps)])
        except StepFailed as failure:
            raise NeedsStockBuild("a header that cannot be read alone") from failure

    def _link(self, objects: list[Path]) -> Path:
        try:
            step = self._recipes.link(objects, self._flags.link)
            entry = self._shared.steps.make(step, self._deadline)
        except StepFailed as failure:
            raise self._verdict(failure, None, "the link") from failure
        symbols = read_symbols(entry)
        for symbol in symbols:
            if self._split and not symbol.defined and self._split.defines(symbol.name):
                raise NeedsStockBuild(f"halves that do not meet at {symbol.text}")
        if faults := unloadable(symbols, self._sources, self._module_name):
            raise CompileError(faults, self._sources)
        return entry / LIBRARY

    def _verdict(self, failure: StepFailed, context: UnitContext | None, part: str) -> Exception:
        diagnostics = parse_diagnostics(str(failure))
        if certain := certain_errors(diagnostics, context):
            return CompileError(certain, self._sources)
        first = diagnostics[0].message if diagnostics else str(failure)
        return NeedsStockBuild(f"{part}: {first}")

    def _side_by_side(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """All finish, so that one answer has every error and the good parts are cached."""
        with ThreadPoolExecutor(len(jobs)) as pool:
            futures = [pool.submit(job) for job in jobs]
        errors = [error for future in futures if (error := future.exception())]
        found = [d for e in errors if isinstance(e, CompileError) for d in e.diagnostics]
        if found:
            raise CompileError(found, self._sources)
        if errors:
            raise min(errors, key=lambda error: isinstance(error, NeedsStockBuild))
        return [future.result() for future in futures]
