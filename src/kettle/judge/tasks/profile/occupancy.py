"""How many of a multiprocessor's warps a launch can keep resident."""

from kettle.records.analysis import Launch, Occupancy
from kettle.records.device import GpuSpecs

_SCHEDULERS = 4  # each has its own quarter of the registers
_REGISTER_UNIT = 256


def occupancy_of(launch: Launch, gpu: GpuSpecs) -> Occupancy:
    warps = max(_units(launch.threads_per_block, gpu.warp_size), 1)
    most_warps = gpu.max_threads_per_multiprocessor // gpu.warp_size
    blocks = {"block size": most_warps // warps}
    if gpu.max_blocks_per_multiprocessor:
        blocks["blocks per SM"] = gpu.max_blocks_per_multiprocessor
    if launch.registers:
        per_warp = _units(launch.registers * gpu.warp_size, _REGISTER_UNIT) * _REGISTER_UNIT
        per_scheduler = gpu.registers_per_multiprocessor // _SCHEDULERS // per_warp
        blocks["registers"] = per_scheduler * _SCHEDULERS // warps
    reserved = gpu.shared_bytes_per_multiprocessor - gpu.shared_bytes_per_block  # by the driver
    if shared := launch.shared_bytes + reserved:
        unit = 128 if reserved else 256
        blocks["shared memory"] = gpu.shared_bytes_per_multiprocessor // (
            _units(shared, unit) * unit
        )
    limit = min(blocks, key=blocks.__getitem__)
    theoretical = blocks[limit] * warps / most_warps
    return Occupancy(theoretical=theoretical, limited_by="nothing" if theoretical == 1 else limit)


def _units(amount: int, unit: int) -> int:
    return -(-amount // unit)
