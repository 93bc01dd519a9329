"""What `get_gpu_specs` and `roofline` tell the model."""

from kettle.records.device import GpuSpecs, Machine
from kettle.records.roofline import Ceilings, Floor, Roofline
from kettle.tools.text.datasheets import DATASHEETS
from kettle.tools.text.phrases import describe_failure, figures, format_bytes, format_time
from kettle.tools.text.results import FLOORS


def describe_machine(machine: Machine) -> str:
    device = machine.device
    label = "GPU" if device.kind == "cuda" else "CPU (no GPU is in use)"
    lines = [f"{label}: {device.name}, {format_bytes(device.memory_bytes)} of memory"]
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
        f"Measured launch floor: {format_time(ceilings.launch_floor_us)}",
    ]


def describe_roofline(roofline: Roofline) -> str:
    if roofline.failure:
        return describe_failure(roofline.failure)
    lines = describe_ceilings(roofline.ceilings) if roofline.ceilings else []
    if floor := roofline.floor:
        basis = "as it declares" if floor.bytes_declared else "if each tensor moves once"
        lines.append(f"The problem moves {format_bytes(floor.least_bytes)}, {basis}.")
        if floor.operations:
            intensity = figures(floor.operations / max(floor.least_bytes, 1))
            lines.append(
                f"Its matrix products and convolutions take {figures(floor.operations / 1e9)} "
                f"GFLOP, or {intensity} for each byte; the ridge point is {figures(ridge(floor))}."
            )
        lines.append(f"Its floor is {describe_floor(floor)}.")
    return "\n".join(lines)


def describe_floor(floor: Floor) -> str:
    return f"{format_time(floor.time_us)}, set by {FLOORS[floor.binds]}"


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
        f"{format_bytes(gpu.shared_bytes_per_multiprocessor)} of shared memory",
        f"Per block: {gpu.max_threads_per_block} threads, "
        f"{format_bytes(gpu.shared_bytes_per_block)} of shared memory after opting in",
        f"L2 cache: {format_bytes(gpu.l2_bytes)}",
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
    return ", ".join(f"{name} {figures(value)}" for name, value in values.items() if value)
