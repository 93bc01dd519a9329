"""What `disassemble_kernel` and `sanitize_kernel` tell the model."""

from collections.abc import Iterator, Mapping

from kettle.records.analysis import Disassembly, KernelCode, Sanitization, SanitizerRun
from kettle.tools.text.phrases import clip, describe_failure, format_bytes

MAX_NAME_CHARS = 120
MAX_KERNELS = 4
MAX_DEFECTS = 4  # for each check

PARTS = {"whole": "all", "main_loop": "the longest inner loop", "start": "the start"}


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


def describe_sanitization(sanitization: Sanitization) -> str:
    if sanitization.failure:
        return describe_failure(sanitization.failure)
    return "\n".join(line for run in sanitization.runs for line in _run_lines(run))


def _code_lines(code: KernelCode) -> Iterator[str]:
    yield f"{clip(code.name, MAX_NAME_CHARS)}, for {code.architecture}"
    yield f"  {code.registers} registers, {format_bytes(code.shared_bytes)} of static shared memory"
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
