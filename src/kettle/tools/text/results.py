"""Records as short text. Every number has its unit, and what was not measured is left out."""

from collections.abc import Iterator, Sequence

from kettle.records.analysis import Profile
from kettle.records.job_record import Build
from kettle.records.result import Accuracy, Compilation, Result, Times, Timing
from kettle.tools.static_check import Finding
from kettle.tools.text.phrases import (
    MAX_MESSAGE_CHARS,
    METHODS,
    clip,
    describe_failure,
    figures,
    format_bytes,
    format_speedup,
    format_time,
)

MAX_FINDINGS = 20

BUILD_PATHS = {"fast": "fast build", "stock": "stock build", "cached": "from the cache"}
FLOORS = {
    "memory": "memory bandwidth",
    "compute": "the peak arithmetic rate",
    "launch": "the cost of a launch",
}


def describe_findings(findings: Sequence[Finding]) -> str:
    if not findings:
        return "No findings. This check only advises: the verdict comes from running the code."
    errors_first = sorted(findings, key=lambda finding: finding.severity != "error")
    lines = [
        ("" if finding.line is None else f"line {finding.line}: ")
        + f"{finding.severity} ({finding.code}): {clip(finding.message, MAX_MESSAGE_CHARS // 10)}"
        for finding in errors_first[:MAX_FINDINGS]
    ]
    if len(findings) > MAX_FINDINGS:
        lines.append(f"... and {len(findings) - MAX_FINDINGS} more")
    return "\n".join(lines)


def describe_compilation(compilation: Compilation) -> str:
    if compilation.failure:
        return describe_failure(compilation.failure)
    headline = "It builds and gets through one call. Its output was not checked."
    return "\n".join([headline, *_build_lines(compilation.build)])


def describe_result(
    result: Result, *, hide_speedup: bool = False, profile: Profile | None = None
) -> str:
    """`profile` is an earlier one of the same kernel."""
    failure = result.failure
    passed = f"correct: {clip(result.message, MAX_MESSAGE_CHARS)}"
    lines = [describe_failure(failure) if failure else passed]
    if result.accuracy and result.accuracy.trials_run:
        lines.append(_describe_accuracy(result.accuracy))
    if timing := result.timing:
        lines += _own_time_lines(timing) if hide_speedup else _speedup_lines(timing)
        lines += _sol_lines(timing, profile)
    lines += _cost_lines(result, hide_speedup)
    if classic := result.classic:
        speedup = None if hide_speedup else classic.speedup
        figure = "" if speedup is None else f", {format_speedup(speedup)}"
        lines.append(f"KernelBench's protocol: {'passes' if classic.passed else 'fails'}{figure}")
    if result.flags:
        lines.append(f"Flags: {', '.join(result.flags)}")
    if result.verdict != "compile_error":
        lines += _build_lines(result.build)
    return "\n".join(lines)


def _cost_lines(result: Result, hide_speedup: bool) -> Iterator[str]:
    if memory := result.memory:
        yield (
            f"Peak memory above the inputs: {format_bytes(memory.solution_bytes)} "
            f"(reference {format_bytes(memory.reference_bytes)})"
        )
    if launches := result.launches:
        if launches.solution is not None and launches.reference is not None:
            yield f"Kernel launches: {launches.solution} (reference {launches.reference})"
        if launches.own_time_share is not None:
            yield f"Time in the solution's own code: {launches.own_time_share:.0%}"
    if energy := result.energy:
        # Energy follows time closely enough to give the speedup away.
        reference = "" if hide_speedup else f" (reference {figures(energy.reference_mj)} mJ)"
        yield f"Energy for one call: {figures(energy.solution_mj)} mJ{reference}"


def _describe_accuracy(accuracy: Accuracy) -> str:
    errors = {
        "max absolute error": accuracy.max_abs_error,
        "mean absolute": accuracy.mean_abs_error,
        "max relative": accuracy.max_rel_error,
        "the reference's own max relative": accuracy.reference_max_rel_error,
    }
    parts = [f"{accuracy.trials_passed} of {accuracy.trials_run} trials passed"]
    parts += [f"{name} {value:.2g}" for name, value in errors.items() if value is not None]
    if accuracy.non_finite_mismatches:
        parts.append(f"{accuracy.non_finite_mismatches} elements differ in NaN or infinity")
    if accuracy.forgiven_elements:
        parts.append(f"{accuracy.forgiven_elements} sensitive elements forgiven")
    return f"Accuracy: {'; '.join(parts)}"


def _own_time_lines(timing: Timing) -> Iterator[str]:
    yield f"Time, by {METHODS[timing.method]}: {_describe_times(timing.solution)}"


def _speedup_lines(timing: Timing) -> Iterator[str]:
    speedup = _describe_speedup(timing.speedup, timing.speedup_ci)
    yield f"Speedup over eager PyTorch: {speedup}, by {METHODS[timing.method]}"
    yield f"  solution:  {_describe_times(timing.solution)}"
    yield f"  reference: {_describe_times(timing.reference)}"
    for row, baseline in timing.others.items():
        speedup = _describe_speedup(baseline.speedup, baseline.speedup_ci)
        yield f"Speedup over {row.title}: {speedup}"
        yield f"  {row.field + ':':<10} {_describe_times(baseline.times)}"


def _sol_lines(timing: Timing, profile: Profile | None) -> Iterator[str]:
    if timing.sol is None:
        return
    line = f"SOL score: {timing.sol:.2g}" if timing.sol < 0.1 else f"SOL score: {timing.sol:.2f}"
    if floor := timing.floor:
        line += f", against a floor of {format_time(floor.time_us)} set by {FLOORS[floor.binds]}"
    yield line
    # Shares of different kernels do not add up, so the slowest speaks for the call.
    kernels = profile.kernels if profile else ()
    if kernels and (counters := kernels[0].counters):
        shares = {"DRAM": counters.dram_utilisation, "compute": counters.compute_utilisation}
        if parts := [f"{name} {share:.0%}" for name, share in shares.items() if share is not None]:
            whose = " of the slowest kernel" if len(kernels) > 1 else ""
            yield f"Hardware utilisation{whose}, from the profile: {', '.join(parts)}"


def _describe_speedup(speedup: float, interval: tuple[float, float]) -> str:
    low, high = interval
    reading = "faster" if low > 1 else "slower" if high < 1 else "cannot tell which is faster"
    return f"{format_speedup(speedup)} ({figures(low)} to {figures(high)}: {reading})"


def _describe_times(times: Times) -> str:
    return (
        f"median {format_time(times.median_us)}, std {format_time(times.std_us)}, "
        f"{times.samples} samples; {format_time(times.call_us)} a call in a loop"
    )


def _build_lines(build: Build) -> Iterator[str]:
    if build.path != "none":
        reason = f" ({build.fallback_reason})" if build.fallback_reason else ""
        yield f"Build: {build.seconds:.1f} s, {BUILD_PATHS[build.path]}{reason}"
