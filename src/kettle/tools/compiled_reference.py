"""`show_compiled_reference`: what Inductor makes of the problem, as a start and a bar to beat."""

from collections.abc import Iterator
from dataclasses import replace

from kettle.common.units import duration
from kettle.records.analysis import CompiledReference
from kettle.records.baselines import OTHER_BASELINES, OtherBaseline
from kettle.tools.arguments import NoArguments
from kettle.tools.phrases import METHODS, clip, describe_failure, kernel_name
from kettle.tools.workbench import ToolResult, Workbench

MAX_CODE_CHARS = 14000
MAX_CALL_CHARS = 3000
MAX_KERNELS = 16


async def show_compiled_reference(bench: Workbench, _: NoArguments) -> ToolResult:
    if bench.hide_speedup:  # its code could be timed as a solution
        return ToolResult(False, "The baselines are hidden in this run, and so is their code.")
    rows = compiled_baselines(bench.settings.baselines)
    if not rows:
        on_gpu = (await bench.grader.executor.machine()).device.kind == "cuda"
        rows = compiled_baselines(("autotune" if on_gpu else "compile",))
    compiled = await compile_reference(bench, rows[-1])
    if compiled.failure:
        return ToolResult(False, describe_failure(compiled.failure), compiled)
    if compiled.unavailable:
        return ToolResult(False, f"There is no {rows[-1].title}: {compiled.unavailable}", compiled)
    return ToolResult(True, "\n".join(_describe(compiled, rows[-1])), compiled)


def compiled_baselines(names: tuple[str, ...]) -> list[OtherBaseline]:
    """The strongest last."""
    return [row for row in OTHER_BASELINES if row.compile_mode and row.name in names]


async def compile_reference(bench: Workbench, row: OtherBaseline) -> CompiledReference:
    settings = bench.settings.model_copy(update={"baselines": ("eager", row.name)})
    alone = replace(bench, settings=settings, start=None)
    return await alone.run_job("compile_reference", "", CompiledReference)


def describe_time(compiled: CompiledReference, row: OtherBaseline) -> str:
    if compiled.time_us is None or compiled.method is None:
        return ""
    time = f"{duration(compiled.time_us)}, by {METHODS[compiled.method]}"
    return f"Under {row.title}, the reference takes {time}."


def _describe(compiled: CompiledReference, row: OtherBaseline) -> Iterator[str]:
    yield describe_time(compiled, row)
    for kernel in compiled.kernels[:MAX_KERNELS]:
        time = "" if kernel.time_us is None else f"{duration(kernel.time_us)} in "
        library = "" if kernel.source else ", from a library"
        yield f"- {time}{kernel_name(kernel.name)}{library}"
    if (more := len(compiled.kernels) - MAX_KERNELS) > 0:
        yield f"- and {more} quicker ones"
    if compiled.call:
        yield f"\nIt runs them like this:\n{clip(compiled.call, MAX_CALL_CHARS)}"
    room = MAX_CODE_CHARS
    for kernel in compiled.kernels:
        if kernel.source and room > 0:
            config = f", with {kernel.config}" if kernel.config else ""
            yield f"\n{kernel_name(kernel.name)}{config}:\n{clip(kernel.source, room)}"
            room -= len(kernel.source)
    yield "\nThe judge does not count torch.compile as your own kernel."
