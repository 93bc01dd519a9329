"""What a device can do at best, and so the least time that a problem can take on it."""

from typing import Literal

from kettle.records.base import Record
from kettle.records.job_record import Failure, JobRecord


class Ceilings(Record):
    """Measured with the judge's own timer. Bandwidths count bytes read and written."""

    dram_gb_s: float  # the better of a copy and a sum
    copy_gb_s: float | None = None
    l2_gb_s: float | None = None
    fp32_tflops: float
    tf32_tflops: float | None = None
    half_tflops: float | None = None
    launch_floor_us: float  # the time of a call that does next to nothing
    disturbed: bool = False  # by other work, so they may be too low, and score no kernel

    def raised_by(self, other: "Ceilings") -> "Ceilings":
        """The better of each figure. Noise only ever slows a benchmark down."""
        rates = {
            name: max(getattr(self, name) or 0, getattr(other, name) or 0) or None
            for name in Ceilings.model_fields
            if name.endswith(("_gb_s", "_tflops"))
        }
        rest = {
            "launch_floor_us": min(self.launch_floor_us, other.launch_floor_us),
            "disturbed": self.disturbed and other.disturbed,
        }
        return self.model_copy(update=rates | rest)


class Floor(Record):
    """The largest of bytes over bandwidth, operations over the peak, and the launch floor."""

    time_us: float
    binds: Literal["memory", "compute", "launch"]
    least_bytes: int
    bytes_declared: bool  # false: estimated as the inputs, weights and outputs, each moved once
    operations: int  # floating-point, in the reference's matrix products, convolutions, attention
    peak_tflops: float  # the one of the ceilings that this precision may use
    ceilings: Ceilings


class Roofline(JobRecord):
    kind: Literal["roofline"] = "roofline"
    failure: Failure | None = None
    ceilings: Ceilings | None = None
    floor: Floor | None = None  # of the job's problem
