"""From a place in compiled code to the line of the solution's own file."""

import re
import time
from collections.abc import Iterable

from kettle.compiler.diagnostics.source_lines import LineFinder
from kettle.compiler.request import BuildRequest
from kettle.compiler.sources import CUDA, stock_sources
from kettle.judge.tasks.binaries.listings import Place

_SOLUTION_FILE = "solution.py"  # as a worker names it
_LONGEST_QUOTE = 90
_SEARCH_BUDGET_S = 5  # a file of very many equal lines makes the search quadratic


class SolutionLines:
    """For the code of one extension; or, without one, for Triton's, which is in the file itself."""

    def __init__(self, solution: str, extension: BuildRequest | None = None) -> None:
        self._texts = re.split(r"\r\n?|\n", solution)
        self._cuda = stock_sources(extension).get(CUDA, "") if extension else ""
        self._finder = LineFinder(solution, self._cuda)
        self._searched_s = 0.0

    def mentions(self, name: str) -> bool:
        return re.search(rf"\b{re.escape(name)}\b", self._cuda) is not None

    def find(self, places: Iterable[Place]) -> int | None:
        """The first of the places that the solution's author wrote."""
        for file, line in places:
            if file == _SOLUTION_FILE and 1 <= line <= len(self._texts):
                return line
            if file == CUDA and self._searched_s < _SEARCH_BUDGET_S:
                start = time.thread_time()
                found = self._finder.find(line)
                self._searched_s += time.thread_time() - start
                if found:
                    return found
        return None

    def quote(self, line: int) -> str:
        return " ".join("".join(self._texts[line - 1 : line]).split())[:_LONGEST_QUOTE]
