"""What the profiler and the disassembler both need: a subject's kernels, and their code."""

from collections import defaultdict
from collections.abc import Sequence

from kettle.judge.context import Context
from kettle.judge.failure import JobFailed
from kettle.judge.tasks.binaries.disassembler import Disassembler
from kettle.judge.tasks.binaries.machine_code import MachineCode
from kettle.judge.tasks.binaries.solution_lines import SolutionLines
from kettle.judge.tasks.subject import Subject
from kettle.records.analysis import Launch
from kettle.records.device import GpuSpecs
from kettle.wire.protocol import Work


def require_gpu(context: Context, tool: str) -> GpuSpecs:
    if gpu := context.machine.device.gpu:
        return gpu
    message = f"The {tool} reads CUDA and Triton kernels on an NVIDIA GPU, and none is in use."
    raise JobFailed("harness_error", "no_gpu", message)


def capability_of(gpu: GpuSpecs) -> tuple[int, int]:
    major, minor = gpu.compute_capability.split(".")
    return int(major), int(minor)


def launch_of(work: Work) -> Launch | None:
    return Launch(**work.shape.model_dump()) if work.shape else None


def code_of(
    context: Context, subject: Subject, gpu: GpuSpecs, launched: Sequence[Work]
) -> dict[str, list[MachineCode]]:
    """By symbol: all kernels of its extensions, and those of `launched` that a JIT compiled."""
    source = subject.source or ""
    tools = Disassembler(context.run, context.make_scratch, capability_of(gpu))
    found = [
        code
        for request, built in subject.extensions
        if request.cuda_sources
        for code in tools.of_library(built.library, SolutionLines(source, request))
    ]
    files, lines = subject.jit_binaries(), SolutionLines(source)
    for work in launched:
        found += tools.of_jit(files, work.symbol, launch_of(work), lines)
    by_symbol = defaultdict(list)
    for code in found:
        by_symbol[code.symbol].append(code)
    return dict(by_symbol)
