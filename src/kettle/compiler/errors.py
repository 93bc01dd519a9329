"""How a build can end without a library. A fault of the machine is a `MachineError`."""

import re
from collections.abc import Mapping

from kettle.compiler.diagnostics.explain import explain
from kettle.compiler.diagnostics.parsing import Diagnostic

_MAY_BE_THE_MACHINE = re.compile(
    "No such file|not found|cannot open|Permission denied|internal compiler|error writing|assembler"
)


class CompileError(Exception):
    """The stock build refuses this extension too."""

    def __init__(
        self, diagnostics: list[Diagnostic], sources: Mapping[str, str], *, by_stock: bool = False
    ) -> None:
        self.by_stock = by_stock
        self.diagnostics = diagnostics
        self.sources = sources  # main.cpp and cuda.cu, as the stock build writes them
        super().__init__(self.explain(""))

    @property
    def is_plain(self) -> bool:
        """Whether working compilers read the solution's own lines, and refused those alone."""
        return all(
            each.line and not each.header and not _MAY_BE_THE_MACHINE.search(each.message)
            for each in self.diagnostics
        )

    def explain(self, solution_source: str) -> str:
        """The errors at the solution file's own lines, with the likely fix."""
        return explain(self.diagnostics, self.sources, solution_source)


class BuildLimitError(Exception):
    """A compiler ran into one of the sandbox's limits."""

    def __init__(self, limit: str) -> None:
        super().__init__(f"the build ran into its {limit} limit")
        self.limit = limit


class NeedsStockBuild(Exception):
    """The fast path cannot be sure to match the stock build. The message says why."""
