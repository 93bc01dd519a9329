"""The table of baselines: what can be timed beside eager PyTorch."""

from typing import TYPE_CHECKING, Literal, NamedTuple


class OtherBaseline(NamedTuple):
    name: str
    title: str  # as it stands in a sentence
    label: str  # as it stands in a chart
    field: str  # of `Timing`
    compile_mode: str | None  # torch.compile's; None for the job's starting kernel

    @property
    def failed_flag(self) -> str:
        return f"{self.name}_baseline_failed"


OTHER_BASELINES = (
    OtherBaseline("compile", "torch.compile", "torch.compile", "compiled", "default"),
    # Without CUDA graphs, which would copy the inputs and reuse the outputs' memory.
    OtherBaseline(
        "autotune",
        "autotuned torch.compile",
        "Autotuned",
        "autotuned",
        "max-autotune-no-cudagraphs",
    ),
    OtherBaseline("start", "the starting kernel", "Starting kernel", "start", None),
)

# What a user can ask for. A starting kernel is timed whenever there is one.
BASELINES = ("eager", *(other.name for other in OTHER_BASELINES if other.compile_mode))
if TYPE_CHECKING:
    Baseline = str
else:
    Baseline = Literal[BASELINES]


def with_the_strongest(baselines: tuple[str, ...], device_kind: str) -> tuple[str, ...]:
    """For one who wants a kernel to use, and could autotune instead. A CPU takes too long."""
    return tuple(dict.fromkeys((*baselines, "autotune"))) if device_kind == "cuda" else baselines
