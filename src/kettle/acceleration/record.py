"""accelerated.json. A folder's own copy of runtime/ reads `replaced`, and people read the rest."""

from typing import Any, Literal

from kettle.records.base import Record
from kettle.records.device import Device


class Speed(Record):
    """Of the user's whole function, by the wall clock."""

    speedup: float
    speedup_ci: tuple[float, float]
    original_us: float
    accelerated_us: float
    original_peak_bytes: int | None = None  # of all tensors on the GPU
    accelerated_peak_bytes: int | None = None
    gpu_saving_us: float | None = None  # by the profiler, if it outweighs the cost to the host

    @property
    def is_faster(self) -> bool:
        return self.speedup_ci[0] > 1

    @property
    def helps(self) -> bool:
        """Where the wall clock cannot tell, the profiler decides."""
        return self.is_faster or (self.speedup_ci[1] > 1 and self.gpu_saving_us is not None)


class Agreement(Record):
    """Of the whole model's outputs and gradients with the original's."""

    tensors: int
    worst: str  # the one that comes closest to its tolerance
    error: float | None  # None: it is missing, or of another shape, or not finite
    tolerance: float

    @property
    def holds(self) -> bool:
        return self.error is not None and self.error <= self.tolerance


class VerifiedVariant(Record):
    kernel: str  # its file, from the folder
    sha256: str
    callee: dict[str, Any]  # the fingerprints of its code, its attributes, and its weights' names
    positional: int
    keywords: tuple[str, ...]
    autocast: str | None
    guard: dict[str, Any]  # as in an export's verified.json


class Replaced(Record):
    name: str
    author: str  # such as "kettle's rms_norm", or a language model
    form: Literal["module", "call", "product", "sum", "head"]
    owner: str  # the class of the module, or of the one whose `forward` or layer it is
    owner_digest: str  # of that class's `forward`
    spot: int | None  # which expression in that `forward`
    written: str  # the callee as it is spelled there, or the layer's name
    variants: tuple[VerifiedVariant, ...]
    share: float | None = None  # of the original's device time
    calls: int = 0  # of its kernel, in one run of `use`
    speed: Speed | None = None  # with it against without it, both with those before it


class Left(Record):
    name: str
    share: float | None
    reason: str


class Accelerated(Record):
    format_version: Literal[1] = 1
    model: str  # its class
    device: Device
    versions: dict[str, str]
    replaced: tuple[Replaced, ...]
    left: tuple[Left, ...]
    speed: Speed | None  # None: nothing was replaced, or nothing was timed
    agreement: Agreement | None
