"""What holds one kernel back. Each saving is an upper estimate, made for ranking."""

from collections.abc import Iterator

from kettle.records.analysis import Bound, Counters, Excess, Hint, KernelTime, Launch, Occupancy
from kettle.records.device import GpuSpecs

_BUSY = 0.6  # of a unit's peak, from which that unit bounds the kernel
_REACHABLE = 0.85  # of a unit's peak, in a tuned kernel
_LAUNCH_BOUND_FLOORS = 3
_WASTEFUL = 1.5  # times the ideal number of transactions
_MUCH_LOCAL_TRAFFIC = 0.2
_MATH_LIBRARY_STACK_BYTES = 40  # sinf and its kin keep this much for arguments that seldom come
_FEW_THREADS_PER_SM = 128
_SMALL_GRID = 0.75
_LOW_OCCUPANCY = 0.34

_GLOBAL_STALLS = ("long_scoreboard", "lg_throttle", "drain")
_SHARED_STALLS = ("short_scoreboard", "mio_throttle")
_ADVICE_FOR_STALL = {
    "long_scoreboard": "Keep more loads in flight: make them wider, and issue several before "
    "using any.",
    "lg_throttle": "Issue fewer, wider global loads and stores.",
    "short_scoreboard": "Keep reused values in registers, not in shared memory.",
    "mio_throttle": "Issue fewer, wider shared-memory accesses and shuffles.",
    "barrier": "Use fewer __syncthreads(), and give warps equal work between them.",
    "wait": "Break long chains of dependent arithmetic with several accumulators.",
}
_ADVICE_FOR_PIPE = {
    "fp64": "Avoid doubles: write 1.0f and expf, not 1.0 and exp.",
    "special": "Take fewer exponentials, divisions, roots and conversions for each element.",
    "alu": "Cut index arithmetic: use 32-bit indices, and move divisions out of loops.",
    "issue": "Run fewer instructions: load 16 bytes at a time, and give each thread more outputs.",
}
_SCHEDULERS = 4  # each has its own quarter of the registers
_REGISTER_UNIT = 256


def bound_of(kernel: KernelTime, launch_floor_us: float | None) -> Bound | None:
    """Only a launch-bound kernel can be told without counters."""
    if (
        launch_floor_us
        and kernel.time_us <= kernel.launches * launch_floor_us * _LAUNCH_BOUND_FLOORS
    ):
        return "launch"
    counters = kernel.counters
    if counters is None or counters.compute_utilisation is None:
        return None
    memory = _memory_utilisation(counters)
    if max(memory, counters.compute_utilisation) < _BUSY:
        return "latency"
    return "memory" if memory >= counters.compute_utilisation else "compute"


def flaws(kernel: KernelTime, gpu: GpuSpecs) -> Iterator[Hint]:
    """Causes that can be named."""
    yield from _small_grid(kernel, gpu)
    yield from _spills(kernel)
    if counters := kernel.counters:
        yield from _uncoalesced(kernel, counters)
        yield from _bank_conflicts(kernel, counters)


def symptoms(kernel: KernelTime) -> Iterator[Hint]:
    """What it is busy with, or waiting for."""
    if (counters := kernel.counters) is None:
        return
    busiest = max(_memory_utilisation(counters), counters.compute_utilisation or 0)
    if kernel.bound == "latency":
        yield from _waiting(kernel, counters, kernel.time_us * (1 - busiest / _REACHABLE))
    elif kernel.bound == "compute":
        pipe = max(counters.pipes, key=counters.pipes.__getitem__)
        if advice := _ADVICE_FOR_PIPE.get(pipe):
            saving_us = kernel.time_us * (1 - _memory_utilisation(counters) / busiest)
            evidence = f"the {pipe} pipe is {busiest:.0%} busy"
            yield Hint(code="busy_pipe", advice=advice, evidence=evidence, saving_us=saving_us)
    elif kernel.bound == "memory" and (dram := counters.dram_utilisation or 0) < _BUSY:
        cache = "L1 and shared memory are" if counters.l1_utilisation == busiest else "L2 is"
        yield Hint(
            code="cache_traffic",
            advice="Reuse what is loaded: compute a tile of outputs in each thread's registers.",
            evidence=f"{cache} {busiest:.0%} busy, and DRAM {dram:.0%}",
            saving_us=kernel.time_us * (1 - dram / busiest),
        )


