"""The table of baselines: what can be timed beside eager PyTorch."""

from typing import TYPE_CHECKING, Literal, NamedTuple


class OtherBaseline(NamedTuple):
    name: str
    title: str  # as it stands in a sentence
    label: str  # as it stands in a chart
    field: str  # of `Timing`
    compile_mode: str | None  # torch.compile's; None for the job's starting kernel


OTHER_BASELINES = (
    OtherBaseline("compile", "torch.compile", "torch.compile", "compiled", "default"),
    OtherBaseline("start", "the starting kernel", "Starting kernel", "start", None),
)

# What a user can ask for. A starting kernel is timed whenever there is one.
BASELINES = ("eager", *(other.name for other in OTHER_BASELINES if other.compile_mode))
if TYPE_CHECKING:
    Baseline = str
else:
    Baseline = Literal[BASELINES]
