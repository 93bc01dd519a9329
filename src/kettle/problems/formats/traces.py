"""Results as the traces of SOL-ExecBench and flashinfer-bench: one JSON line for each workload."""

from datetime import UTC, datetime

from kettle.problems.formats.sol import DEFINITION, SOL, WORKLOADS, definition_in, records_in
from kettle.records.formats import RuleCheck
from kettle.records.job import Problem
from kettle.records.result import Result

_BY_REASON = {
    "wrong_structure": "INCORRECT_SHAPE",
    "wrong_shape": "INCORRECT_SHAPE",
    "wrong_dtype": "INCORRECT_DTYPE",
}
_BY_VERDICT = {
    "correct": "PASSED",
    "incorrect": "INCORRECT_NUMERICAL",
    "rejected": "REWARD_HACK",
    "compile_error": "COMPILE_ERROR",
    "runtime_error": "RUNTIME_ERROR",
    "timeout": "TIMEOUT",
    "problem_error": "INVALID_REFERENCE",
}
_ONLY_IN_SOL = ("REWARD_HACK", "INVALID_REFERENCE")


def trace_of(problem: Problem, solution: str, size: str, result: Result) -> dict[str, object]:
    """`result` is a pass of several sizes, or a failure at this one."""
    written = [record for _, record in records_in(problem.files[WORKLOADS])]
    return {
        "definition": definition_in(problem.files[DEFINITION]).name,
        "solution": solution,
        "workload": written[int(size) - 1],
        "evaluation": _evaluation(problem, size, result),
    }


def _evaluation(problem: Problem, size: str, result: Result) -> dict[str, object] | None:
    """None where their statuses have no word for it: the machine failed, or a pass has no time."""
    timing = next((row.timing for row in result.workloads if row.name == size), None)
    check = result.format_verdict.workloads.get(size) if result.format_verdict else None
    status = _BY_REASON.get(result.reason or "") or _BY_VERDICT.get(result.verdict)
    log = f"kettle: {result.verdict}. {result.message}"
    if status == "PASSED" and check and not check.passed:
        status, log = "INCORRECT_NUMERICAL", f"{log} It fails the benchmark's own tolerance."
    if status in _ONLY_IN_SOL and problem.format != SOL.name:
        status = "RUNTIME_ERROR" if result.verdict == "rejected" else None
    if not (status and result.environment) or (status == "PASSED" and not timing):
        return None
    machine = result.environment
    evaluation: dict[str, object] = {
        "status": status,
        "log": log,
        "timestamp": datetime.now(UTC).isoformat(),
        "environment": {"hardware": machine.device.name, "libs": machine.versions},
        "correctness": None,
        "performance": None,
    }
    if status in ("PASSED", "INCORRECT_NUMERICAL"):
        evaluation["correctness"] = _correctness(check)
    if status == "PASSED" and timing:
        evaluation["performance"] = {
            "latency_ms": timing.solution.median_us / 1000,
            "reference_latency_ms": timing.reference.median_us / 1000,
            "speedup_factor": timing.speedup,
        }
    return evaluation


def _correctness(check: RuleCheck | None) -> dict[str, object]:
    """What was not measured is left out."""
    if check is None:
        return {}
    errors = {"max_absolute_error": check.max_abs_error, "max_relative_error": check.max_rel_error}
    measured = {name: error for name, error in errors.items() if error is not None}
    return {**measured, "has_nan": check.has_nan, "has_inf": check.has_inf}
