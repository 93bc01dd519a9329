"""What one MCP client can do: find and open problems, and use the tools on them."""

import asyncio
import functools
import json
import os
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import Field

from kettle.agent.briefing import Briefings
from kettle.agent.episode import Episode
from kettle.agent.model import ModelConfig
from kettle.agent.plan import UNLIMITED, Plan, resolve
from kettle.backends.table import BackendName
from kettle.common.errors import KettleError, UsageError
from kettle.common.units import ratio
from kettle.executor.base import Executor, Progress
from kettle.executor.grader import Grader
from kettle.executor.warming import warm
from kettle.problems.catalog import builtin_problems, find_problem, find_problems, is_benchmark_file
from kettle.problems.formats.table import FORMATS
from kettle.problems.solutions import SUFFIXES, read_solution
from kettle.problems.source import clean_solution
from kettle.records.base import Record
from kettle.records.events import SUBMIT, StartingPoint, ToolCall, ToolFinished, ToolSpec
from kettle.records.job import Problem, Settings
from kettle.report.site import check_site, write_report
from kettle.runs.episode_log import EpisodeLog
from kettle.runs.folder import RunFolder
from kettle.serve.mcp.lasting import LastingCalls
from kettle.tools.arguments import BadArguments, KernelArguments, json_schema, validate_arguments
from kettle.tools.device import describe_machine
from kettle.tools.table import SPECS, TOOLS, select_tools
from kettle.tools.workbench import ToolResult

LIST = "list_problems"
MAX_PROBLEMS_LISTED = 300
SUBMITTING = "Check and time a solution, and get its speedup. The fastest correct one counts."


class ListArguments(Record):
    path: str = Field("", description="A folder or a suite. By default, the built-in problems.")


class OpenArguments(Record):
    problem: str = Field(description="The path of a problem file, or a name from list_problems.")
    backend: BackendName | None = Field(None, description="The language that the task asks for.")
    start_path: str = Field("", description="A solution to improve on; a second baseline.")


class ExtraArguments(Record):
    """What the table's tools take here beside their own arguments."""

    kernel_path: str = Field("", description="Instead of kernel_code: the path of that file.")
    problem: str = Field("", description="By default, the one that was opened last.")


@dataclass
class OpenProblem:
    episode: Episode
    one_at_a_time: asyncio.Lock = field(default_factory=asyncio.Lock)
    idle_since: float = field(default_factory=time.monotonic)  # the agent thinks between calls


