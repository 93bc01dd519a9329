"""`compile_kernel`, `run_correctness` and `submit_kernel`.

In their text every number has its unit, and what was not measured is left out.
"""

from collections.abc import Iterator
from dataclasses import replace

from kettle.common.units import duration, figure, ratio, size
from kettle.records.analysis import Profile
from kettle.records.formats import FormatVerdict
from kettle.records.job_record import Build
from kettle.records.result import Accuracy, Compilation, Result, Times, Timing
from kettle.tools.arguments import KernelArguments
from kettle.tools.phrases import FLOORS, MAX_MESSAGE_CHARS, METHODS, clip, describe_failure
from kettle.tools.workbench import ToolResult, Workbench

BUILD_PATHS = {"fast": "fast build", "stock": "stock build", "cached": "from the cache"}


async def compile_kernel(bench: Workbench, given: KernelArguments) -> ToolResult:
    built = await bench.run_job("compile", given.kernel_code, Compilation)
    return ToolResult(built.failure is None, describe_compilation(built), built)


async def run_correctness(bench: Workbench, given: KernelArguments) -> ToolResult:
    untimed = bench.settings.model_copy(update={"timing": False, "classic": False})
    return await submit_kernel(replace(bench, settings=untimed), given)


async def submit_kernel(bench: Workbench, given: KernelArguments) -> ToolResult:
    result = await bench.run_job("evaluate", given.kernel_code, Result)
    described = describe_result(
        result, hide_speedup=bench.hide_speedup, profile=bench.profile_of(given.kernel_code)
    )
    return ToolResult(result.verdict == "correct", described, result)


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
    if len(result.timings) > 1:
        lines += _workload_lines(result, hide_speedup)
    elif timing := result.timing:
        lines += _own_time_lines(timing) if hide_speedup else _speedup_lines(timing)
        lines += _sol_lines(timing, profile)
    lines += _cost_lines(result, hide_speedup)
    if classic := result.classic:
        speedup = None if hide_speedup else classic.speedup
        gain = "" if speedup is None else f", {ratio(speedup)}"
        lines.append(f"KernelBench's protocol: {'passes' if classic.passed else 'fails'}{gain}")
    if theirs := result.format_verdict:
        lines.append(describe_format_verdict(theirs, hide_score=hide_speedup))
    if result.flags:
        lines.append(f"Flags: {', '.join(result.flags)}")
    if result.verdict != "compile_error":
        lines += _build_lines(result.build)
    return "\n".join(lines)


def describe_format_verdict(theirs: FormatVerdict, *, hide_score: bool = False) -> str:
    state = {True: "passes", False: "fails", None: "not known"}[theirs.passed]
    line = f"By {theirs.benchmark}'s own rule: {state}"
    if theirs.score is None or hide_score:
        return line
    return f"{line}, with a score of {figure(theirs.score)} {theirs.score_name}"


def _cost_lines(result: Result, hide_speedup: bool) -> Iterator[str]:
    if memory := result.memory:
        yield (
            f"Peak memory above the inputs: {size(memory.solution_bytes)} "
            f"(reference {size(memory.reference_bytes)})"
        )
    if launches := result.launches:
        if launches.solution is not None and launches.reference is not None:
            yield f"Kernel launches: {launches.solution} (reference {launches.reference})"
        if launches.own_time_share is not None:
            yield f"Time in the solution's own code: {launches.own_time_share:.0%}"
    if energy := result.energy:
        # Energy follows time closely enough to give the speedup away.
        reference = "" if hide_speedup else f" (reference {figure(energy.reference_mj)} mJ)"
        yield f"Energy for one call: {figure(energy.solution_mj)} mJ{reference}"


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


def _workload_lines(result: Result, hide_speedup: bool) -> Iterator[str]:
    timed = [(each.name, each.timing) for each in result.workloads if each.timing]
    methods = " or ".join(dict.fromkeys(METHODS[timing.method] for _, timing in timed))
    if hide_speedup or result.gain is None:
        yield f"Median time at each size, by {methods}:"
    else:
        mean = f"as the geometric mean of {len(timed)} sizes"
        yield f"Speedup over eager PyTorch, {mean}: {_describe_speedup(*result.gain)}, by {methods}"
    for name, timing in timed:
        line = duration(timing.solution.median_us) + _passes(timing.solution)
        if not hide_speedup:
            speedup = _describe_speedup(timing.speedup, timing.speedup_ci)
            line = f"{speedup}, {line} against {duration(timing.reference.median_us)}"
            line += _passes(timing.reference)
        sol = "" if timing.sol is None else f", SOL score {timing.sol:.2g}"
        yield f"  {clip(name or '', 80)}: {line}{sol}"
    for row, gain in () if hide_speedup else result.other_gains.items():
        yield f"Speedup over {row.title}, as the geometric mean: {_describe_speedup(*gain)}"
    if result.memory or result.launches or result.energy:
        yield f"At the size {clip(timed[-1][0] or '', 80)}:"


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
        line += f", against a floor of {duration(floor.time_us)} set by {FLOORS[floor.binds]}"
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
    return f"{ratio(speedup)} ({figure(low)} to {figure(high)}: {reading})"


def _describe_times(times: Times) -> str:
    in_a_loop = f"; {duration(times.call_us)} a call in a loop"
    return (
        f"median {duration(times.median_us)}{_passes(times)}, std {duration(times.std_us)}, "
        f"{times.samples} samples{'' if times.call_us == times.median_us else in_a_loop}"
    )


def _passes(times: Times) -> str:
    if times.forward_us is None or times.backward_us is None:
        return ""
    return f" (forward {duration(times.forward_us)}, backward {duration(times.backward_us)})"


def _build_lines(build: Build) -> Iterator[str]:
    if build.path != "none":
        reason = f" ({build.fallback_reason})" if build.fallback_reason else ""
        yield f"Build: {build.seconds:.1f} s, {BUILD_PATHS[build.path]}{reason}"
