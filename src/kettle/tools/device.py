"""`get_gpu_specs` and `roofline`: what the device can do, and the least time for the problem."""

from typing import NamedTuple

from kettle.common.units import duration, figure, size
from kettle.records.device import GpuSpecs, Machine
from kettle.records.result import Result
from kettle.records.roofline import Ceilings, Floor, Roofline
from kettle.tools.arguments import NoArguments
from kettle.tools.phrases import FLOORS, describe_failure
from kettle.tools.workbench import ToolResult, Workbench


class Datasheet(NamedTuple):
    """NVIDIA's published peak TFLOP/s. All but the first are for tensor cores.

    All are dense: half the figure that is marked "with sparsity".
    """

    fp32: float
    tf32: float | None
    half: float
    fp8: float | None = None


_A100 = Datasheet(19.5, 156, 312)
_HOPPER_SXM = Datasheet(67, 494, 989, 1979)

# By the driver's whole name, since variants of one chip differ.
DATASHEETS = {
    "NVIDIA H200": _HOPPER_SXM,
    "NVIDIA H100 80GB HBM3": _HOPPER_SXM,
    "NVIDIA H100 PCIe": Datasheet(51, 378, 756, 1513),
    "NVIDIA A100-SXM4-40GB": _A100,
    "NVIDIA A100-SXM4-80GB": _A100,
    "NVIDIA A100-PCIE-40GB": _A100,
    "NVIDIA A100 80GB PCIe": _A100,
    "NVIDIA A10": Datasheet(31.2, 62.5, 125),
    "NVIDIA L40S": Datasheet(91.6, 183, 362, 733),
    "NVIDIA L4": Datasheet(30.3, 60, 121, 242),
    "Tesla T4": Datasheet(8.1, None, 65),
}


async def get_gpu_specs(bench: Workbench, _: NoArguments) -> ToolResult:
    """Never waits for the device, so it gives only ceilings that have been measured already."""
    machine = await bench.grader.executor.machine()
    known = machine.model_copy(update={"ceilings": machine.ceilings or _ceilings_seen(bench)})
    return ToolResult(True, describe_machine(known))


def _ceilings_seen(bench: Workbench) -> Ceilings | None:
    for outcome in bench.outcomes:
        holder = outcome.timing if isinstance(outcome, Result) else outcome
        if floor := getattr(holder, "floor", None):
            ceilings: Ceilings = floor.ceilings
            return ceilings
    return None


async def roofline(bench: Workbench, _: NoArguments) -> ToolResult:
    found = await bench.run_job("roofline", "", Roofline)
    return ToolResult(found.failure is None, describe_roofline(found), found)


def describe_machine(machine: Machine) -> str:
    device = machine.device
    label = "GPU" if device.kind == "cuda" else "CPU (no GPU is in use)"
    lines = [f"{label}: {device.name}, {size(device.memory_bytes)} of memory"]
    if device.gpu:
        lines += [*_gpu_lines(device.gpu), _datasheet_line(device.name)]
    if cpu := device.cpu:
        lines.append(f"{cpu.architecture}, {cpu.cores} cores, vectors: {cpu.vector_extension}")
    if machine.ceilings:
        lines += describe_ceilings(machine.ceilings)
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    return "\n".join([*lines, f"Software: {versions}"])


def describe_ceilings(ceilings: Ceilings) -> list[str]:
    bandwidths = {"DRAM": ceilings.dram_gb_s, "L2": ceilings.l2_gb_s}
    rates = _rates(ceilings.fp32_tflops, ceilings.tf32_tflops, ceilings.half_tflops)
    return [
        f"Measured bandwidth, in GB/s read and written: {_named(bandwidths)}",
        f"Measured TFLOP/s: {rates}",
        f"Measured launch floor: {duration(ceilings.launch_floor_us)}",
        *["Other work disturbed these measurements, so the device can do more."]
        * ceilings.disturbed,
    ]


def describe_roofline(roofline: Roofline) -> str:
    if roofline.failure:
        return describe_failure(roofline.failure)
    lines = describe_ceilings(roofline.ceilings) if roofline.ceilings else []
    if floor := roofline.floor:
        basis = "as it declares" if floor.bytes_declared else "if each tensor moves once"
        lines.append(f"The problem moves {size(floor.least_bytes)}, {basis}.")
        if floor.operations:
            intensity = figure(floor.operations / max(floor.least_bytes, 1))
            lines.append(
                f"Its matrix products and convolutions take {figure(floor.operations / 1e9)} "
                f"GFLOP, or {intensity} for each byte; the ridge point is {figure(ridge(floor))}."
            )
        lines.append(f"Its floor is {describe_floor(floor)}.")
    return "\n".join(lines)


def describe_floor(floor: Floor) -> str:
    return f"{duration(floor.time_us)}, set by {FLOORS[floor.binds]}"


def ridge(floor: Floor) -> float:
    """The operations for each byte above which arithmetic, and not memory, is the limit."""
    return floor.peak_tflops * 1000 / floor.ceilings.dram_gb_s


def _gpu_lines(gpu: GpuSpecs) -> list[str]:
    blocks = gpu.max_blocks_per_multiprocessor
    return [
        f"Compute capability {gpu.compute_capability}; {gpu.multiprocessors} SMs at "
        f"{gpu.clock_mhz:.0f} MHz; warps of {gpu.warp_size}",
        f"Per SM: {gpu.max_threads_per_multiprocessor} threads, "
        + (f"{blocks} blocks, " if blocks else "")
        + f"{gpu.registers_per_multiprocessor} registers, "
        f"{size(gpu.shared_bytes_per_multiprocessor)} of shared memory",
        f"Per block: {gpu.max_threads_per_block} threads, "
        f"{size(gpu.shared_bytes_per_block)} of shared memory after opting in",
        f"L2 cache: {size(gpu.l2_bytes)}",
        f"Memory bandwidth: {gpu.peak_bandwidth_gb_s:.0f} GB/s "
        "(clock times bus width, not measured)",
    ]


def _datasheet_line(name: str) -> str:
    if sheet := DATASHEETS.get(name):
        return f"Datasheet TFLOP/s, dense: {_rates(*sheet)}"
    return "kettle has no datasheet rates for this card."


def _rates(fp32: float, tf32: float | None, half: float | None, fp8: float | None = None) -> str:
    return _named({"fp32": fp32, "tensor tf32": tf32, "tensor 16-bit": half, "tensor fp8": fp8})


def _named(values: dict[str, float | None]) -> str:
    return ", ".join(f"{name} {figure(value)}" for name, value in values.items() if value)