class McpSession:
    def __init__(
        self,
        executor: Executor,
        settings: Settings,
        backend: BackendName | None,
        tools: str,
        folder: Path,
    ) -> None:
        self.client = "client"
        self._executor = executor
        self._plan = Plan(
            ModelConfig(spec="mcp"), backend, tools, settings, UNLIMITED, fallback=False
        )
        self._tools = select_tools(tools)
        if not self._tools:
            raise UsageError(f"--tools {tools} leaves nothing to serve.")
        self._folder = RunFolder(folder)
        check_site(self._folder.report)
        self._opened: list[OpenProblem] = []  # the one opened last is last
        self._listed: dict[str, str] = {}  # the folder of each problem that was listed, by name
        self._reporting = asyncio.Lock()
        self._calls = LastingCalls()
        self._briefings = Briefings()

    def specs(self) -> list[ToolSpec]:
        opening = "Get a problem's source and the rules. The other tools then work on it."
        own = (
            (LIST, "List problems: PyTorch modules to write a kernel for.", ListArguments),
            ("open_problem", opening, OpenArguments),
        )
        return [
            *(ToolSpec(name=n, description=text, parameters=json_schema(a)) for n, text, a in own),
            *map(_spec, self._tools),
        ]

    async def call(self, name: str, arguments: dict[str, Any], progress: Progress) -> ToolResult:
        """Raises `KettleError` for a file that cannot be read or written."""
        try:
            if name == LIST:
                return await asyncio.to_thread(
                    self._list, validate_arguments(ListArguments, arguments)
                )
            if name == "open_problem":
                given = validate_arguments(OpenArguments, arguments)
                work = functools.partial(self._open, given)
                return await self._calls.answer((name, given), work, progress)
            if name in self._tools:
                return await self._use(name, dict(arguments), progress)
        except BadArguments as error:
            return ToolResult(False, f"{name} did not run: {error}.")
        known = ", ".join(spec.name for spec in self.specs())
        return ToolResult(False, f"There is no tool {name[:80]!r}. Tools: {known}.")

    def close(self) -> None:
        for opened in self._opened:
            opened.episode.end_with_best_submission()
            opened.episode.end("gave_up", "The client left with nothing submitted.")
        if self._opened:
            self._write_report()

    async def _open(self, given: OpenArguments, progress: Progress) -> ToolResult:
        problem, start = self._find(given.problem), None
        if given.start_path:
            entry_name = FORMATS[problem.format].entry_name
            start = StartingPoint(source=clean_solution(self._read(given.start_path), entry_name))
        briefing = await self._briefings.of(problem, self._plan, self._executor, progress)
        opened = await self._problem(problem, given.backend, start, briefing)
        self._opened.sort(key=lambda each: each is opened)
        started = opened.episode.log.started
        paths = "In place of `kernel_code`, the tools also take a file's path as `kernel_path`."
        task = started.user_prompt
        if briefing not in task:  # a tool's call began this episode
            task += f"\n\n{briefing}"
        return ToolResult(True, f"{started.system_prompt}\n{paths}\n\n{task}")

    async def _use(self, name: str, arguments: dict[str, Any], progress: Progress) -> ToolResult:
        taken = {key: arguments.pop(key, None) for key in ExtraArguments.model_fields}
        given = validate_arguments(ExtraArguments, taken)
        if given.kernel_path:
            if arguments.get("kernel_code") or arguments.get("kernel_id"):
                raise BadArguments("give one of `kernel_path`, `kernel_code` and `kernel_id`")
            arguments["kernel_code"] = self._read(given.kernel_path)  # so the log holds it
        if given.problem:
            opened = await self._problem(self._find(given.problem))
        elif self._opened:
            opened = self._opened[-1]
        elif name == SPECS:
            return ToolResult(True, describe_machine(await self._executor.machine()))
        else:
            raise BadArguments("no problem is open; call open_problem, or pass `problem`")
        if all(name != tool.name for tool in opened.episode.log.started.tools):
            return ToolResult(
                False, f"{name} needs an NVIDIA GPU, and kettle runs on the CPU here."
            )
        key = opened.episode, name, json.dumps(arguments, sort_keys=True)
        work = functools.partial(self._run, opened, name, arguments)
        return await self._calls.answer(key, work, progress)

    async def _run(
        self, opened: OpenProblem, name: str, arguments: dict[str, Any], progress: Progress
    ) -> ToolResult:
        answer = await _take_turn(opened, name, arguments, progress)
        if name != SUBMIT or answer.outcome is None:
            return ToolResult(answer.ok, answer.text)
        try:
            async with self._reporting:
                report: Path | KettleError = await asyncio.to_thread(self._write_report)
        except KettleError as error:  # the verdict is logged, and matters more
            report = error
        return ToolResult(answer.ok, f"{answer.text}\n{_standing(opened)}\nReport: {report}")

    async def _problem(
        self,
        problem: Problem,
        backend: BackendName | None = None,
        start: StartingPoint | None = None,
        briefing: str = "",
    ) -> OpenProblem:
        """The latest that fits, with its kernels and their ids; else a new one."""
        machine = await self._executor.machine()
        for opened in reversed(self._opened):
            was = opened.episode.log.started
            fits = backend is None or (backend == was.backend and was.backend_required)
            if fits and (was.problem, was.start) == (problem, start or was.start):
                return opened
        plan = replace(self._plan, backend=backend or self._plan.backend, start=start)
        named = {"backend_required": plan.backend is not None}
        plan = resolve(plan, machine, [problem])
        warm(self._executor, plan.backend)
        self._folder.join(plan.run_record(machine))
        id_ = self._folder.new_episode(problem.name)
        plan = replace(plan, model=ModelConfig(spec=f"mcp/{self.client[:80]}"), briefing=briefing)
        started = plan.first_event(problem, machine, id_).model_copy(update=named)
        log = EpisodeLog.begin(self._folder.log_path(id_), started)
        self._opened.append(OpenProblem(Episode(log, Grader(self._executor), is_open_ended=True)))
        return self._opened[-1]

    def _list(self, given: ListArguments) -> ToolResult:
        path = given.path
        problems = find_problems(_unless_another_file(path)) if path else builtin_problems()
        names = [problem.name for problem in problems]
        self._listed |= dict.fromkeys(names, path)
        if (more := len(names) - MAX_PROBLEMS_LISTED) > 0:
            names[MAX_PROBLEMS_LISTED:] = [f"... and {more} more. List a folder further down."]
        return ToolResult(True, "\n".join(names))

    def _find(self, name: str) -> Problem:
        """Read again each time, as the agent may be mending the problem too."""
        listed = find_problems(self._listed[name]) if self._listed.get(name) else []
        if found := [each for each in listed if each.name == name]:
            return found[0]
        return find_problem(_unless_another_file(name))

    def _read(self, name: str) -> str:
        return read_solution(_solution_path(name), self._plan.settings.limits.source_bytes)

    def _write_report(self) -> Path:
        return write_report([self._folder.path], self._folder.report)


