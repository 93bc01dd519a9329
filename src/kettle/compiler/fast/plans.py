"""How each file of an extension is compiled: first the quickest way, then surer and slower ones."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kettle.compiler.cxx import includes
from kettle.compiler.cxx.lexer import Token
from kettle.compiler.cxx.split import Split, needs_torch
from kettle.compiler.cxx.tokens import code_tokens
from kettle.compiler.errors import CompileError, NeedsStockBuild
from kettle.compiler.fast.error_triage import unmatched
from kettle.compiler.fast.units import Unit, device_unit, host_unit, unsplit_unit
from kettle.compiler.flags import Flags
from kettle.compiler.request import is_cuda, number_of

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
    def binds(self) -> bool:
        return any(unit and unit.uses_stand_in for unit in (self.host, self.whole))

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
