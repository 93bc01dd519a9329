"""Running an episode's tool calls, and grading its kernels."""

import asyncio
import math
import time
import traceback
from dataclasses import dataclass, replace

from kettle.agent.prompts import Prompts
from kettle.common.errors import KettleError
from kettle.executor.base import Progress
from kettle.executor.grader import Grader
from kettle.records.events import SUBMIT, ToolCall, ToolFinished
from kettle.records.result import Result
from kettle.runs.candidate import Candidate
from kettle.runs.episode_log import EpisodeLog
from kettle.tools.table import call_tool
from kettle.tools.workbench import ToolResult, Workbench


@dataclass
class ToolRunner:
    grader: Grader
    log: EpisodeLog
    prompts: Prompts
    progress: Progress | None = None

    async def answer(self, call: ToolCall, has_budget: bool) -> ToolFinished:
        """Run a call of the latest reply, as far as the budget allows, and log its answer."""
        log, began = self.log, time.monotonic()
        self.report(f"turn {log.turn}: {call.name}")
        if call.name == SUBMIT or not has_budget:
            # No budget stops a submission; the judge's own limits bound it.
            result = await self._run(call)
        elif log.calls_left() == 0 or log.seconds_left <= 0:
            result = ToolResult(False, self.prompts.feedback("not_run"))
        else:
            result = await self._run_within(log.seconds_left, call)
        seconds = time.monotonic() - began
        finished = ToolFinished(
            turn=log.turn, seconds=seconds, call_id=call.id, name=call.name, **vars(result)
        )
        log.record(finished)
        return finished

    async def grade(self, solution: str, *, new_draws: bool = False) -> Candidate:
        """As a submission is, outside any call."""
        bench = self.workbench().with_new_draws() if new_draws else self.workbench()
        result = await bench.run_job("evaluate", solution, Result)
        return Candidate(self.log.started, solution, result)

    def workbench(self) -> Workbench:
        """Made anew from the log for each call, so that resuming changes nothing."""
        started, answers = self.log.started, self.log.answers
        return Workbench(
            replace(
                self.grader, backend=started.backend, backend_required=started.backend_required
            ),
            started.problem,
            started.settings,
            self.progress,
            start=started.start.source if started.start else None,
            hide_speedup=started.hide_speedup,
            history=[ToolResult(a.ok, a.text, a.outcome, a.solution, a.kernel_id) for a in answers],
        )

    def report(self, line: str) -> None:
        if self.progress:
            self.progress(line)

    async def _run_within(self, limit_s: float, call: ToolCall) -> ToolResult:
        """The clock starts at the judge's first word, since the wait for one is not the model's."""
        deadline = math.inf

        def heard(line: str) -> None:  # from any thread
            nonlocal deadline
            deadline = min(deadline, time.monotonic() + limit_s)
            self.report(line)

        running = asyncio.create_task(replace(self, progress=heard)._run(call))
        try:
            while (left_s := deadline - time.monotonic()) > 0:
                if (await asyncio.wait([running], timeout=min(left_s, limit_s)))[0]:
                    return running.result()
        finally:
            running.cancel()
        return ToolResult(False, self.prompts.feedback("stopped"))

    async def _run(self, call: ToolCall) -> ToolResult:
        offered = tuple(tool.name for tool in self.log.started.tools)
        try:
            return await call_tool(self.workbench(), call.name, call.arguments, offered)
        except KettleError:
            raise
        except Exception:  # noqa: BLE001 (it would stop a whole sweep, and again at each resumption)
            message = f"This is a bug in kettle:\n{traceback.format_exc()[-3000:]}"
            fault = Result(verdict="harness_error", reason="internal_error", message=message)
            return ToolResult(False, message, fault)
