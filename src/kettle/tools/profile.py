"""`profile_kernel`. The model gets the hints in full, then as many figures as fit."""

from collections.abc import Iterator, Sequence

from pydantic import Field

from kettle.common.units import duration, figure, size
from kettle.records.analysis import Change, Counters, KernelTime, Profile
from kettle.records.job import Inspection
from kettle.records.roofline import Floor
from kettle.tools.arguments import KernelArguments
from kettle.tools.device import describe_floor, ridge
from kettle.tools.disassemble import describe_widths
from kettle.tools.phrases import METHODS, clip, describe_failure
from kettle.tools.profile_change import with_change
from kettle.tools.workbench import ToolResult, Workbench

MAX_CHARS = 2400  # the table adds a line of its own
MAX_NAME_CHARS = 80
MAX_KERNELS = 10
MAX_HINT_CHARS = 360

READINGS = {"faster": "faster", "slower": "slower", "cannot_tell": "cannot tell"}


class ProfileArguments(KernelArguments):
    reference: bool = Field(False, description="Profile the PyTorch reference; give no kernel.")

    def needs_kernel(self) -> bool:
        return not self.reference


async def profile_kernel(bench: Workbench, given: ProfileArguments) -> ToolResult:
    source = "" if given.reference else given.kernel_code
    measured = await bench.run_job(
        "profile", source, Profile, Inspection(of_reference=given.reference)
    )
    profile = with_change(measured, bench.outcomes)
    text = describe_profile(profile, hide_speedup=bench.hide_speedup)
    return ToolResult(profile.failure is None, text, profile)


def describe_profile(profile: Profile, *, hide_speedup: bool = False) -> str:
    if profile.failure:
        return describe_failure(profile.failure)
    if profile.of_reference and hide_speedup:
        return _describe_without_times(profile.kernels)
    head = [*_summary_lines(profile), *_hint_lines(profile)]
    tail = [] if profile.of_reference else ["The output was not checked."]
    if profile.counters_missing:
        tail.insert(0, f"No hardware counters: {profile.counters_missing}.")
    room = MAX_CHARS - _length([*head, *tail])
    return "\n".join([*head, *_kernel_lines(profile, room), *tail])


def _describe_without_times(kernels: Sequence[KernelTime]) -> str:
    """Rates, floors and savings would each give the time away."""
    total_us = sum(kernel.time_us for kernel in kernels) or 1
    lines = [
        f"- {kernel.time_us / total_us:.0%}, {_runs(kernel)}: {clip(kernel.name, MAX_NAME_CHARS)}"
        for kernel in kernels[:MAX_KERNELS]
    ]
    return "\n".join(["The reference's time is hidden in this run. Its largest parts:", *lines])


def _summary_lines(profile: Profile) -> Iterator[str]:
    if not (profile.time_us is not None and profile.method):
        return
    whose = " of the reference" if profile.of_reference else ""
    yield f"One call{whose}: {duration(profile.time_us)} ({METHODS[profile.method]})"
    if (floor := profile.floor) and profile.time_us:
        sol = floor.time_us / profile.time_us
        score = f"{sol:.2g}" if sol < 0.1 else f"{sol:.2f}"
        yield f"SOL score {score}: the floor is {describe_floor(floor)}"
        if profile.method == "wall_clock":
            rate, ceiling = floor.least_bytes / profile.time_us / 1000, floor.ceilings.dram_gb_s
            yield (
                f"Bandwidth: {figure(rate)} GB/s for the {size(floor.least_bytes)} that "
                f"the problem needs, against a measured {figure(ceiling)} GB/s from DRAM"
            )
    if profile.change:
        yield _describe_change(profile.change)


def _describe_change(change: Change) -> str:
    line = f"Since the last profile, at {duration(change.before_us)}: {READINGS[change.reading]}"
    moved = ", ".join(f"{m.figure} {_count(m.before)} to {_count(m.after)}" for m in change.moved)
    return f"{line}. Moved: {moved}" if moved else line


def _hint_lines(profile: Profile) -> Iterator[str]:
    for number, hint in enumerate(profile.hints, start=1):
        saving = f" (could save up to {duration(hint.saving_us)})" if hint.saving_us else ""
        line = f"Hint {number}{saving}: {hint.advice} Evidence: {hint.evidence}."
        yield clip(line, MAX_HINT_CHARS)


