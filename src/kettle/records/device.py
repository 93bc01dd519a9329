"""The hardware and software that a verdict came from."""

from typing import Literal

from kettle.records.base import Record
from kettle.records.job import Precision
from kettle.records.roofline import Ceilings


class GpuSpecs(Record):
    compute_capability: str
    multiprocessors: int
    max_threads_per_multiprocessor: int
    max_blocks_per_multiprocessor: int | None = None
    max_threads_per_block: int
    registers_per_multiprocessor: int
    shared_bytes_per_multiprocessor: int
    shared_bytes_per_block: int  # the opt-in maximum
    l2_bytes: int
    warp_size: int
    clock_mhz: float
    peak_bandwidth_gb_s: float  # memory clock times bus width; not measured

    @property
    def capability(self) -> tuple[int, int]:
        major, minor = self.compute_capability.split(".")
        return int(major), int(minor)


class CpuSpecs(Record):
    architecture: str
    cores: int
    vector_extension: str


class Device(Record):
    """Read from the device itself."""

    kind: Literal["cpu", "cuda"]
    name: str
    memory_bytes: int
    gpu: GpuSpecs | None = None
    cpu: CpuSpecs | None = None


class Machine(Record):
    """What a judge has to work with."""

    device: Device
    versions: dict[str, str]  # kettle, python, torch, and cuda and triton where present
    sandbox: tuple[str, ...]  # the active confinement layers
    sandbox_missing: tuple[str, ...] = ()
    ceilings: Ceilings | None = None  # if they had been measured when the judge started


class Environment(Machine):
    precision: Precision
    sizes: tuple[str, ...]
    seed: int
    world_size: int = 1
    backward: bool = False
