"""What a problem's inputs really are, which its source leaves to be worked out."""

from typing import Literal

from kettle.records.base import Record
from kettle.records.job_record import Failure, JobRecord
from kettle.records.roofline import Floor


class DescribedWorkload(Record):
    name: str | None  # None: the problem as it is written
    inputs: tuple[str, ...]  # of one draw, such as "inputs[0]: float32[4, 8], strides [1, 4]"
    floor: Floor | None


class Description(JobRecord):
    kind: Literal["description"] = "description"
    failure: Failure | None = None
    workloads: tuple[DescribedWorkload, ...] = ()
    # Of a job with a solution: the problem's first input and the solution's answer, both text.
    exchange: tuple[str, str] | None = None
