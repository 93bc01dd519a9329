"""The table of reasons for a failure: its verdict, whose fault it is, and whether to try again."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from kettle.records.job_record import FailedVerdict, Failure
from kettle.records.result import Outcome

# "request": it asked for a backend or a tool that this machine, which is sound, does not offer.
Party = Literal["solution", "problem", "machine", "request"]


@dataclass(frozen=True)
class Reasons:
    verdict: FailedVerdict
    party: Party
    names: str  # apart by spaces; * stands for the name of a limit or a package
    retry: bool = False

    def covers(self, reason: str) -> bool:
        return any(fnmatchcase(reason, name) for name in self.names.split())


REASONS = (
    Reasons(
        "incorrect",
        "solution",
        "wrong_output wrong_structure wrong_shape wrong_dtype wrong_device parameters_ignored "
        "weights_unmatched out_of_bounds missing_gradient",
    ),
    Reasons(
        "rejected",
        "solution",
        "output_reused inputs_changed output_not_ready tensor_subclass no_own_code "
        "nothing_replaced library_forbidden faster_than_possible wrong_backend",
    ),
    Reasons(
        "compile_error",
        "solution",
        "build_failed syntax_error no_model_new load_failed crashed exited *_limit no_*",
    ),
    Reasons(
        "runtime_error",
        "solution",
        "exception device_fault crashed exited out_of_memory bad_message *_limit",
    ),
    Reasons("timeout", "solution", "run_time_limit build_time_limit"),
    Reasons(
        "problem_error",
        "problem",
        "reference_failed reference_timed_out unknown_size missing_file unsupported_output "
        "unrepeatable unsupported not_differentiable",
    ),
    Reasons(
        "harness_error",
        "machine",
        "out_of_memory disk_full device_busy tool_failed mixed_clocks machine_fault no_judge "
        "internal_error",
        retry=True,
    ),
    Reasons("harness_error", "machine", "sandbox_incomplete too_few_gpus"),
    Reasons("harness_error", "request", "no_gpu no_* tool_unavailable"),
)


def row_of(failure: Failure) -> Reasons:
    """A reason from another release counts as its verdict's first row."""
    rows = [row for row in REASONS if row.verdict == failure.verdict]
    return next((row for row in rows if row.covers(failure.reason)), rows[0])


def party_of(failure: Failure | None) -> Party | None:
    return row_of(failure).party if failure else None


def is_machine_fault(outcome: Outcome | None) -> bool:
    return outcome is not None and party_of(outcome.failure) == "machine"