def _small_grid(kernel: KernelTime, gpu: GpuSpecs) -> Iterator[Hint]:
    if (launch := kernel.launch) is None:
        return
    thin = min(launch.threads_per_block / _FEW_THREADS_PER_SM, 1)
    used = launch.blocks * thin / gpu.multiprocessors
    if kernel.counters:
        used = max(used, (kernel.counters.dram_utilisation or 0) / _REACHABLE)
    if used <= _SMALL_GRID:
        yield Hint(
            code="small_grid",
            advice="Launch several blocks for each SM. If there are few outputs, split each "
            "reduction across blocks.",
            evidence=f"a grid of {launch.blocks}, with {launch.threads_per_block} threads to a "
            f"block, on {gpu.multiprocessors} SMs",
            saving_us=kernel.time_us * (1 - used),
        )


def _spills(kernel: KernelTime) -> Iterator[Hint]:
    code, counters = kernel.code, kernel.counters
    facts, saving_us = [], None
    if counters and (share := counters.local_share) is not None:
        if share < _MUCH_LOCAL_TRAFFIC:
            return
        facts.append(f"{share:.0%} of its memory traffic is local")
        saving_us = kernel.time_us * share * _global_weight(counters)
    elif code is None or code.local_bytes <= _MATH_LIBRARY_STACK_BYTES:
        return
    if code:
        facts.append(
            f"{code.registers} registers and {code.local_bytes} local bytes for each thread"
            + _at(code.local_line)
        )
    yield Hint(
        code="spills",
        advice="Values are in local memory, not registers. Loosen __launch_bounds__, keep fewer "
        "values live, and index arrays only by constants.",
        evidence="; ".join(facts),
        saving_us=saving_us,
    )


def _uncoalesced(kernel: KernelTime, counters: Counters) -> Iterator[Hint]:
    if (both := counters.global_accesses) is None or both.ratio < _WASTEFUL:
        return
    sides = {"loads": counters.global_loads, "stores": counters.global_stores}
    global_share = 1 - (counters.local_share or 0)
    yield Hint(
        code="uncoalesced",
        advice="Let neighbouring threads touch neighbouring addresses, or pass through a tile in "
        "shared memory.",
        evidence="; ".join(
            f"{name} take {side.ratio:.1f}× the ideal sectors{_at(side.line)}"
            for name, side in sides.items()
            if side and side.ratio >= _WASTEFUL
        ),
        saving_us=kernel.time_us * _waste(both) * global_share * _global_weight(counters),
    )


def _bank_conflicts(kernel: KernelTime, counters: Counters) -> Iterator[Hint]:
    if (shared := counters.shared_accesses) is None or shared.ratio < _WASTEFUL:
        return
    weight = max(_stalled(counters, _SHARED_STALLS), counters.l1_utilisation or 0)
    yield Hint(
        code="bank_conflicts",
        advice="Pad the shared tile's rows by one element, or swizzle its columns.",
        evidence=f"shared accesses take {shared.ratio:.1f}× the ideal passes{_at(shared.line)}",
        saving_us=kernel.time_us * _waste(shared) * weight,
    )


def _waiting(kernel: KernelTime, counters: Counters, saving_us: float) -> Iterator[Hint]:
    if (occupancy := kernel.occupancy) and occupancy.theoretical <= _LOW_OCCUPANCY:
        yield Hint(
            code="low_occupancy",
            advice="Fit more warps on each SM, so that some run while others wait.",
            evidence=f"no unit is busy, and occupancy is held to {occupancy.theoretical:.0%} "
            f"by {occupancy.limited_by}",
            saving_us=saving_us,
        )
    for stall in counters.stalls[:1]:
        if advice := _ADVICE_FOR_STALL.get(stall.reason):
            evidence = f"no unit is busy, and {stall.share:.0%} of stalls are {stall.reason}"
            yield Hint(
                code="latency", advice=advice, evidence=evidence, saving_us=saving_us * stall.share
            )


def _memory_utilisation(counters: Counters) -> float:
    levels = (counters.dram_utilisation, counters.l2_utilisation, counters.l1_utilisation)
    return max(level or 0 for level in levels)


def _global_weight(counters: Counters) -> float:
    """How much of the kernel's time hangs on global and local memory."""
    return max(_stalled(counters, _GLOBAL_STALLS), _memory_utilisation(counters))


def _stalled(counters: Counters, reasons: tuple[str, ...]) -> float:
    return sum(stall.share for stall in counters.stalls if stall.reason in reasons)


def _waste(excess: Excess) -> float:
    return 1 - 1 / excess.ratio


def _at(line: int | None) -> str:
    return f", mostly at line {line}" if line else ""


def occupancy_of(launch: Launch, gpu: GpuSpecs) -> Occupancy:
    """How many of a multiprocessor's warps a launch can keep resident."""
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
