"""An MCP client's work on one problem, logged as an episode that any submission may end."""

import asyncio
import json
import time
from typing import Any

from kettle.agent.calls import Graded, ToolRunner
from kettle.agent.journal import Journal
from kettle.agent.loop import ending_of
from kettle.agent.prompts import Prompts
from kettle.executor.base import Executor, Progress
from kettle.executor.grader import Grader
from kettle.records.events import (
    EpisodeEnded,
    EpisodeResumed,
    ModelReplied,
    Reply,
    ToolCall,
    ToolFinished,
)
from kettle.records.result import Result
from kettle.tools.table import SUBMIT
from kettle.tools.text.phrases import format_speedup


class OpenEpisode:
    def __init__(self, executor: Executor, journal: Journal) -> None:
        self.started = journal.state.started
        self._executor = executor
        self._journal = journal
        self._one_at_a_time = asyncio.Lock()
        self._idle_since = time.monotonic()
        self._submissions: list[tuple[str | None, Graded]] = []  # each with its kernel's id

    async def call(self, name: str, arguments: dict[str, Any], progress: Progress) -> ToolFinished:
        """Each call is a turn. Clients kill their servers, so after a submission each ends it."""
        journal = self._journal
        async with self._one_at_a_time:
            if journal.state.ended:
                journal.record(EpisodeResumed())
            turn, seconds = journal.state.turn + 1, time.monotonic() - self._idle_since
            call = ToolCall(id=f"call_{turn}", name=name, arguments=json.dumps(arguments))
            journal.record(ModelReplied(turn=turn, seconds=seconds, reply=Reply(calls=(call,))))
            try:
                answer = await ToolRunner(
                    Grader(self._executor), journal, Prompts(), progress
                ).answer(call)
            finally:
                self._idle_since = time.monotonic()
            if name == SUBMIT and isinstance(answer.outcome, Result):
                self._submissions.append(
                    (answer.kernel_id, Graded(answer.solution, answer.outcome))
                )
            if self._submissions:
                self.end()
            return answer

    def standing(self) -> str:
        best = self._best()
        if not best or best[1].result.verdict != "correct":
            return "No submission has passed yet."
        timing = best[1].result.timing
        speedup = f", at {format_speedup(timing.speedup)}" if timing else ""
        return f"Best submission so far: {best[0]}{speedup}."

    def end(self) -> None:
        if self._journal.state.ended:
            return
        ended = EpisodeEnded(ending="gave_up", message="The client left with nothing submitted.")
        if best := self._best():
            result, solution = best[1].result, best[1].solution
            ended = EpisodeEnded(
                ending=ending_of(result), message=result.message, result=result, solution=solution
            )
        self._journal.record(ended)

    def _best(self) -> tuple[str | None, Graded] | None:
        """Of equals, the latest."""
        return max(reversed(self._submissions), key=lambda each: each[1].merit, default=None)
