"""Finding the device, and reading its specs."""

import importlib.metadata
import math
import platform
import re
from pathlib import Path

import torch

from kettle.backends.table import JITS
from kettle.common.errors import MachineError
from kettle.common.extras import pip_command
from kettle.records.device import CpuSpecs, Device, GpuSpecs
from kettle.records.job_record import JobFailed
from kettle.sandbox.host_limits import host_limits
from kettle.wire.driver import api, checked


def find_device(kind: str) -> torch.device:
    if kind != "cpu" and torch.cuda.is_available():
        try:
            api()
        except ImportError as error:  # PyPI's torch brings it, but not every other build
            command = pip_command(f"cuda-bindings=={str(torch.version.cuda).partition('.')[0]}.*")
            raise MachineError(f"A GPU needs cuda-bindings ({error}): {command}") from error
        return torch.device("cuda", 0)
    if kind == "cuda":
        cause = "no such GPU is visible" if torch.version.cuda else "this torch is a CPU build"
        raise MachineError(f"CUDA cannot be used: {cause}. Try --device cpu.")
    return torch.device("cpu")


def gpu_identity(index: int) -> str:
    """The same for every process that uses this GPU, however it numbers them."""
    return str(torch.cuda.get_device_properties(index).uuid)


def identities(device: torch.device, world_size: int) -> list[str]:
    """Of the devices that so many ranks take."""
    if device.type == "cpu":
        return ["cpu"]
    if (count := torch.cuda.device_count()) < world_size:
        message = f"{world_size} ranks need {world_size} GPUs, and only {count} can be used here."
        raise JobFailed(
            "harness_error", "too_few_gpus", f"{message} --device cpu runs them on gloo."
        )
    return [gpu_identity(index) for index in range(world_size)]


def describe(device: torch.device) -> Device:
    return _describe_gpu(device) if device.type == "cuda" else _describe_cpu()


def versions(device: torch.device) -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if device.type == "cuda":
        found["cuda"] = str(torch.version.cuda)
    for package, name in [("kettle", "kettle"), *((j.package, j.distribution) for j in JITS)]:
        for distribution in importlib.metadata.distributions(name=name):
            found.setdefault(package, distribution.version)
    return found


def _describe_gpu(device: torch.device) -> Device:
    def attribute(name: str) -> int:
        key = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(api().cuDeviceGetAttribute(key, device.index)))

    torch.zeros(1, device=device)  # makes the context, which the driver's own calls need
    properties = torch.cuda.get_device_properties(device)
    transfers_per_s = 2 * attribute("MEMORY_CLOCK_RATE") * 1000
    gpu = GpuSpecs(
        compute_capability=f"{properties.major}.{properties.minor}",
        multiprocessors=properties.multi_processor_count,
        max_threads_per_multiprocessor=properties.max_threads_per_multi_processor,
        max_blocks_per_multiprocessor=attribute("MAX_BLOCKS_PER_MULTIPROCESSOR"),
        max_threads_per_block=attribute("MAX_THREADS_PER_BLOCK"),
        registers_per_multiprocessor=attribute("MAX_REGISTERS_PER_MULTIPROCESSOR"),
        shared_bytes_per_multiprocessor=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
        shared_bytes_per_block=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=properties.L2_cache_size,
        warp_size=properties.warp_size,
        clock_mhz=attribute("CLOCK_RATE") / 1000,
        peak_bandwidth_gb_s=transfers_per_s * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8 / 1e9,
    )
    return Device(kind="cuda", name=properties.name, memory_bytes=properties.total_memory, gpu=gpu)


def _describe_cpu() -> Device:
    model = re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    limits = host_limits()
    cpu = CpuSpecs(
        architecture=platform.machine(),
        cores=math.ceil(limits.cores),
        vector_extension=torch.backends.cpu.get_cpu_capability(),
    )
    return Device(
        kind="cpu",
        name=model[1] if model else f"{platform.machine()} CPU",
        memory_bytes=limits.memory_bytes,
        cpu=cpu,
    )
