"""The one table of tools. A new tool is a file and a row."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any

from kettle.common.errors import UsageError
from kettle.records.base import Record
from kettle.records.events import SUBMIT, ToolSpec
from kettle.tools import (
    benchmark,
    compiled_reference,
    device,
    disassemble,
    evaluate,
    profile,
    sanitize,
    static_check,
    tune,
)
from kettle.tools.arguments import (
    BadArguments,
    KernelArguments,
    NoArguments,
    json_schema,
    parse_arguments,
    validate_arguments,
)
from kettle.tools.tune.grid import MAX_VARIANTS
from kettle.tools.workbench import ToolResult, Workbench

SPECS = "get_gpu_specs"
BENCHMARK = "benchmark_kernel"
ONE_SHOT = "one_shot"  # no tools: the code block in the one reply is graded


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    arguments: type[Record]
    run: Callable[[Workbench, Any], Coroutine[Any, Any, ToolResult]]  # takes its `arguments`
    needs_gpu: bool = False
    shows_baseline: bool = False  # so it is of no use where the speedup is hidden

    def usage(self) -> str:
        """The shape of a call, for whoever got it wrong."""
        if issubclass(self.arguments, KernelArguments):
            edits = '"edits": [{"search": ..., "replace": ...}]'
            usage = f'{{"kernel_code": ...}} or {{"kernel_id": ..., {edits}}}'
            return usage + self.arguments.more_usage
        return "{" + ", ".join(f'"{field}": ...' for field in self.arguments.model_fields) + "}"

    def spec(self) -> ToolSpec:
        return ToolSpec(
            name=self.name, description=self.description, parameters=json_schema(self.arguments)
        )


# In the order of a sensible first attempt, which is the order that `shipped` calls them in.
TOOLS: dict[str, Tool] = {
    tool.name: tool
    for tool in (
        Tool(
            SPECS,
            "Describe the device that runs the kernel: its cores, memory, caches, peak rates and "
            "software.",
            NoArguments,
            device.get_gpu_specs,
        ),
        Tool(
            "static_check",
            "Read a solution, without running it, for slips and patterns that the judge rejects.",
            KernelArguments,
            static_check.static_check,
        ),
        Tool(
            "compile_kernel",
            "Build a solution and call it once. Reports errors at the solution's own lines.",
            KernelArguments,
            evaluate.compile_kernel,
        ),
        Tool(
            "run_correctness",
            "Build a solution and run the judge's checks on it, without timing it.",
            KernelArguments,
            evaluate.run_correctness,
        ),
        Tool(
            BENCHMARK,
            "Check and time a solution as a submission is, without ending the episode. Compares it "
            "with your best so far, and with the least time that the problem can take.",
            KernelArguments,
            benchmark.benchmark_kernel,
        ),
        Tool(
            "tune_kernel",
            "Check and time a solution with each combination of values for its constants: names "
            "assigned at its top level, or defined by #define or constexpr. Of more than "
            f"{MAX_VARIANTS}, a sample is tried. The id in the answer is that of the fastest.",
            tune.TuneArguments,
            tune.tune_kernel,
        ),
        Tool(
            "show_compiled_reference",
            "Show the kernels that torch.compile generates for the reference, with their times.",
            NoArguments,
            compiled_reference.show_compiled_reference,
            shows_baseline=True,
        ),
        Tool(
            "roofline",
            "Give the device's measured ceilings, and the least time that this problem can take.",
            NoArguments,
            device.roofline,
        ),
        Tool(
            "profile_kernel",
            "Time one call of a solution, and give each kernel's hardware counters, the change "
            "since the last profile, and what to try next.",
            profile.ProfileArguments,
            profile.profile_kernel,
        ),
        Tool(
            "disassemble_kernel",
            "Show the machine code of a solution's kernels: registers, spills, load widths, "
            "tensor-core use and an excerpt.",
            disassemble.DisassembleArguments,
            disassemble.disassemble_kernel,
            needs_gpu=True,
        ),
        Tool(
            "sanitize_kernel",
            "Run a solution under compute-sanitizer, to find the lines of bad "
            "accesses, shared-memory races, uninitialised reads and broken barriers.",
            sanitize.SanitizeArguments,
            sanitize.sanitize_kernel,
            needs_gpu=True,
        ),
        Tool(
            SUBMIT,
            "Hand in a solution to be checked and timed. This is final, whatever the verdict.",
            KernelArguments,
            evaluate.submit_kernel,
        ),
    )
}

# These two never change, so that scores can be compared with papers and with earlier runs.
_POPCORN = (SPECS, "static_check", "compile_kernel", "run_correctness", SUBMIT)
_POPCORN_ALL = (*_POPCORN, "roofline", "profile_kernel", "disassemble_kernel", "sanitize_kernel")

TOOL_SETS: dict[str, tuple[str, ...]] = {
    "single": (SUBMIT,),
    "default": (*_POPCORN, BENCHMARK),
    "all": tuple(TOOLS),
    "popcorn": _POPCORN,
    "popcorn_all": _POPCORN_ALL,
}


def select_tools(
    choice: str, on_gpu: bool = True, *, hide_speedup: bool = False
) -> tuple[str, ...]:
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
        members = [
            tool.name
            for tool in map(TOOLS.__getitem__, TOOL_SETS.get(name, ()))
            if (on_gpu or not tool.needs_gpu) and not (hide_speedup and tool.shows_baseline)
        ]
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
        result = await tool.run(workbench, given)
    except BadArguments as error:
        return ToolResult(False, f"{name} did not run: {error}. Call it with {tool.usage()}.")
    source = result.solution or source
    kernel_id = None if source is None else workbench.id_of(source)
    told = f"{result.text}\nKernel id: {kernel_id}" if kernel_id else result.text
    workbench.history.append(replace(result, text=told, solution=source, kernel_id=kernel_id))
    return workbench.history[-1]