def _kernel_lines(profile: Profile, room: int) -> list[str]:
    kernels, lines = profile.kernels, []
    if profile.method == "wall_clock" and kernels:
        lines.append("Its parts, by their shares of a slower, watched call:")
    total_us = sum(kernel.time_us for kernel in kernels)
    for index, kernel in enumerate(kernels):
        rest = kernels[index:]
        summary = f"- {duration(sum(each.time_us for each in rest))} in {len(rest)} more"
        lines.append(_headline(kernel, total_us))
        if index == MAX_KERNELS or _length([*lines, summary]) > room:
            return [*lines[:-1], summary]
        # The slowest kernel may take all the room; the others leave some for those after them.
        allowed = room - len(summary) - (index > 0) * 130 * min(len(rest) - 1, 5)
        for detail in _detail_lines(kernel, profile.floor):
            if _length([*lines, detail]) + 3 <= allowed:
                lines.append(f"  {detail}")
    return lines


def _headline(kernel: KernelTime, total_us: float) -> str:
    share = f" ({kernel.time_us / total_us:.0%})" if total_us > 0 else ""
    bound = f", {kernel.bound}-bound" if kernel.bound else ""
    return (
        f"- {duration(kernel.time_us)}{share}, {'own' if kernel.own else 'library'}, "
        f"{_runs(kernel)}{bound}: {clip(kernel.name, MAX_NAME_CHARS)}"
    )


def _detail_lines(kernel: KernelTime, floor: Floor | None) -> Iterator[str]:
    if not (kernel.own or kernel.counters):
        return
    counters = kernel.counters or Counters()
    if launch := kernel.launch:
        yield (
            f"grid {_dimensions(launch.grid)}, block {_dimensions(launch.block)}, "
            f"{launch.registers} registers, {size(launch.shared_bytes)} shared"
        )
    if occupancy := kernel.occupancy:
        achieved = _percentages({"achieved": counters.achieved_occupancy})
        line = f"occupancy: {achieved and achieved + ', '}theoretical {occupancy.theoretical:.0%}"
        line += f" (limited by {occupancy.limited_by})" if occupancy.theoretical < 1 else ""
        if counters.eligible_warps is not None:
            line += f"; {counters.eligible_warps:.2f} eligible warps a cycle"
        yield line
    if kernel.counters:
        yield from _counter_lines(counters, floor)
    elif code := kernel.code:
        yield (
            f"code: loads {describe_widths(code.load_widths)}; {code.local_bytes} local bytes; "
            f"{code.tensor_instructions} tensor instructions"
        )


def _counter_lines(counters: Counters, floor: Floor | None) -> Iterator[str]:
    read, written = counters.dram_read_gb_s, counters.dram_write_gb_s
    if read is not None and written is not None:
        use = counters.dram_utilisation
        peak = "" if use is None else f", {use:.0%} of its peak"
        yield f"DRAM: reads {_count(read)} GB/s, writes {_count(written)} GB/s{peak}"
    if hits := _percentages({"L1": counters.l1_hit_rate, "L2": counters.l2_hit_rate}):
        busy = _percentages({"L1": counters.l1_utilisation, "L2": counters.l2_utilisation})
        yield f"cache hits: {hits}" + (f"; busy: {busy}" if busy else "")
    if pipes := _percentages(dict(counters.pipes)):
        yield f"pipes: {pipes}"
    excesses = {
        "load sectors": counters.global_loads,
        "store sectors": counters.global_stores,
        "shared passes (bank conflicts)": counters.shared_accesses,
    }
    if parts := [f"{name} {excess.ratio:.1f}×" for name, excess in excesses.items() if excess]:
        yield f"against the ideal: {', '.join(parts)}"
    if stalls := _percentages({stall.reason: stall.share for stall in counters.stalls}):
        yield f"stalls: {stalls}"
    if counters.arithmetic_intensity is not None and counters.tflops is not None:
        yield (
            f"{counters.tflops:.3g} TFLOP/s; {_count(counters.arithmetic_intensity)} FLOP a byte"
            + (f", against a ridge point of {figure(ridge(floor))}" if floor else "")
        )
    for hot in counters.hot_lines:
        if hot.share >= 0.01:
            yield f"line {hot.line}, {hot.share:.0%} of samples: {hot.text}"


def _percentages(shares: dict[str, float | None]) -> str:
    return ", ".join(f"{name} {share:.0%}" for name, share in shares.items() if share is not None)


def _count(value: float) -> str:
    return f"{value:.0f}" if value == round(value) else figure(value)


def _dimensions(sizes: tuple[int, int, int]) -> str:
    return "×".join(map(str, sizes)).removesuffix("×1").removesuffix("×1")


def _runs(kernel: KernelTime) -> str:
    return "ran once" if kernel.launches == 1 else f"ran {kernel.launches} times"


def _length(lines: Sequence[str]) -> int:
    return sum(len(line) + 1 for line in lines)
