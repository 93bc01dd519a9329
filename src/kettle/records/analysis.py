"""What the profiler, the disassembler and the sanitizer answer.

Shares, rates and utilisations run from 0 to 1. A `line` is one of the solution's own file.
"""

from typing import Literal

from pydantic import Field

from kettle.records.base import Record
from kettle.records.job import SanitizerCheck
from kettle.records.job_record import Failure, JobRecord, TimingMethod
from kettle.records.roofline import Floor

Bound = Literal["memory", "compute", "latency", "launch"]


class Stall(Record):
    reason: str
    share: float  # of all stall reasons


class HotLine(Record):
    line: int
    text: str
    share: float  # of the kernel's samples


class Excess(Record):
    """Memory transactions over the fewest that the same accesses could take: 1 is ideal."""

    ratio: float
    line: int | None = None  # where most of the excess is


class Counters(Record):
    """The hardware counters of one launch of a kernel. None of these is ever an estimate."""

    dram_read_gb_s: float | None = None
    dram_write_gb_s: float | None = None
    dram_bytes: int | None = None
    dram_utilisation: float | None = None
    l1_utilisation: float | None = None  # of the data path, which shared memory uses too
    l2_utilisation: float | None = None
    l1_hit_rate: float | None = None
    l2_hit_rate: float | None = None
    compute_utilisation: float | None = None  # of the busiest pipe
    pipes: dict[str, float] = Field(default_factory=dict)
    achieved_occupancy: float | None = None
    eligible_warps: float | None = None  # for each scheduler and cycle
    global_loads: Excess | None = None  # in sectors
    global_stores: Excess | None = None
    global_accesses: Excess | None = None  # both together
    shared_accesses: Excess | None = None  # in wavefronts: above 1, banks conflict
    local_share: float | None = None  # of all global and local sectors
    arithmetic_intensity: float | None = None  # operations for each byte of DRAM traffic
    tflops: float | None = None
    stalls: tuple[Stall, ...] = ()  # the largest five
    hot_lines: tuple[HotLine, ...] = ()


class Launch(Record):
    """The shape of a kernel's launch."""

    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    registers: int  # for each thread
    shared_bytes: int  # for each block
    local_bytes: int  # for each thread

    @property
    def blocks(self) -> int:
        return self.grid[0] * self.grid[1] * self.grid[2]

    @property
    def threads_per_block(self) -> int:
        return self.block[0] * self.block[1] * self.block[2]


class Occupancy(Record):
    """What the launch's shape and resources allow."""

    theoretical: float
    limited_by: str


class KernelCode(Record):
    """What a kernel's machine code holds. Instructions are counted as written, not as run."""

    name: str
    architecture: str
    registers: int
    shared_bytes: int  # static
    local_bytes: int  # for each thread: spills, and arrays that are indexed at run time
    local_loads: int
    local_stores: int
    local_line: int | None = None  # where most of those are
    tensor_instructions: int
    mix: dict[str, int]  # by kind of instruction, the commonest first
    load_widths: dict[int, int]  # global loads, by their bytes for each thread
    store_widths: dict[int, int]


class KernelTime(Record):
    """One kernel on the GPU; one operator or extension function on the CPU."""

    name: str
    own: bool
    launches: int  # in one call
    time_us: float  # in one call, over all those launches
    bound: Bound | None = None
    launch: Launch | None = None
    occupancy: Occupancy | None = None
    code: KernelCode | None = None
    counters: Counters | None = None


class Hint(Record):
    code: str
    advice: str
    evidence: str
    saving_us: float | None = None  # at most; an estimate


class Moved(Record):
    """A figure of the slowest kernel, in the last profile and in this one."""

    figure: str
    before: float
    after: float


class Change(Record):
    reading: Literal["faster", "slower", "cannot_tell"]
    before_us: float
    moved: tuple[Moved, ...] = ()


class Profile(JobRecord):
    kind: Literal["profile"] = "profile"
    failure: Failure | None = None
    of_reference: bool = False
    method: TimingMethod | None = None
    time_us: float | None = None  # one whole call: the median
    time_ci_us: tuple[float, float] | None = None  # its 95 % interval
    kernels: tuple[KernelTime, ...] = ()  # slowest first
    floor: Floor | None = None
    hints: tuple[Hint, ...] = ()
    counters_missing: str | None = None  # why there are none, and how to get them
    change: Change | None = None  # since the last profile of a solution


class GeneratedKernel(Record):
    name: str
    source: str = ""  # none for a library's
    config: str = ""  # the block sizes and warps that tuning chose
    time_us: float | None = None  # in one call, over all of its runs


class CompiledReference(JobRecord):
    kind: Literal["compiled_reference"] = "compiled_reference"
    failure: Failure | None = None
    unavailable: str | None = None  # why torch.compile could not take the reference
    baseline: str | None = None
    method: TimingMethod | None = None
    time_us: float | None = None  # one whole call: the median
    kernels: tuple[GeneratedKernel, ...] = ()  # slowest first
    call: str = ""  # the Python that allocates and launches


class Excerpt(Record):
    kernel: str
    listing: Literal["sass", "ptx"]
    part: Literal["whole", "main_loop", "start"]
    text: str
    left_out: int  # instructions of that part


class Disassembly(JobRecord):
    kind: Literal["disassembly"] = "disassembly"
    failure: Failure | None = None
    kernels: tuple[KernelCode, ...] = ()  # slowest first
    excerpt: Excerpt | None = None  # of the first
    note: str | None = None  # why there is no kernel, or no excerpt


class Defect(Record):
    """All of a check's reports of one kind at one place."""

    message: str
    kernel: str
    lines: tuple[int, ...]  # a race has two, unless both accesses are on one
    quotes: tuple[str, ...]  # the text of those lines
    detail: str  # of the first report
    reports: int


class SanitizerRun(Record):
    check: SanitizerCheck
    defects: tuple[Defect, ...] = ()
    unfinished: str | None = None  # why it did not see the whole call


class Sanitization(JobRecord):
    kind: Literal["sanitization"] = "sanitization"
    failure: Failure | None = None
    runs: tuple[SanitizerRun, ...] = ()
