"""At most three things to try, by the time that each could save."""

import re
from collections.abc import Iterator

from kettle.judge.tasks.profile import kernel_hints
from kettle.records.analysis import Hint, KernelTime, Profile
from kettle.records.device import GpuSpecs
from kettle.records.roofline import Floor

_MOST_HINTS = 3
_WORTH_SAYING = 0.05  # of the call's time
_AT_THE_ROOF = 0.85
_AT_THE_LAUNCH_FLOOR = 0.5  # any real kernel also waits for memory once or twice
_BEYOND_AN_ESTIMATE = 1.15
_EXTRA_TRAFFIC = 1.5
_TENSOR_ADVANTAGE = 1.5
_LONGEST_NAME = 40


def hints_for(profile: Profile, gpu: GpuSpecs | None, passes: int = 1) -> tuple[Hint, ...]:
    """No kernel can do the work of two `passes`, forward and backward."""
    time_us, floor = profile.time_us, profile.floor
    if not time_us or not profile.kernels:
        return ()
    if floor and floor.time_us > _BEYOND_AN_ESTIMATE * time_us:
        floor = None  # it does less than the estimate assumed, which so says nothing about it
    if floor and (finished := _nothing_left(profile, time_us, floor)):
        return (finished,)
    found: list[Hint] = []
    if floor:
        found += _fusion(profile, time_us, floor, passes, on_gpu=gpu is not None)
    if gpu:
        found += _host_waits(profile, time_us)
        found += _of_own_kernels(profile, floor, gpu)
    gap_us = time_us - (_reachable_us(floor) if floor else 0)
    sized = [
        hint.model_copy(update={"saving_us": min(hint.saving_us, gap_us)})
        for hint in sorted(found, key=lambda hint: -(hint.saving_us or 0))
        if hint.saving_us is not None and min(hint.saving_us, gap_us) >= _WORTH_SAYING * time_us
    ]
    return (*sized, *(hint for hint in found if hint.saving_us is None))[:_MOST_HINTS]


def short_name(name: str) -> str:
    """A demangled name without its result type, namespaces and arguments."""
    name = re.sub(r"\(anonymous namespace\)|<unnamed>", "", name)
    return re.split(r"::| ", re.split(r"[<(]", name)[0].strip())[-1][:_LONGEST_NAME]


def _reachable_us(floor: Floor) -> float:
    """The floor is the largest of three costs, but the launch comes on top of the other two."""
    return floor.time_us + (0 if floor.binds == "launch" else floor.ceilings.launch_floor_us)


def _nothing_left(profile: Profile, time_us: float, floor: Floor) -> Hint | None:
    sol = floor.time_us / time_us
    if floor.binds != "launch":
        if _reachable_us(floor) < _AT_THE_ROOF * time_us:
            return None
        advice = f"It is {floor.binds}-bound and at the roof: there is nothing left to gain."
        return Hint(code="at_roof", advice=advice, evidence=f"its SOL score is {sol:.2f}")
    if sol < _AT_THE_LAUNCH_FLOOR or _launches(profile) > 1:
        return None
    return Hint(
        code="at_launch_floor",
        advice="It is launch-bound: there is nothing left to gain at this size.",
        evidence=f"one launch, with a SOL score of {sol:.2f} against one that does next to nothing",
    )


def _fusion(
    profile: Profile, time_us: float, floor: Floor, passes: int, *, on_gpu: bool
) -> Iterator[Hint]:
    launches, kernels = _launches(profile), profile.kernels
    if launches <= passes:
        return
    tiny = [kernel for kernel in kernels if kernel.bound == "launch"]
    count = sum(kernel.launches for kernel in tiny)
    if count > passes:
        gaps_us = _gaps_us(profile, time_us) if profile.method == "cupti_held" else 0
        yield Hint(
            code="many_launches",
            advice="Do the work in one launch: fuse kernels, and move host loops into the grid.",
            evidence=f"{count} of its {launches} launches do little but start and stop",
            saving_us=(sum(kernel.time_us for kernel in tiny) + gaps_us) * (1 - passes / count),
        )
    if len(large := [kernel for kernel in kernels if kernel.bound != "launch"]) > passes:
        parts = "kernels" if on_gpu else "operators and functions"
        library_us = sum(kernel.time_us for kernel in large if not kernel.own)
        yield Hint(
            code="unfused",
            advice=f"Fuse the {parts}, so that what passes between them is never stored.",
            evidence=f"{len(large)} {parts} run in turn, and library code takes "
            f"{library_us / max(time_us, library_us):.0%} of the call",
            saving_us=sum(kernel.time_us for kernel in large[passes:]),
        )


