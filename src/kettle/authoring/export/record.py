"""verified.json: what was checked of an exported module, and on what."""

from typing import Literal

from kettle.records.base import Record
from kettle.records.device import Device
from kettle.records.events import Timestamped
from kettle.records.job import Precision
from kettle.records.job_record import TimingMethod
from kettle.records.result import Accuracy


class Speed(Record):
    """Against eager PyTorch, at the last size."""

    method: TimingMethod
    speedup: float
    speedup_ci: tuple[float, float]
    call_us: float
    original_call_us: float


class Verified(Timestamped):
    format_version: Literal[1] = 1
    problem: str
    episode_id: str
    model: str
    module: str  # its file's name
    module_sha256: str
    backend: str | None
    forward_only: Literal[True] = True
    mode: Literal["eval", "as_constructed"]
    loads_weights: Literal["at_any_time", "before_first_call"]
    inputs: tuple[tuple[str, ...], ...]
    sizes: tuple[str, ...]
    precision: Precision
    world_size: int
    device: Device
    versions: dict[str, str]
    accuracy: Accuracy | None
    speed: Speed | None  # None: Triton's interpreter is not timed
    flags: tuple[str, ...]
    warnings: tuple[str, ...]
