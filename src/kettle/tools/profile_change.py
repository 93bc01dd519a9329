"""Whether a profile is faster or slower than the last, and which figures moved."""

from collections.abc import Sequence
from typing import Literal

from kettle.records.analysis import Change, KernelTime, Moved, Profile
from kettle.records.result import Outcome

# Two profiles come from different workers at different moments, so they differ by more than the
# interval of either. Each is widened by this share, and by a tick of the device's clock.
_GPU_DRIFT, _CPU_DRIFT = 0.02, 0.1
_TICK_US = 0.032
_MOVED_FACTOR, _MOVED_PERCENT = 1.2, 10
_MOST_MOVED = 4


def with_change(profile: Profile, earlier: Sequence[Outcome]) -> Profile:
    comparable = [each for each in earlier if isinstance(each, Profile) and _is_comparable(each)]
    if not comparable or not _is_comparable(profile):
        return profile
    last = comparable[-1]
    change = Change(
        reading=_reading(last, profile), before_us=last.time_us or 0, moved=_moved(last, profile)
    )
    return profile.model_copy(update={"change": change})


def _is_comparable(profile: Profile) -> bool:
    return profile.time_ci_us is not None and not profile.of_reference


def _reading(last: Profile, profile: Profile) -> Literal["faster", "slower", "cannot_tell"]:
    (low_before, high_before), (low, high) = _widened(last), _widened(profile)
    return "faster" if high < low_before else "slower" if low > high_before else "cannot_tell"


def _widened(profile: Profile) -> tuple[float, float]:
    assert profile.time_ci_us is not None
    low, high = profile.time_ci_us
    drift = _GPU_DRIFT if profile.method == "cupti_held" else _CPU_DRIFT
    return low * (1 - drift) - _TICK_US, high * (1 + drift) + _TICK_US


def _moved(last: Profile, profile: Profile) -> tuple[Moved, ...]:
    before, after = _figures(last), _figures(profile)
    moved = []
    for figure in (figure for figure in before if figure in after):
        low, high = sorted((before[figure], after[figure]))
        if high - low >= _MOVED_PERCENT if figure.endswith("%") else high > _MOVED_FACTOR * low:
            moved.append(Moved(figure=figure, before=before[figure], after=after[figure]))
    return tuple(moved[:_MOST_MOVED])


def _figures(profile: Profile) -> dict[str, float]:
    """Causes come before effects."""
    found: dict[str, float | None] = {"launches": sum(k.launches for k in profile.kernels)}
    for slowest in profile.kernels[:1]:
        found |= _figures_of_kernel(slowest)
    return {figure: value for figure, value in found.items() if value is not None}


def _figures_of_kernel(kernel: KernelTime) -> dict[str, float | None]:
    found: dict[str, float | None] = {}
    if counters := kernel.counters:
        excesses = {
            "load sectors over ideal": counters.global_loads,
            "store sectors over ideal": counters.global_stores,
            "shared passes over ideal": counters.shared_accesses,
        }
        shares = {
            "local traffic": counters.local_share,
            "DRAM use": counters.dram_utilisation,
            "tensor pipe": counters.pipes.get("tensor"),
            "compute use": counters.compute_utilisation,
            "achieved occupancy": counters.achieved_occupancy,
            "L2 hits": counters.l2_hit_rate,
            "L1 hits": counters.l1_hit_rate,
        }
        found |= {name: excess.ratio for name, excess in excesses.items() if excess}
        found |= {f"{name} %": 100 * share for name, share in shares.items() if share is not None}
    if launch := kernel.launch:
        found |= {"blocks": launch.blocks, "registers": launch.registers}
    return found
