"""The rows of the table for the tools that look at a device or a kernel, and give no verdict."""

from typing import Literal

from pydantic import Field

from kettle.records.analysis import Disassembly, Profile, Sanitization
from kettle.records.job import Inspection, SanitizerCheck
from kettle.records.result import Result
from kettle.records.roofline import Ceilings, Roofline
from kettle.tools.arguments import KernelArguments, NoArguments
from kettle.tools.text import code as code_text
from kettle.tools.text import device as device_text
from kettle.tools.text import profile as profile_text
from kettle.tools.text.profile_change import with_change
from kettle.tools.tool import Tool
from kettle.tools.workbench import ToolResult, Workbench


class ProfileArguments(KernelArguments):
    reference: bool = Field(False, description="Profile the PyTorch reference; give no kernel.")

    def needs_kernel(self) -> bool:
        return not self.reference


class DisassembleArguments(KernelArguments):
    name: str = Field("", max_length=200, description="Only GPU kernels whose name contains this.")
    listing: Literal["sass", "ptx"] = Field("sass", description="What the excerpt shows.")


class SanitizeArguments(KernelArguments):
    checks: tuple[SanitizerCheck, ...] = Field((), description="By default all four.")


async def _get_gpu_specs(bench: Workbench, _: NoArguments) -> ToolResult:
    """Never waits for the device, so it gives only ceilings that have been measured already."""
    machine = await bench.grader.executor.machine()
    known = machine.model_copy(update={"ceilings": machine.ceilings or _ceilings_seen(bench)})
    return ToolResult(True, device_text.describe_machine(known))


def _ceilings_seen(bench: Workbench) -> Ceilings | None:
    for outcome in bench.outcomes:
        holder = outcome.timing if isinstance(outcome, Result) else outcome
        if floor := getattr(holder, "floor", None):
            ceilings: Ceilings = floor.ceilings
            return ceilings
    return None


async def _roofline(bench: Workbench, _: NoArguments) -> ToolResult:
    roofline = await bench.run_job("roofline", "", Roofline)
    return ToolResult(roofline.failure is None, device_text.describe_roofline(roofline), roofline)


async def _profile_kernel(bench: Workbench, given: ProfileArguments) -> ToolResult:
    source = "" if given.reference else given.kernel_code
    measured = await bench.run_job(
        "profile", source, Profile, Inspection(of_reference=given.reference)
    )
    profile = with_change(measured, bench.outcomes)
    text = profile_text.describe_profile(profile, hide_speedup=bench.hide_speedup)
    return ToolResult(profile.failure is None, text, profile)


async def _disassemble_kernel(bench: Workbench, given: DisassembleArguments) -> ToolResult:
    wanted = Inspection(kernel=given.name, listing=given.listing)
    found = await bench.run_job("disassemble", given.kernel_code, Disassembly, wanted)
    return ToolResult(found.failure is None, code_text.describe_disassembly(found), found)


async def _sanitize_kernel(bench: Workbench, given: SanitizeArguments) -> ToolResult:
    wanted = Inspection(checks=given.checks) if given.checks else Inspection()
    found = await bench.run_job("sanitize", given.kernel_code, Sanitization, wanted)
    clean = found.failure is None and not any(run.defects or run.unfinished for run in found.runs)
    return ToolResult(clean, code_text.describe_sanitization(found), found)


SPECS = Tool(
    "get_gpu_specs",
    "Describe the device that runs the kernel: its cores, memory, caches, peak rates and software.",
    NoArguments,
    _get_gpu_specs,
)
TOOLS = (
    Tool(
        "roofline",
        "Give the device's measured ceilings, and the least time that this problem can take.",
        NoArguments,
        _roofline,
    ),
    Tool(
        "profile_kernel",
        "Time one call of a solution, and give each kernel's hardware counters, the change since "
        "the last profile, and what to try next.",
        ProfileArguments,
        _profile_kernel,
    ),
    Tool(
        "disassemble_kernel",
        "Show a CUDA or Triton solution's machine code: registers, spills, load widths, "
        "tensor-core use and an excerpt.",
        DisassembleArguments,
        _disassemble_kernel,
        needs_gpu=True,
    ),
    Tool(
        "sanitize_kernel",
        "Run a CUDA or Triton solution under compute-sanitizer, to find the lines of bad accesses, "
        "shared-memory races, uninitialised reads and broken barriers.",
        SanitizeArguments,
        _sanitize_kernel,
        needs_gpu=True,
    ),
)
