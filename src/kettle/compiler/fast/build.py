"""The fast path: compiles the files, and the halves of each .cu, side by side, and links them."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from kettle.compiler.cxx import includes
from kettle.compiler.cxx.header_names import Names, read_names
from kettle.compiler.diagnostics.explain import without_paths
from kettle.compiler.diagnostics.parsing import last_words, parse_diagnostics
from kettle.compiler.errors import CompileError, NeedsStockBuild
from kettle.compiler.fast.error_triage import UnitContext, certain_errors
from kettle.compiler.fast.plans import (
    OTHER_PYBIND11,
    SHARED_MODULE,
    Plan,
    first_plans,
    mixes_pybind11,
)
from kettle.compiler.fast.recipes import LIBRARY, NAMES, OBJECT, Recipes
from kettle.compiler.fast.shared import SharedParts
from kettle.compiler.fast.symbols import kernel_instances, read_symbols, unloadable
from kettle.compiler.fast.units import Unit, device_unit
from kettle.compiler.flags import sort_flags
from kettle.compiler.request import BuildRequest, is_cuda, stock_sources
from kettle.compiler.steps import BuildStep, StepFailed

T = TypeVar("T")

_MOST_WORDS = 50_000
_MOST_AT_ONCE = 8
_TAKES_A_MODULE = re.compile(r"kettle_binding::Module|pybind11::module_")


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
        flags = sort_flags(request, capability)
        with_cuda = bool(request.cuda_sources or request.with_cuda)
        self._recipes = Recipes(shared, request.name, with_cuda, flags)
        self._module_name = request.name if request.is_python_module else None
        self._plans = first_plans(self._sources, flags)
        self._host_steps: dict[str, BuildStep] = {}  # of the first plans, by file
        self._deadline = 0.0

    @property
    def slow_because(self) -> str | None:
        reasons = (plan.slow_because for plan in self._plans if plan.slow_because)
        return next(map(brief, reasons), None)

    def run(self, timeout_s: float) -> Path:
        """What is shared between solutions is built first, and not on this one's time."""
        self._prepare()
        self._deadline = time.monotonic() + timeout_s
        while True:
            if reason := self.slow_because:
                self._shared.announce(slow_notice(reason))
            objects, doubts = self._compile_all()
            if not doubts:
                try:
                    return self._link(objects)
                except NeedsStockBuild as doubt:
                    doubts = {p.file: str(doubt) for p in self._plans if p.is_suspect(str(doubt))}
                    if not doubts:
                        raise
            self._plans = [p.surer(doubts[p.file]) if p.file in doubts else p for p in self._plans]

    def _prepare(self) -> None:
        def prepare_host(unit: Unit) -> None:
            self._host_steps[unit.file] = self._recipes.quickest_host(unit)

        units = [plan.host for plan in self._plans if plan.host and not plan.slow_because]
        jobs: list[Callable[[], object]] = [partial(prepare_host, unit) for unit in units]
        jobs += [partial(self._index_torch, unit) for unit in units if unit.precompiled]
        jobs += [self._shared.binding] * any(plan.binds for plan in self._plans)
        try:
            for future in _side_by_side(jobs):
                future.result()
        except StepFailed as failure:
            raise self._verdict(failure, None, "the shared headers") from failure

    def _index_torch(self, unit: Unit) -> None:
        """Beside the precompiling it adds no wait, and the first error would wait seconds."""
        kind = self._recipes.with_cuda, is_cuda(unit.file)
        if kind not in self._shared.indexed:
            self._shared.once(self._recipes.names(includes.WIDEST, by_nvcc=is_cuda(unit.file)))
            self._shared.indexed.add(kind)

    def _compile_all(self) -> tuple[list[Path], Mapping[str, str]]:
        """The objects, and what is in doubt in each file that failed. One answer has all errors."""
        jobs = [(plan.file, job) for plan in self._plans for job in self._jobs(plan)]
        futures = _side_by_side([job for _, job in jobs])
        errors = [error for future in futures if (error := future.exception())]
        if found := [d for e in errors if isinstance(e, CompileError) for d in e.diagnostics]:
            raise CompileError(found, self._sources)
        objects: list[Path] = []
        doubts: dict[str, str] = {}
        for (file, _), future in zip(jobs, futures, strict=True):
            try:
                objects += [entry / OBJECT for entry in future.result()]
            except NeedsStockBuild as doubt:
                doubts.setdefault(file, str(doubt))
        return objects, doubts

    def _jobs(self, plan: Plan) -> list[Callable[[], list[Path]]]:
        def host() -> list[Path]:
            assert plan.host
            step = self._recipes.host(plan.host) if plan.slow_because else None
            return [self._compile(plan, plan.host, step or self._host_steps[plan.file])]

        def device(instances: Sequence[str] = ()) -> list[Path]:
            unit = plan.whole
            if plan.split:
                tokens = plan.split.device_half(re.findall(r"\w+", " ".join(instances)))
                unit = device_unit(plan.file, tokens, instances, whole=False)
            assert unit
            return [self._compile(plan, unit, self._recipes.device(unit))]

        def in_turn() -> list[Path]:
            """Only the compiled host half can say which instances of templates it launches."""
            (entry,) = host()
            assert plan.split
            return [entry, *device(kernel_instances(read_symbols(entry), plan.split.defines))]

        if plan.split:
            return [in_turn] if plan.split.has_templates else [host, device]
        return [host] if plan.host else [device]

    def _compile(self, plan: Plan, unit: Unit, step: BuildStep) -> Path:
        try:
            return self._shared.steps.make(step, self._deadline)
        except StepFailed as failure:
            if unit.as_written:
                diagnostics = parse_diagnostics(str(failure)) or [last_words(str(failure))]
                raise CompileError(diagnostics, self._sources) from failure
            split, on_device = plan.split, unit is not plan.host
            context = UnitContext(
                source=self._sources[unit.file],
                intact=split.bodies(on_device) if split else None,
                dropped_names=split.dropped_names(unit.tokens) if split else set(),
                header_names=cache(partial(self._header_names, plan, unit)),
                has_torch=bool(plan.slow_because),
            )
            half = "the device half" if on_device else "the host half"
            raise self._verdict(failure, context, half if split else unit.file) from failure

    def _header_names(self, plan: Plan, unit: Unit) -> Names:
        headers = includes.headers_of(plan.tokens)
        lacking = {h for h in headers if h in unit.dropped or includes.is_torch(h)}
        if lacking & includes.WHOLE_API:
            lacking = lacking - includes.WHOLE_API - {includes.TYPES} | {includes.WIDEST}
        steps = [self._recipes.names(header, by_nvcc=is_cuda(unit.file)) for header in lacking]
        make = partial(self._shared.steps.make, deadline=self._deadline)
        try:
            with ThreadPoolExecutor(4) as pool:
                return read_names([entry / NAMES for entry in pool.map(make, steps)])
        except StepFailed as failure:
            raise NeedsStockBuild("a header that cannot be read alone") from failure

    def _link(self, objects: list[Path]) -> Path:
        if mixes_pybind11(self._plans, self._recipes.flags):
            raise NeedsStockBuild(OTHER_PYBIND11)
        try:
            if any(plan.binds for plan in self._plans):
                objects = [*objects, self._shared.binding()]
            entry = self._shared.steps.make(self._recipes.link(objects), self._deadline)
        except StepFailed as failure:
            raise self._verdict(failure, None, "the link") from failure
        symbols, splits = read_symbols(entry), [plan.split for plan in self._plans if plan.split]
        for symbol in symbols:
            if not symbol.defined and any(split.defines(symbol.name) for split in splits):
                raise NeedsStockBuild(f"halves that do not meet at {symbol.text}")
            if not symbol.defined and _TAKES_A_MODULE.search(symbol.text):
                raise NeedsStockBuild(SHARED_MODULE)
        if faults := unloadable(symbols, self._sources, self._module_name):
            raise CompileError(faults, self._sources)
        return entry / LIBRARY

    def _verdict(self, failure: StepFailed, context: UnitContext | None, part: str) -> Exception:
        diagnostics = parse_diagnostics(str(failure))
        if certain := certain_errors(diagnostics, context):
            return CompileError(certain, self._sources)
        first = diagnostics[0].message if diagnostics else str(failure)
        return NeedsStockBuild(f"{part}: {first}")


def brief(reason: str) -> str:
    return without_paths(" ".join(reason.split())[:300])


def slow_notice(reason: str) -> str:
    return f"Using the stock build, which is slow, because of {reason}"


def _side_by_side(jobs: Sequence[Callable[[], T]]) -> list[Future[T]]:
    """All finish, so that the good parts are cached."""
    with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
        return [pool.submit(job) for job in jobs]