async def _take_turn(
    opened: OpenProblem, name: str, arguments: dict[str, Any], progress: Progress
) -> ToolFinished:
    episode, log = opened.episode, opened.episode.log
    async with opened.one_at_a_time:
        call = ToolCall(id=f"call_{log.turn + 1}", name=name, arguments=json.dumps(arguments))
        episode.tools.progress = progress
        try:
            await episode.step(call, time.monotonic() - opened.idle_since)
        finally:
            opened.idle_since = time.monotonic()
        return next(event for event in reversed(log.events) if isinstance(event, ToolFinished))


def _standing(opened: OpenProblem) -> str:
    if not (best := opened.episode.best_submission()) or not best.is_correct:
        return "No submission has passed yet."
    speedup = f", at {ratio(best.speedup)}" if best.speedup else ""
    return f"Best submission so far: {best.kernel_id}{speedup}."


def _spec(name: str) -> ToolSpec:
    tool = TOOLS[name]
    own: Any = json_schema(tool.arguments)
    more: Any = json_schema(ExtraArguments)["properties"]
    if not issubclass(tool.arguments, KernelArguments):
        del more["kernel_path"]
    return ToolSpec(
        name=name,
        description=SUBMITTING if name == SUBMIT else tool.description,
        parameters={**own, "properties": own["properties"] | more},
    )


def _solution_path(name: str) -> Path:
    """Answers quote the files' lines, so only code is read. A pipe would never end."""
    path = Path(os.path.abspath(os.path.expanduser(name)))  # noqa: PTH100, PTH111 (never raise)
    if os.path.isdir(path) or _is_file_of(path, (*SUFFIXES, ".json")):  # noqa: PTH112
        return path
    others = "C++ or CUDA file, solution.json or folder"
    raise UsageError(f"{str(path)[:300]!r} is not an existing .py file, {others}.")


def _is_file_of(path: Path, suffixes: tuple[str, ...]) -> bool:
    """A link must not change its kind, which decides how it is read."""
    is_file = os.path.isfile(path)  # noqa: PTH113 (never raises)
    return is_file and path.resolve().suffix == path.suffix and path.suffix in suffixes


def _unless_another_file(name: str) -> str:
    """A folder, a built-in name or a problem's own file. The catalog would read any file."""
    path = Path(os.path.abspath(os.path.expanduser(name)))  # noqa: PTH100, PTH111 (never raise)
    if not os.path.exists(path) or os.path.isdir(path) or _is_file_of(path, (".py",)):  # noqa: PTH110, PTH112
        return name
    if _is_file_of(path, (".json", ".jsonl", ".yml", ".yaml")) and is_benchmark_file(path):
        return name
    raise UsageError(f"{str(path)[:300]!r} is not an existing .py file.")
