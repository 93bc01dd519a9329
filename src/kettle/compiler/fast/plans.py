"""How each file of an extension is compiled: first the quickest way, then surer and slower ones."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kettle.compiler.cxx import includes
from kettle.compiler.cxx.lexer import Token
from kettle.compiler.cxx.split import Split, needs_torch
from kettle.compiler.cxx.tokens import code_tokens
from kettle.compiler.errors import CompileError, NeedsStockBuild
from kettle.compiler.fast.error_triage import unmatched
from kettle.compiler.fast.units import Unit, device_unit, host_unit, unsplit_unit
from kettle.compiler.flags import Flags
from kettle.compiler.request import is_cuda, number_of

SHARED_MODULE = "a pybind11 module that one file hands to another"
OTHER_PYBIND11 = "another pybind11 than torch's on the include path"
_ABOUT_THE_BINDING = re.compile("kettle_binding|pybind11")


@dataclass(frozen=True)
class Plan:
    file: str
    tokens: Sequence[Token]
    host: Unit | None = None  # for g++
    split: Split | None = None  # gives the device half, for nvcc
    whole: Unit | None = None  # all of a .cu file, for nvcc
    slow_because: str | None = None  # why its compiler has to read torch's headers

    @property
    def units(self) -> list[Unit]:
        return [unit for unit in (self.host, self.whole) if unit]

    @property
    def binds(self) -> bool:
        return any(unit.uses_stand_in for unit in self.units)

    def is_suspect(self, doubt: str) -> bool:
        """For a doubt that arose at the link."""
        if _ABOUT_THE_BINDING.search(doubt) and any(unit.has_stand_in for unit in self.units):
            return True
        return self.split is not None and doubt not in (SHARED_MODULE, OTHER_PYBIND11)

    def surer(self, doubt: str) -> "Plan":
        """The last is the file as it was written, which leaves nothing in doubt."""
        file, tokens, reason = self.file, self.tokens, self.slow_because or doubt
        unit = Unit(file, [], tokens, (), as_written=True)
        if not is_cuda(file):
            return Plan(file, tokens, host=unit, slow_because=reason)
        if not (self.slow_because or _ABOUT_THE_BINDING.search(doubt)):
            unit = unsplit_unit(file, tokens)
        return Plan(file, tokens, whole=unit, slow_because=reason)


def first_plans(sources: Mapping[str, str], flags: Flags) -> list[Plan]:
    plans = []
    for file, text in sources.items():
        plan = Plan(file, code_tokens(text))
        try:
            plans.append(_quickest(plan, sources, flags))
        except NeedsStockBuild as doubt:
            plans.append(plan.surer(str(doubt)))
    # The split gives each kernel external linkage, so two files' private ones would become one.
    kernels = Counter(name for plan in plans if plan.split for name in plan.split.kernels)
    for index, plan in enumerate(plans):
        if plan.split and (twins := [name for name in plan.split.kernels if kernels[name] > 1]):
            plans[index] = plan.surer(f"a kernel {min(twins)} in several files")
    return plans


def mixes_pybind11(plans: Sequence[Plan], flags: Flags) -> bool:
    """The linker would merge that version's inline functions with the prebuilt binding's."""
    folders = (Path(flag[2:]) for flag in (*flags.main, *flags.device) if flag.startswith("-I"))
    return (
        any(plan.binds for plan in plans)
        and any(unit.reads_pybind11 for plan in plans for unit in plan.units)
        and any(os.path.isdir(folder / "pybind11") for folder in folders)  # noqa: PTH112
    )


def _quickest(plan: Plan, sources: Mapping[str, str], flags: Flags) -> Plan:
    file, tokens = plan.file, plan.tokens
    if not is_cuda(file):
        return Plan(file, tokens, host=host_unit(file, tokens, flags.main))
    if not needs_torch(tokens):
        return Plan(file, tokens, whole=device_unit(file, tokens, (), whole=True))
    if faults := unmatched(file, tokens):
        raise CompileError(faults, sources)
    # Their host code instantiates kernels, and is empty where its compiler is not nvcc.
    if any(map(includes.is_cutlass, includes.headers_of(tokens))):
        raise NeedsStockBuild("CUTLASS in a file that also uses torch")
    split = Split(tokens, f"anonymous{number_of(file)}")
    return Plan(file, tokens, host=host_unit(file, split.host_half(), flags.host), split=split)
