"""Another benchmark's own pass rule and score, which stand beside kettle's verdict."""

from typing import Literal

from pydantic import Field

from kettle.records.base import Record


class PassRule(Record):
    """An element matches within atol + rtol × its size. NaN and infinity fail."""

    atol: float = 0.01
    rtol: float = 0.01
    by_dtype: dict[str, tuple[float, float]] = Field(default_factory=dict)  # atol and rtol
    size_of: Literal["reference", "solution"] = "reference"
    either: bool = False  # within atol or within rtol, and not their sum
    matched_ratio: float = 1
    error_cap: float | None = None
    allow_negative_inf: bool = False  # where the reference has it too
    refuses_zeros: bool = False  # an output of nothing else, unless the reference's is
    any_dtype: bool = False  # an output need not have the reference's type
    broadcasts: bool = False  # so an output may have more or fewer leading axes of size 1
    forbidden: tuple[str, ...] = ()  # in the solution's text
    by_checker: bool = False  # the problem's own code decides, in place of the above


class RuleCheck(Record):
    """On one workload. The errors are against the reference at its own precision."""

    passed: bool
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    has_nan: bool = False
    has_inf: bool = False


class FormatVerdict(Record):
    benchmark: str
    passed: bool | None  # None: it could not be told
    workloads: dict[str, RuleCheck] = Field(default_factory=dict)  # up to the first that fails
    score: float | None = None
    score_name: str | None = None
