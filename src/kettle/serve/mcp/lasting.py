"""Calls that outlast their request. Many clients cancel one after 60 s, whatever it reports."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any

from kettle.compiler.fast.shared import ONCE
from kettle.executor.base import Progress
from kettle.tools.workbench import ToolResult

Work = Callable[[Progress], Coroutine[Any, Any, ToolResult]]


class _Call:
    def __init__(self, work: Work) -> None:
        self.waiting: list[Progress] = []  # one for each request that wants the answer
        self.line = ""
        self.is_replaced = False
        self.task = asyncio.create_task(work(self._report))
        # Nobody may come back for its error.
        self.task.add_done_callback(lambda task: task.cancelled() or task.exception())

    def give_way(self) -> None:
        """End, but not amid building what all solutions share, which the next call needs too."""
        self.is_replaced = True
        if not self.line.endswith(ONCE):
            self.task.cancel()

    def _report(self, line: str) -> None:  # from any thread
        self.line = line
        for progress in [*self.waiting]:
            progress(line)
        if self.is_replaced:
            self.task.get_loop().call_soon_threadsafe(self.give_way)


class LastingCalls:
    """A cancelled call goes on. The same call again gets its answer, and any other replaces it."""

    def __init__(self) -> None:
        self._calls: dict[Hashable, _Call] = {}
        self._replaced: set[asyncio.Task[ToolResult]] = set()  # a loop holds its tasks weakly

    async def answer(self, key: Hashable, work: Work, progress: Progress) -> ToolResult:
        if key not in self._calls:
            self._replace_cancelled()
            self._calls[key] = _Call(work)
        call = self._calls[key]
        call.waiting.append(progress)
        if call.line:
            progress(call.line)
        try:
            await asyncio.wait([call.task])  # jobs have their own deadlines
        finally:
            call.waiting.remove(progress)
        if self._calls.get(key) is call:
            del self._calls[key]
        return call.task.result()

    def _replace_cancelled(self) -> None:
        for key, call in [*self._calls.items()]:
            if not call.waiting:
                del self._calls[key]
                self._replaced.add(call.task)
                call.task.add_done_callback(self._replaced.discard)
                call.give_way()
