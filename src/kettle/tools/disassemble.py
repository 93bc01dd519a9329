"""`disassemble_kernel`: what a solution's machine code is like."""

from collections.abc import Iterator, Mapping
from typing import Literal

from pydantic import Field

from kettle.common.units import size
from kettle.records.analysis import Disassembly, KernelCode
from kettle.records.job import Inspection
from kettle.tools.arguments import KernelArguments
from kettle.tools.phrases import clip, describe_failure
from kettle.tools.workbench import ToolResult, Workbench

MAX_NAME_CHARS = 120
MAX_KERNELS = 4

PARTS = {"whole": "all", "main_loop": "the longest inner loop", "start": "the start"}


class DisassembleArguments(KernelArguments):
    name: str = Field("", max_length=200, description="Only GPU kernels whose name contains this.")
    listing: Literal["sass", "ptx"] = Field("sass", description="What the excerpt shows.")


async def disassemble_kernel(bench: Workbench, given: DisassembleArguments) -> ToolResult:
    wanted = Inspection(kernel=given.name, listing=given.listing)
    found = await bench.run_job("disassemble", given.kernel_code, Disassembly, wanted)
    return ToolResult(found.failure is None, describe_disassembly(found), found)


def describe_disassembly(disassembly: Disassembly) -> str:
    if disassembly.failure:
        return describe_failure(disassembly.failure)
    lines = [line for code in disassembly.kernels[:MAX_KERNELS] for line in _code_lines(code)]
    for code in disassembly.kernels[MAX_KERNELS:]:
        lines.append(f"Also launched: {clip(code.name, MAX_NAME_CHARS)}")
    if disassembly.note:
        lines.append(disassembly.note)
    if excerpt := disassembly.excerpt:
        which = "first kernel" if len(disassembly.kernels) > 1 else "kernel"
        lines += [
            f"{excerpt.listing.upper()} of {PARTS[excerpt.part]} of the {which}:",
            excerpt.text,
        ]
        if excerpt.left_out:
            lines.append(f"  ... and {excerpt.left_out} more instructions")
    return "\n".join(lines)


def describe_widths(widths: Mapping[int, int]) -> str:
    return ", ".join(f"{count} of {width} B" for width, count in widths.items()) or "none"


def _code_lines(code: KernelCode) -> Iterator[str]:
    yield f"{clip(code.name, MAX_NAME_CHARS)}, for {code.architecture}"
    yield f"  {code.registers} registers, {size(code.shared_bytes)} of static shared memory"
    if code.local_loads or code.local_stores:
        where = f", mostly at line {code.local_line}" if code.local_line else ""
        yield (
            f"  spills or local arrays: {code.local_bytes} B for each thread; "
            f"{code.local_loads} loads and {code.local_stores} stores{where}"
        )
    else:
        yield "  spills: none"
    yield (
        f"  global loads: {describe_widths(code.load_widths)}; "
        f"stores: {describe_widths(code.store_widths)}"
    )
    yield f"  tensor-core instructions: {code.tensor_instructions or 'none'}"
    mix = ", ".join(f"{kind} {count}" for kind, count in code.mix.items())
    yield f"  {sum(code.mix.values())} instructions, as written and not as run: {mix}"
