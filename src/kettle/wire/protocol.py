"""The messages between a judge and a worker. The judge trusts none that a worker sends."""

from functools import cache, reduce
from operator import or_
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter

from kettle.compiler.request import BuildRequest
from kettle.records.analysis import GeneratedKernel
from kettle.records.base import Record
from kettle.records.job import Precision
from kettle.records.roofline import Ceilings
from kettle.wire.tree import Name, Tree

POISON_BYTE = 0xFF  # NaN in every float type, and -1 in every signed integer
# From this many bytes of inputs and outputs, memory goes back to the device between calls.
LARGE_BYTES = 3 * 2**30
ARCHIVE = "jit.tar"

Count = Annotated[int, Field(ge=0, lt=2**53)]
ClockName = Literal["cupti", "cuda_events", "wall_clock"]
Microseconds = Annotated[float, Field(ge=0, le=1e12)]


class Message(Record):
    model_config = ConfigDict(ser_json_inf_nan="constants")  # an input may be float("inf")


class Request(Message):
    op: str  # each subclass has its own


class WorkerReply(Message):
    reply: str  # each subclass has its own


# Requests that any worker takes. A tree's tensors are in the arena.


class Start(Request):
    op: Literal["start"] = "start"
    device: str
    world_size: int | None = None  # None: no process group. Each further rank's channel follows.
    wrapped: bool = False  # under a profiler, which needs CUPTI for itself
    import_folders: tuple[str, ...] = ()


class MapArena(Request):
    """Comes with a descriptor."""

    op: Literal["map_arena"] = "map_arena"
    nbytes: int
    device: str


class Load(Request):
    op: Literal["load"] = "load"
    role: Literal["problem", "solution"]
    format: str  # of the problem
    source: str
    precision: Precision
    size: str | None = None
    files: dict[str, str] = Field(default_factory=dict)  # the problem's texts that this side gets
    blobs: dict[str, str] = Field(default_factory=dict)  # each one's name in the scratch folder
    models: tuple[str, ...] = ()  # their folders in the hub cache
    classic: bool = False  # leave PyTorch's TF32 flags and new memory alone, as KernelBench does
    backward: bool = False  # the problem's inputs come with upstream gradients


class VariedInit(Message):
    """Parameters that start as one constant start varied instead, and so do these."""

    buffers: tuple[Name, ...] = ()  # by the last part of their names
    copies: bool = False  # what `deepcopy` makes, and what is copied from another parameter
    gain: float = 1  # a further factor for the parameters that start as ones


class Construct(Request):
    op: Literal["construct"] = "construct"
    arguments: Tree
    seed: int
    varied: VariedInit | None = None


class UseEvalMode(Request):
    op: Literal["use_eval_mode"] = "use_eval_mode"


class LoadState(Request):
    op: Literal["load_state"] = "load_state"
    state: Tree
    again: bool = False  # keep the pairing that the first load found


class AdoptState(Request):
    """The reference's values of the tensors that its calls change."""

    op: Literal["adopt_state"] = "adopt_state"
    state: Tree


class Call(Request):
    op: Literal["call"] = "call"
    inputs: Tree
    how: Literal["plain", "watched", "timed"]
    random_seed: int | None = None
    effects: Tree | None = None  # names those to yield; the reference finds its own
    in_place: bool = False  # overwrite the last call's input tensors
    warm: bool = False  # first call once more on the last inputs, untimed
    hold_s: float = 0  # how long the stream may be held while the call is queued
    list_kernels: bool = False
    count_memory: bool = False  # reading the allocator's statistics is slow


class PackJitFiles(Request):
    op: Literal["pack_jit_files"] = "pack_jit_files"


class TimeLoop(Request):
    op: Literal["time_loop"] = "time_loop"
    inputs: Tree
    calls: int
    variable: tuple[int, ...] = ()  # the tensors whose values may change from call to call
    classic: bool = False  # KernelBench's event timings, in place of wall clock per call


class TimeCalls(Request):
    """As in a timed `Call`, but on scaled copies of the inputs, and with no outputs."""

    op: Literal["time_calls"] = "time_calls"
    inputs: Tree
    calls: int
    first: int  # how many came before
    hold_s: float


class RunBatch(Request):
    """Calls that the judge times. Their inputs reach the arena only after `BatchReady`."""

    op: Literal["run_batch"] = "run_batch"
    inputs: Tree  # a list, with an item for each call
    outputs: Tree  # likewise
    random_seeds: tuple[int | None, ...]
    queued: bool  # on the GPU before the inputs are there, so that the host's time does not count
    earlier: Tree  # the inputs that are in the arena now
    warm_calls: int  # on those, first
    empty: bool = False  # do all but the calls
    skips_waits: bool = False


