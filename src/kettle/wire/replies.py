"""What a worker sends its judge, which trusts none of it."""

from functools import cache
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from kettle.compiler.request import BuildRequest
from kettle.records.analysis import GeneratedKernel
from kettle.records.roofline import Ceilings
from kettle.wire.protocol import Message, VariedInit, parser_of
from kettle.wire.tree import Name, Tree

Count = Annotated[int, Field(ge=0, lt=2**53)]
ClockName = Literal["cupti", "cuda_events", "wall_clock"]
Microseconds = Annotated[float, Field(ge=0, le=1e12)]


class WorkerReply(Message):
    reply: str  # each subclass has its own


# What a worker sends while it works on a request.


class RoomWanted(WorkerReply):
    reply: Literal["room_wanted"] = "room_wanted"
    nbytes: Count


class BuildWanted(WorkerReply):
    reply: Literal["build_wanted"] = "build_wanted"
    request: BuildRequest


class JitStarted(WorkerReply):
    reply: Literal["jit_started"] = "jit_started"


class JitFinished(WorkerReply):
    reply: Literal["jit_finished"] = "jit_finished"


class DeviceWanted(WorkerReply):
    reply: Literal["device_wanted"] = "device_wanted"


class BatchReady(WorkerReply):
    reply: Literal["batch_ready"] = "batch_ready"


class BatchDone(WorkerReply):
    reply: Literal["batch_done"] = "batch_done"


# What ends a request.


class Done(WorkerReply):
    reply: Literal["done"] = "done"


class BatchEnded(WorkerReply):
    reply: Literal["batch_ended"] = "batch_ended"
    fitted: bool  # every output had the shape of its slot
    orders: tuple[tuple[Count, ...], ...]  # of each one's axes there; empty for the usual order
    # These only tell how much of the judge's time was load.
    waited_us: Microseconds  # for a core
    woke_s: float  # on the monotonic clock
    done_s: float


class Raised(WorkerReply):
    reply: Literal["raised"] = "raised"
    cause: Literal["build", "memory", "disk", "large_file", "syntax", "missing_class", "other"]
    text: str = Field(max_length=20_000)
    device_usable: bool = True


class Ready(WorkerReply):
    reply: Literal["ready"] = "ready"
    clock: ClockName


class InArena(WorkerReply):
    reply: Literal["stored"] = "stored"
    tree: Tree


class Chosen(WorkerReply):
    reply: Literal["chosen"] = "chosen"
    tree: Tree
    certain: bool


class Checked(WorkerReply):
    reply: Literal["checked"] = "checked"
    complaint: str | None = Field(max_length=2000)


class Drawn(WorkerReply):
    reply: Literal["drawn"] = "drawn"
    tree: Tree
    fixed: tuple[int, ...]  # the tensors whose values must not be varied
    least_bytes: Count | None
    buffer_bytes: Count = 0  # of the scratch inputs that hold nothing, and so need not be read


class StateLoaded(WorkerReply):
    reply: Literal["state_loaded"] = "state_loaded"
    unmatched: tuple[Name, ...]
    differed: bool  # whether the copy changed any value


class Changed(WorkerReply):
    reply: Literal["changed"] = "changed"
    parameters: Count
    init: VariedInit


class EffectsFound(WorkerReply):
    reply: Literal["effects_found"] = "effects_found"
    keeps_state: bool
    leaves_unwritten: bool  # uninitialised memory may reach what a call yields


# Counted among the operators, though it computes nothing.
LAYOUT_COPY = "clone"


class OperatorUse(Message):
    calls: Count
    elements: Count  # in the tensors that those calls were given


class Origin(Message):
    """What one output was computed from."""

    float_types: tuple[Name, ...]
    jumps: bool = False  # a threshold, a rounding to whole numbers or a choice


class Reach(Message):
    """Whether making one input large makes the values large that the reference searches."""

    maximum: bool = False
    minimum: bool = False
    fill: float | None = None  # the size of a finite mask among them, which no value may pass


class Surveyed(WorkerReply):
    reply: Literal["surveyed"] = "surveyed"
    operators: dict[Name, OperatorUse]
    float_types: tuple[Name, ...]
    dropout: bool
    random: bool
    repeatable: bool  # false if a second call on the same inputs gives another output
    ordered_by_ties: bool  # it uses a choice that PyTorch leaves open, such as topk's among equals
    has_check: bool = False
    evaluating: bool = False  # its constructor left all of it in eval mode
    operations: Count = 0
    other_bytes: Count = 0  # of its weights and its outputs
    origins: tuple[Origin, ...] = ()  # for each output tensor
    reaches: tuple[Reach, ...] = ()  # for each input tensor


class LaunchShape(Message):
    """How a kernel was launched."""

    grid: tuple[Count, Count, Count]
    block: tuple[Count, Count, Count]
    registers: Count  # for each thread
    shared_bytes: Count  # for each block, static and dynamic
    local_bytes: Count  # for each thread


class Work(Message):
    """All launches of one kernel in a call; on the CPU, of one operator or function."""

    name: Name
    own: bool
    launches: Count
    time_us: Microseconds
    symbol: str = Field(default="", max_length=16_000)  # as in the binary; only CUPTI knows it
    shape: LaunchShape | None = None  # of its longest launch


class Trace(Message):
    operators: dict[Name, OperatorUse]
    work: tuple[Work, ...]
    backends: tuple[Name, ...] = ()  # of the own code that ran
    result_used: bool = False  # whether own code's results have reached this program's answers
    empty_input: bool = False
    empty_outputs: bool = False


class Measurement(Message):
    time_us: Microseconds
    host_us: Microseconds  # spent queueing work, where that is not part of time_us
    waited_us: Microseconds = 0  # for a core, by the thread that waited longest
    held: bool = False
    forked: bool = False  # some of its work ran on another stream
    launches: Count | None = None
    work: tuple[Work, ...] = ()


class Overrun(Message):
    """A write outside a tensor."""

    tensor: Name
    side: Literal["before", "after", "between"]
    elements: Count  # how far it reached; or how many there were between the tensor's own
    nbytes: Count
    at_least: bool = False  # it reached the end of the guard band


class Called(WorkerReply):
    reply: Literal["called"] = "called"
    outputs: Tree  # with the effects
    changed_inputs: tuple[Count, ...]  # from the reference, all that a solution may change
    reused_outputs: tuple[Count, ...]
    finished_late: bool
    overruns: tuple[Overrun, ...] = ()  # only a watched call has guard bands
    left_unset: tuple[Name, ...] = ()  # what still held poison when the module was constructed
    peak_bytes: Count | None = None
    trace: Trace | None = None
    measurement: Measurement | None = None


class Rested(WorkerReply):
    reply: Literal["rested"] = "rested"
    nbytes: Count  # of tensors that it still holds


class Measured(WorkerReply):
    reply: Literal["measured"] = "measured"
    ceilings: Ceilings


class Looped(WorkerReply):
    reply: Literal["looped"] = "looped"
    calls_us: tuple[Microseconds, ...] = Field(min_length=1)  # for each loop, the time per call


class GeneratedCode(WorkerReply):
    reply: Literal["generated_code"] = "generated_code"
    kernels: tuple[GeneratedKernel, ...]
    call: str


class Sampled(WorkerReply):
    reply: Literal["sampled"] = "sampled"
    measurements: tuple[Measurement, ...] = Field(min_length=1)


class Spun(WorkerReply):
    reply: Literal["spun"] = "spun"
    slowdown: float


@cache
def parser() -> TypeAdapter[WorkerReply]:
    return parser_of(WorkerReply, "reply")
