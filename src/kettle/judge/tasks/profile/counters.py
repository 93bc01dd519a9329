"""Which of ncu's metrics kettle asks for, and the figures that it makes of them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from kettle.records.analysis import Counters, Excess, HotLine, Stall

# This stock section has what is kept for each instruction: samples, stalls and transactions.
SECTION = "SourceCounters"

_MOST_STALLS = 5
_MOST_HOT_LINES = 3
_INSTRUCTION_BYTES = 16
_MOST_PADDING_BYTES = 272  # a branch, NOPs up to a multiple of 128 bytes, and 128 more
_STORE = 4  # a value of memory_access_type

# Orin, Thor and GB10 share the host's memory, and have no counters for their own.
_WITHOUT_DRAM = ((8, 7), (11, 0), (12, 1))

_EXECUTED = "inst_executed"
_DURATION = "gpu__time_duration.sum"
_ELIGIBLE = "smsp__warps_eligible.avg.per_cycle_active"
_OF_PEAK = ".avg.pct_of_peak_sustained_elapsed"
_PERCENTAGES = {
    "dram_utilisation": f"gpu__dram_throughput{_OF_PEAK}",
    "l1_utilisation": f"l1tex__data_pipe_lsu_wavefronts{_OF_PEAK}",
    "l2_utilisation": f"lts__t_sectors{_OF_PEAK}",
    "l1_hit_rate": "l1tex__t_sector_hit_rate.pct",
    "l2_hit_rate": "lts__t_sector_hit_rate.pct",
    "achieved_occupancy": "sm__warps_active.avg.pct_of_peak_sustained_active",
}
_PIPES = {
    "fma": f"sm__pipe_fma_cycles_active{_OF_PEAK}",
    "alu": f"sm__pipe_alu_cycles_active{_OF_PEAK}",
    "fp64": f"sm__pipe_fp64_cycles_active{_OF_PEAK}",
    "tensor": f"sm__pipe_tensor_cycles_active{_OF_PEAK}",
    "special": f"sm__inst_executed_pipe_xu{_OF_PEAK}",
    "issue": f"sm__issue_active{_OF_PEAK}",
}
# A half-precision instruction works on two values.
_OPERATIONS = {
    f"smsp__sass_thread_inst_executed_op_{kind}{operation}_pred_on.sum": values * steps
    for kind, values in (("f", 1), ("d", 1), ("h", 2))
    for operation, steps in (("add", 1), ("mul", 1), ("fma", 2))
}
_TENSOR_OPERATIONS = "sm__ops_path_tensor_src_{}.sum"
_SECTORS = "memory_l2_theoretical_sectors_global"
_LOCAL_SECTORS = "memory_l2_theoretical_sectors_local"
_WAVEFRONTS = "memory_l1_wavefronts_shared"
# A selected warp is issuing, which is no stall.
_STALL = re.compile(r"smsp__pcsamp_warps_issue_stalled_(?!selected)([a-z_]{1,30})(?<!_not_issued)")
_LARGEST_VALUE = 1e18
_INSTANCE = re.compile(r"[( ](0x[0-9a-f]{1,16}|[1-9]\d{0,19}): ([\d,.]{1,40})")
_ERROR = re.compile(r"^==ERROR== (.+)", re.MULTILINE)


@dataclass(frozen=True)
class Reading:
    """One launch. A metric that ncu could not collect is absent."""

    symbol: str
    cells: dict[str, str]

    def total(self, metric: str) -> float | None:
        return _number(self.cells.get(metric, "").partition(" ")[0])

    def by_address(self, metric: str) -> dict[int, float]:
        """For a metric that is kept for each instruction."""
        pairs = _INSTANCE.findall(self.cells.get(metric, ""))
        return {int(address, 0): _number(value) or 0 for address, value in pairs}


def parse_readings(text: str) -> list[Reading]:
    """Reads `ncu --csv --page raw --print-metric-instances details`. A solution can forge it."""
    # Every cell is quoted and none holds a quote; some are too long for the csv module.
    rows = [line[1:-1].split('","') for line in text.splitlines() if line.startswith('"')]
    names = next((row for row in rows if "Kernel Name" in row), [])
    launches = [row for row in rows if len(row) == len(names) and row[0].isdigit()]
    cells = [dict(zip(names, row, strict=True)) for row in launches]
    return [Reading(launch["Kernel Name"], launch) for launch in cells]


def first_error(text: str) -> str | None:
    found = _ERROR.search(text)
    return found[1].strip() if found else None


def _number(text: str) -> float | None:
    try:
        value = float(text.replace(",", ""))
    except ValueError:
        return None
    return value if 0 <= value <= _LARGEST_VALUE else None


def metrics_for(capability: tuple[int, int]) -> list[str]:
    """ncu refuses a name that the chip lacks."""
    common = [_DURATION, _ELIGIBLE, *_PERCENTAGES.values(), *_PIPES.values(), *_OPERATIONS]
    metrics = [*common, *_dram_metrics(capability), *_tensor_metrics(capability)]
    return [m for m in metrics if "dram" not in m] if capability in _WITHOUT_DRAM else metrics


def duration_us(reading: Reading) -> float:
    return (reading.total(_DURATION) or 0) / 1000


def instruction_count(reading: Reading) -> int:
    return len(reading.by_address(_EXECUTED))


def read_counters(
    reading: Reading,
    capability: tuple[int, int],
    lines_by_offset: Mapping[int, int],
    quote: Callable[[int], str],
) -> Counters:
    lines = _lines_by_address(reading, lines_by_offset)
    nanoseconds = reading.total(_DURATION)
    read, written = map(reading.total, _dram_metrics(capability))
    moved = None if read is None or written is None else read + written
    operations = _operations(reading, capability)
    pipes = _shares(reading, _PIPES)
    accesses = set(reading.by_address(_SECTORS))
    kinds = reading.by_address("memory_access_type")
    stores = {address for address in accesses if kinds.get(address) == _STORE}
    local = reading.total(_LOCAL_SECTORS)
    return Counters.model_validate(
        {
            **_shares(reading, _PERCENTAGES),
            "dram_read_gb_s": _ratio(read, nanoseconds),
            "dram_write_gb_s": _ratio(written, nanoseconds),
            "dram_bytes": None if moved is None else round(moved),
            "compute_utilisation": max(pipes.values(), default=None),
            "pipes": pipes,
            "eligible_warps": reading.total(_ELIGIBLE),
            "global_loads": _excess(reading, _SECTORS, accesses - stores, lines),
            "global_stores": _excess(reading, _SECTORS, stores, lines),
            "global_accesses": _excess(reading, _SECTORS, accesses, lines),
            "shared_accesses": _excess(
                reading, _WAVEFRONTS, reading.by_address(_WAVEFRONTS), lines
            ),
            "local_share": _ratio(local, (local or 0) + (reading.total(_SECTORS) or 0)),
            "arithmetic_intensity": _ratio(operations, moved),
            "tflops": _ratio(operations, 1000 * (nanoseconds or 0)),
            "stalls": _stalls(reading),
            "hot_lines": _hot_lines(reading, lines, quote),
        }
    )


def _lines_by_address(reading: Reading, lines_by_offset: Mapping[int, int]) -> dict[int, int]:
    """Functions that the kernel calls are listed too: its own code is the run that is as long.

    It is a little shorter where ncu leaves out the padding at a kernel's end.
    """
    runs: list[list[int]] = []
    for address in sorted(reading.by_address(_EXECUTED)):
        if not runs or address != runs[-1][-1] + _INSTRUCTION_BYTES:
            runs.append([])
        runs[-1].append(address)
    length = max(lines_by_offset, default=0)
    spans = {run[0]: run[-1] - run[0] for run in runs}
    entry = min(spans, key=lambda start: abs(spans[start] - length), default=None)
    if entry is None or spans[entry] < length - _MOST_PADDING_BYTES:
        return {}
    return {entry + offset: line for offset, line in lines_by_offset.items()}


def _dram_metrics(capability: tuple[int, int]) -> list[str]:
    prefix = "dram__bytes_op_" if capability >= (12, 0) else "dram__bytes_"
    return [f"{prefix}read.sum", f"{prefix}write.sum"]


def _tensor_metrics(capability: tuple[int, int]) -> list[str]:
    sources = ["fp16_dst_fp16", "fp16_dst_fp32", "bf16_dst_fp32", "tf32_dst_fp32"]
    if capability == (9, 0):
        sources = ["fp16", "bf16_dst_fp32", "tf32_dst_fp32"]
    elif capability < (8, 0):
        sources = ["fp16_dst_fp16", "fp16_bf16_tf32_dst_fp32"]
    return list(map(_TENSOR_OPERATIONS.format, sources))


def _operations(reading: Reading, capability: tuple[int, int]) -> float | None:
    weights = _OPERATIONS | dict.fromkeys(_tensor_metrics(capability), 1)
    counts = [(reading.total(metric), weight) for metric, weight in weights.items()]
    known = [count * weight for count, weight in counts if count is not None]
    return sum(known) if len(known) == len(counts) else None


def _shares(reading: Reading, metrics: Mapping[str, str]) -> dict[str, float]:
    # The two counts of a ratio can come from different passes, and so it can pass 100 %.
    totals = {name: reading.total(metric) for name, metric in metrics.items()}
    return {name: min(total / 100, 1) for name, total in totals.items() if total is not None}


def _ratio(amount: float | None, whole: float | None) -> float | None:
    return None if amount is None or whole is None or whole < 1 else amount / whole


def _excess(
    reading: Reading, metric: str, addresses: Iterable[int], lines: Mapping[int, int]
) -> Excess | None:
    actual, ideal = reading.by_address(metric), reading.by_address(f"{metric}_ideal")
    # Threads that share an address can beat the ideal; that must not hide waste elsewhere.
    least = {a: min(ideal[a], actual[a]) for a in addresses if a in ideal}
    ratio = _ratio(sum(actual[address] for address in least), sum(least.values()))
    if ratio is None:
        return None
    wasted = _by_line({address: actual[address] - least[address] for address in least}, lines)
    return Excess(ratio=ratio, line=wasted[0][0] if wasted else None)


def _stalls(reading: Reading) -> list[Stall]:
    named = filter(None, map(_STALL.fullmatch, reading.cells))
    samples = {found[1]: reading.total(found[0]) or 0 for found in named}
    total = sum(samples.values())
    ranked = sorted(samples.items(), key=lambda entry: -entry[1])[:_MOST_STALLS]
    return [Stall(reason=reason, share=count / total) for reason, count in ranked if count]


def _hot_lines(
    reading: Reading, lines: Mapping[int, int], quote: Callable[[int], str]
) -> list[HotLine]:
    samples = reading.by_address("smsp__pcsamp_sample_count")
    total = sum(samples.values())
    hottest = _by_line(samples, lines)[:_MOST_HOT_LINES]
    return [HotLine(line=line, text=quote(line), share=count / total) for line, count in hottest]


def _by_line(counts: Mapping[int, float], lines: Mapping[int, int]) -> list[tuple[int, float]]:
    """The largest first."""
    totals: dict[int, float] = defaultdict(float)
    for address, count in counts.items():
        if count and address in lines:
            totals[lines[address]] += count
    return sorted(totals.items(), key=lambda entry: -entry[1])