class OpenGate(Request):
    op: Literal["open_gate"] = "open_gate"


class Spin(Request):
    """Keep the GPU for a few milliseconds, to see whether another process takes turns on it."""

    op: Literal["spin"] = "spin"


class Repeat(Request):
    """Keep the device busy with one call, over and over."""

    op: Literal["repeat"] = "repeat"
    inputs: Tree
    seconds: float


class Probe(Request):
    """One call for a profiler or a sanitizer to watch."""

    op: Literal["probe"] = "probe"
    inputs: Tree
    warm: bool


class MeasureCeilings(Request):
    op: Literal["measure_ceilings"] = "measure_ceilings"


# Requests for a worker that has loaded a problem.


class DrawArguments(Request):
    op: Literal["draw_arguments"] = "draw_arguments"
    seed: int


class DrawInputs(Request):
    op: Literal["draw_inputs"] = "draw_inputs"
    seed: int
    shape_seed: int
    nominal: bool


class Survey(Request):
    op: Literal["survey"] = "survey"
    inputs: Tree


class SurveyEffects(Request):
    """From now on, all that the worker's calls yield includes them."""

    op: Literal["survey_effects"] = "survey_effects"
    inputs: Tree


class ExportState(Request):
    op: Literal["export_state"] = "export_state"


class ExportWrittenState(Request):
    op: Literal["export_written_state"] = "export_written_state"


class Rerun(Request):
    """The last call again, with uninitialised memory full of poison, or of zeros."""

    op: Literal["rerun"] = "rerun"
    inputs: Tree
    random_seed: int | None
    poisoned: bool


class ChangeParameters(Request):
    op: Literal["change_parameters"] = "change_parameters"
    seed: int


class EnlargeParameters(Request):
    op: Literal["enlarge_parameters"] = "enlarge_parameters"
    share: float | None  # of the way to trained sizes, for all but the last layer; None undoes it


class ComputeTruth(Request):
    op: Literal["compute_truth"] = "compute_truth"
    inputs: Tree
    random_seed: int | None
    of_last_call: bool  # else of the next


class Rewind(Request):
    """Undo what the last call did to a module with state."""

    op: Literal["rewind"] = "rewind"


class ComputeSensitivity(Request):
    op: Literal["compute_sensitivity"] = "compute_sensitivity"
    inputs: Tree
    random_seed: int | None
    seed: int
    thorough: bool = False  # more runs and more noise, to find each element near a threshold


class HoldAnswer(Request):
    """What the solution gave for the last call, for one of the next two requests."""

    op: Literal["hold_answer"] = "hold_answer"
    outputs: Tree


class FollowChoices(Request):
    op: Literal["follow_choices"] = "follow_choices"
    inputs: Tree
    random_seed: int | None


class RunCheck(Request):
    op: Literal["run_check"] = "run_check"
    inputs: Tree
    random_seed: int | None
    of_reference: bool  # else of the answer that is held
    by_format: bool = False  # the checker of the problem's benchmark, in place of `check`


class Rest(Request):
    """Its job has ended, and it is kept for the problem's next one."""

    op: Literal["rest"] = "rest"
    unload: bool  # else it keeps its program


class Compile(Request):
    op: Literal["compile"] = "compile"
    mode: str  # torch.compile's
    inputs: Tree


class ReadGeneratedCode(Request):
    op: Literal["read_generated_code"] = "read_generated_code"
    inputs: Tree


# The judge's answer to `BuildWanted` and to `JitStarted`.


class BuildFinished(Request):
    op: Literal["build_finished"] = "build_finished"
    error: str | None = None
    module_name: str = ""  # the library comes as a descriptor


class Proceed(Request):
    op: Literal["proceed"] = "proceed"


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


class GateWanted(WorkerReply):
    reply: Literal["gate_wanted"] = "gate_wanted"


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
def requests() -> TypeAdapter[Request]:
    return _parser(Request, "op")


@cache
def replies() -> TypeAdapter[WorkerReply]:
    return _parser(WorkerReply, "reply")


def _parser(base: type[Message], tag: str) -> TypeAdapter[Any]:
    any_of: Any = reduce(or_, base.__subclasses__())
    return TypeAdapter(Annotated[any_of, Field(discriminator=tag)])
