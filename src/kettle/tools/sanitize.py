"""`sanitize_kernel`: bad accesses and races, at the solution's own lines."""

from collections.abc import Iterator

from pydantic import Field

from kettle.records.analysis import Sanitization, SanitizerRun
from kettle.records.job import Inspection, SanitizerCheck
from kettle.tools.arguments import KernelArguments
from kettle.tools.phrases import describe_failure
from kettle.tools.workbench import ToolResult, Workbench

MAX_DEFECTS = 4  # for each check


class SanitizeArguments(KernelArguments):
    checks: tuple[SanitizerCheck, ...] = Field((), description="By default all four.")


async def sanitize_kernel(bench: Workbench, given: SanitizeArguments) -> ToolResult:
    wanted = Inspection(checks=given.checks) if given.checks else Inspection()
    found = await bench.run_job("sanitize", given.kernel_code, Sanitization, wanted)
    clean = found.failure is None and not any(run.defects or run.unfinished for run in found.runs)
    return ToolResult(clean, describe_sanitization(found), found)


def describe_sanitization(sanitization: Sanitization) -> str:
    if sanitization.failure:
        return describe_failure(sanitization.failure)
    return "\n".join(line for run in sanitization.runs for line in _run_lines(run))


def _run_lines(run: SanitizerRun) -> Iterator[str]:
    if not run.defects:
        found = f"did not finish: {run.unfinished}" if run.unfinished else "nothing found"
        yield f"{run.check}: {found}"
        return
    yield f"{run.check}:"
    for defect in run.defects[:MAX_DEFECTS]:
        where = f" in {defect.kernel}" if defect.kernel else ""
        detail = f", {defect.detail}" if defect.detail else ""
        more = f" (reported {defect.reports} times)" if defect.reports > 1 else ""
        yield f"- {defect.message}{where}{detail}{more}"
        for line, quote in zip(defect.lines, defect.quotes, strict=False):
            yield f"    line {line}: {quote}"
    if len(run.defects) > MAX_DEFECTS:
        yield f"- and {len(run.defects) - MAX_DEFECTS} more"
    if run.unfinished:
        yield "  The call stopped early, so there may be more."