def _host_waits(profile: Profile, time_us: float) -> Iterator[Hint]:
    if profile.method == "cupti_unheld" and not profile.of_reference:
        idle_us = _gaps_us(profile, time_us)
        yield Hint(
            code="host_waits",
            advice="Do not wait for the device inside a call, as .item() and .cpu() do.",
            evidence=f"the device is idle for {idle_us / time_us:.0%} of the call",
            saving_us=idle_us,
        )


def _of_own_kernels(profile: Profile, floor: Floor | None, gpu: GpuSpecs) -> Iterator[Hint]:
    for kernel in profile.kernels:
        if not kernel.own or kernel.bound == "launch":
            continue
        found = list(kernel_hints.flaws(kernel, gpu))
        if floor and kernel is profile.kernels[0]:
            found[:0] = _no_tensor_cores(profile, floor)
            found += [] if _explain(found, kernel) else _extra_traffic(kernel, floor)
        found += [] if _explain(found, kernel) else kernel_hints.symptoms(kernel)
        for hint in found:
            whose = f"in {short_name(kernel.name)}, " if len(profile.kernels) > 1 else ""
            yield hint.model_copy(update={"evidence": whose + hint.evidence})


def _explain(causes: list[Hint], kernel: KernelTime) -> bool:
    """If so, whatever else looks wrong is likely to be their effect."""
    return any((cause.saving_us or 0) >= kernel.time_us / 2 for cause in causes)


def _no_tensor_cores(profile: Profile, floor: Floor) -> Iterator[Hint]:
    """Only where the precision allows them, and where the plain units could not keep up."""
    plain_tflops = floor.ceilings.fp32_tflops
    if floor.operations / plain_tflops / 1e6 < _TENSOR_ADVANTAGE * floor.time_us:
        return
    slowest = profile.kernels[0]
    # A kernel that is faster than the floor cannot be the one that does the products.
    able = [kernel for kernel in profile.kernels if kernel.time_us >= floor.time_us]
    if able and all(map(_shuns_tensor_cores, able)):
        yield Hint(
            code="no_tensor_cores",
            advice="Do the matrix products on tensor cores: wmma or mma.sync, or tl.dot in Triton.",
            evidence=f"it runs no tensor instruction; they reach {floor.peak_tflops:.0f} TFLOP/s "
            f"at this precision, and plain arithmetic {plain_tflops:.0f}",
            saving_us=slowest.time_us - floor.time_us,
        )


def _shuns_tensor_cores(kernel: KernelTime) -> bool:
    # The code is the surer witness: Hopper also moves constants through the tensor pipe.
    if kernel.code:
        return kernel.code.tensor_instructions == 0
    return kernel.counters is not None and kernel.counters.pipes.get("tensor") == 0


def _extra_traffic(kernel: KernelTime, floor: Floor) -> Iterator[Hint]:
    moved = kernel.counters.dram_bytes if kernel.counters else None
    if moved and floor.least_bytes and moved >= _EXTRA_TRAFFIC * floor.least_bytes:
        extra_us = (moved - floor.least_bytes) / floor.ceilings.dram_gb_s / 1000
        if extra_us >= kernel.time_us / 4:
            yield Hint(
                code="extra_traffic",
                advice="Read each input once: make one pass, and keep what is needed again in "
                "registers or shared memory.",
                evidence=f"DRAM moves {moved / floor.least_bytes:.1f}× the bytes that the "
                "problem needs",
                saving_us=extra_us,
            )


def _launches(profile: Profile) -> int:
    return sum(kernel.launches for kernel in profile.kernels)


def _gaps_us(profile: Profile, time_us: float) -> float:
    return max(time_us - sum(kernel.time_us for kernel in profile.kernels), 0)
