"""What a kernel was verified on. `standalone/` holds each call against this, as JSON."""

from typing import Literal

from pydantic import Field, JsonValue

from kettle.records.base import Record

Axis = tuple[int, int]  # a tensor among the inputs, and one of its axes


class GuardedTensor(Record):
    name: str
    dtype: str
    shape: tuple[int | str, ...]  # a name is a dimension that may vary
    strides: tuple[tuple[int | str, ...], ...]  # each is the product of its parts
    offset: int = 0
    shares: int | None = None  # the first input in the same storage
    written: bool = False
    gradient: bool = False  # whether its gradient was verified
    digest: str | None = None  # of its values, if no others were verified
    without: int | None = None  # a label that the original ignores, and the kernel fails on


class GuardedWeight(GuardedTensor):
    kernel_name: str | None = None  # None: the kernel does without it
    tied_to: str | None = None
    is_parameter: bool = True


class Dimension(Record):
    least: int
    most: int | None  # None: no limit
    step: int = 1


class Case(Record):
    """One of a problem's sizes, and what may differ from it."""

    size: str | None
    arguments: tuple[JsonValue, ...]  # their structure and plain values
    inputs: tuple[GuardedTensor, ...]
    dimensions: dict[str, Dimension] = Field(default_factory=dict)
    largest: tuple[dict[str, int], ...] = ()  # sizes that passed; no product may exceed theirs
    same_offsets: bool = False  # it fails on a tensor that starts further into its storage
    weights: tuple[GuardedWeight, ...] = ()
    constants: tuple[str, ...] = ()  # the weights that are in no state_dict
    attributes: dict[str, JsonValue] = Field(default_factory=dict)  # those that forward reads
    methods: dict[str, str] = Field(default_factory=dict)  # those that it calls
    layers: dict[str, str] = Field(default_factory=dict)
    evaluating: bool = False
    autocast: tuple[str, ...] = ()  # the types under which the original gives the same bits
    returns: JsonValue
    returns_alike: bool = True  # the kernel gives the same containers
    output_orders: tuple[tuple[int, ...], ...]
    no_operator: str | None = None  # why compiled code runs the original

    def summary(self) -> str:
        tensors = ", ".join(
            f"{each.name}: {each.dtype}[{', '.join(map(str, each.shape))}]" for each in self.inputs
        )
        ranges = [
            f"{name} from {each.least:,} "
            + (f"to {each.most:,}" if each.most else "up")
            + f" in steps of {each.step}" * (each.step > 1)
            for name, each in self.dimensions.items()
        ]
        fixed = [f"{each.name} with its own values only" for each in self.inputs if each.digest]
        fixed += [f"{t.name} without {t.without}" for t in self.inputs if t.without is not None]
        return "; ".join([tensors, *(ranges or ["no other shape"]), *fixed])


class Guard(Record):
    device: Literal["cpu", "cuda"]
    capability: str | None = None
    dtype: str = "float32"  # what float32 was cast to
    world_size: int | None = None  # None: the problem does not communicate
    any_stream: bool = False  # it gave the same when replayed from a CUDA graph
    backward_once: bool = False  # it gave other gradients in a second backward pass
    # shared: it reads the original's tensors. copied: it is built anew when one of them changes.
    weights: Literal["shared", "copied"] = "shared"
    parameters: tuple[str, ...]  # the original's names of the kernel's arguments
    classes: dict[str, str] = Field(default_factory=dict)  # the home of each dataclass
    sources: dict[str, str] = Field(default_factory=dict)  # digests of the original's imports
    cases: tuple[Case, ...]

    def summary(self) -> list[str]:
        return [case.summary() for case in self.cases]


# What the workers tell the client, which makes a guard of it.


class Group(Record):
    """Axes of one size, which the original lets change together."""

    axes: tuple[Axis, ...]
    size: int
    work: tuple[float, float, float]  # a + b k + c k², at k times the size, in elements


class InputUse(Record):
    """The inputs whose values a call changed, and those in whose memory an output lies."""

    changed: tuple[int, ...] = ()
    returned: tuple[int, ...] = ()


class OriginalFacts(Record):
    refusal: str | None = None
    case: Case | None = None  # an input's strides name its own axes: "2" is the size of axis 2
    parameters: tuple[str, ...] = ()
    classes: dict[str, str] = Field(default_factory=dict)
    groups: tuple[Group, ...] = ()  # the likeliest first; later ones may overlap earlier ones
    random_arguments: tuple[int, ...] = ()  # tensors among the constructor's
    use: InputUse = InputUse()  # scratch inputs do not count as changed
    ignored: dict[int, int] = Field(default_factory=dict)  # for inputs that are labels
    sources: dict[str, str] = Field(default_factory=dict)


class KernelFacts(Record):
    names: dict[str, str] = Field(default_factory=dict)  # its own for the original's weights
    can_share: bool = True
    returns_alike: bool = True
    any_stream: bool = False
    backward_once: bool = False
    use: InputUse = InputUse()
