"""What a judge sends a worker, and the constants that both ends agree on."""

from functools import cache, reduce
from operator import or_
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter

from kettle.records.base import Record
from kettle.records.job import Precision
from kettle.wire.tree import Name, Tree

POISON_BYTE = 0xFF  # NaN in every float type, and -1 in every signed integer
# From this many bytes of inputs and outputs, memory goes back to the device between calls.
LARGE_BYTES = 3 * 2**30
ARCHIVE = "jit.tar"


class Message(Record):
    model_config = ConfigDict(ser_json_inf_nan="constants")  # an input may be float("inf")


class Request(Message):
    op: str  # each subclass has its own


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
    """Run the constructor. The module is of use only after `Place`."""

    op: Literal["construct"] = "construct"
    arguments: Tree
    seed: int
    varied: VariedInit | None = None


class Place(Request):
    """Move the new module to the device, in the job's precision."""

    op: Literal["place"] = "place"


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
    truth_may_follow: bool = False  # so the reference keeps a copy of itself as it was before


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
    """Comes with a descriptor."""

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


@cache
def parser() -> TypeAdapter[Request]:
    return parser_of(Request, "op")


def parser_of(base: type[Message], tag: str) -> TypeAdapter[Any]:
    any_of: Any = reduce(or_, base.__subclasses__())
    return TypeAdapter(Annotated[any_of, Field(discriminator=tag)])
