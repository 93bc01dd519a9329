"""The one table of tools. A new tool is a function and a row."""

import asyncio
from dataclasses import replace
from typing import Any

from kettle.common.errors import UsageError
from kettle.records.events import SUBMIT
from kettle.records.result import Compilation, Result
from kettle.tools import inspection, static_check
from kettle.tools.arguments import (
    BadArguments,
    KernelArguments,
    parse_arguments,
    validate_arguments,
)
from kettle.tools.text import results as text
from kettle.tools.tool import Tool
from kettle.tools.workbench import ToolResult as ToolResult
from kettle.tools.workbench import Workbench as Workbench

ONE_SHOT = "one_shot"  # no tools: the code block in the one reply is graded


async def _static_check(bench: Workbench, given: KernelArguments) -> ToolResult:
    findings = await asyncio.to_thread(
        static_check.check, given.kernel_code, bench.problem.source, bench.settings.precision
    )
    ok = all(finding.severity != "error" for finding in findings)
    return ToolResult(ok, text.describe_findings(findings))


async def _compile_kernel(bench: Workbench, given: KernelArguments) -> ToolResult:
    built = await bench.run_job("compile", given.kernel_code, Compilation)
    return ToolResult(built.failure is None, text.describe_compilation(built), built)


async def _run_correctness(bench: Workbench, given: KernelArguments) -> ToolResult:
    untimed = bench.settings.model_copy(update={"timing": False, "classic": False})
    return await _evaluate(replace(bench, settings=untimed), given)


async def _evaluate(bench: Workbench, given: KernelArguments) -> ToolResult:
    result = await bench.run_job("evaluate", given.kernel_code, Result)
    described = text.describe_result(
        result, hide_speedup=bench.hide_speedup, profile=bench.profile_of(given.kernel_code)
    )
    return ToolResult(result.verdict == "correct", described, result)


# In the order of a sensible first attempt, which is the order that `shipped` calls them in.
TOOLS: dict[str, Tool] = {
    tool.name: tool
    for tool in (
        inspection.SPECS,
        Tool(
            "static_check",
            "Read a solution, without running it, for slips and patterns that the judge rejects.",
            KernelArguments,
            _static_check,
        ),
        Tool(
            "compile_kernel",
            "Build a solution and call it once. Reports errors at the solution's own lines.",
            KernelArguments,
            _compile_kernel,
        ),
        Tool(
            "run_correctness",
            "Build a solution and run the judge's checks on it, without timing it.",
            KernelArguments,
            _run_correctness,
        ),
        *inspection.TOOLS,
        Tool(
            SUBMIT,
            "Hand in a solution to be checked and timed. This is final, whatever the verdict.",
            KernelArguments,
            _evaluate,
        ),
    )
}

TOOL_SETS: dict[str, tuple[str, ...]] = {
    "single": (SUBMIT,),
    "default": ("get_gpu_specs", "static_check", "compile_kernel", "run_correctness", SUBMIT),
    "all": tuple(TOOLS),
}


def select_tools(choice: str, on_gpu: bool = True) -> tuple[str, ...]:
    """The names in a list of tools and sets such as "default,profile_kernel". Submit is implied."""
    if choice.strip() == ONE_SHOT:
        return ()
    chosen = {SUBMIT}
    for name in (part.strip() for part in choice.split(",")):
        if name not in TOOLS and name not in TOOL_SETS:
            raise UsageError(
                f"There is no tool or tool set {name!r}. "
                f"Sets: {', '.join(TOOL_SETS)}, or {ONE_SHOT} alone. Tools: {', '.join(TOOLS)}."
            )
        members = [each for each in TOOL_SETS.get(name, ()) if on_gpu or not TOOLS[each].needs_gpu]
        chosen.update(members or [name])
    return tuple(name for name in TOOLS if name in chosen)


async def call_tool(
    workbench: Workbench,
    name: str,
    arguments: dict[str, Any] | str,
    offered: tuple[str, ...] = TOOL_SETS["all"],
) -> ToolResult:
    """Run a tool on a dict or on JSON text. A bad call fails, with how to mend it."""
    if name not in offered:
        return ToolResult(False, f"There is no tool {name[:80]!r}. Tools: {', '.join(offered)}.")
    tool, source = TOOLS[name], None
    try:
        parsed = parse_arguments(arguments) if isinstance(arguments, str) else arguments
        given = validate_arguments(tool.arguments, parsed)
        if isinstance(given, KernelArguments) and given.needs_kernel():
            source = given.source(workbench.kernels)
            given = given.model_copy(update={"kernel_code": source})
    except BadArguments as error:
        return ToolResult(False, f"{name} did not run: {error}. Call it with {tool.usage()}.")
    result = await tool.run(workbench, given)
    kernel_id = None if source is None else workbench.id_of(source)
    told = f"{result.text}\nKernel id: {kernel_id}" if kernel_id else result.text
    workbench.history.append(ToolResult(result.ok, told, result.outcome, source, kernel_id))
    return workbench.history[-1]
