"""The charts of an episode's measurements."""

from dataclasses import dataclass

from kettle.common import units
from kettle.records.analysis import Profile
from kettle.records.job_record import TimingMethod
from kettle.records.result import Result, Times, Timing
from kettle.records.roofline import Floor
from kettle.report.plots import Line, Mark, Plot, log_axis, percent
from kettle.runs.episode_log import EpisodeLog
from kettle.runs.turns import Attempt

BINS = 36


@dataclass(frozen=True)
class Histogram:
    counts: list[int]
    low_us: float
    high_us: float
    median_x: float
    beyond: int  # samples slower than high_us

    @property
    def path(self) -> str:
        """The bars, each one unit wide, in a box of height 100."""
        tallest = max(self.counts)
        heights = (max(2, 100 * count // tallest) if count else 0 for count in self.counts)
        return "".join(f"M{x} 100v-{up}h.84v{up}z" for x, up in enumerate(heights) if up)


@dataclass(frozen=True)
class Runtime:
    time_us: float
    method: TimingMethod | None
    interval: tuple[float, float] | None  # of the speedup; a profile has none


def histogram(times: Times) -> Histogram | None:
    samples = sorted(times.samples_us)
    if len(samples) < 2:
        return None
    # One stray sample would squeeze the rest into a single bar; such samples are counted instead.
    first, third = (samples[(len(samples) - 1) * quarter // 4] for quarter in (1, 3))
    fence = third + max(6 * (third - first), 0.05 * abs(third))
    shown = [sample for sample in samples if sample <= fence]
    low, high = shown[0], shown[-1]
    if low == high:
        low, high = low * 0.99, high * 1.01
    counts = [0] * BINS
    for sample in shown:
        counts[min(BINS - 1, int(percent(sample - low, high - low) * BINS / 100))] += 1
    median_x = percent(times.median_us - low, high - low)
    return Histogram(counts, low, high, median_x, len(samples) - len(shown))


def runtimes(episode: EpisodeLog) -> list[tuple[Attempt, Runtime | None, float | None]]:
    """Each attempt, its time, and its bar's length. Only the latest timing method gets bars."""
    found = [(attempt, _runtime(episode, attempt)) for attempt in episode.attempts.values()]
    known = [runtime for _, runtime in found if runtime]
    alike = [runtime for runtime in known if runtime.method == known[-1].method]
    slowest_us = max((runtime.time_us for runtime in alike), default=0)
    bars = {runtime: percent(runtime.time_us, slowest_us) for runtime in alike}
    return [
        (attempt, runtime, bars.get(runtime) if runtime else None) for attempt, runtime in found
    ]


def _runtime(episode: EpisodeLog, attempt: Attempt) -> Runtime | None:
    """Its last timing, or else its last profile."""
    final = episode.result if attempt is episode.submitted else None
    for outcome in (final, *(step.outcome for step in reversed(attempt.steps))):
        if isinstance(outcome, Result) and (timing := outcome.timing) and (gain := outcome.gain):
            return Runtime(outcome.medians_us[0], timing.method, gain.speedup_ci)
    for step in reversed(attempt.steps):
        if (profile := step.profile) and profile.time_us is not None:
            return Runtime(profile.time_us, profile.method, None)
    return None


def roofline(floor: Floor, timing: Timing | None, profile: Profile | None) -> Plot | None:
    """Arithmetic against intensity; or bandwidth against size, if no arithmetic is counted."""
    calls = {name: time_us for name, time_us in _calls(timing, profile) if time_us > 0}
    ceilings = floor.ceilings
    if not calls or min(floor.least_bytes, ceilings.dram_gb_s, floor.peak_tflops) <= 0:
        return None
    if floor.operations > 0 and floor.binds != "launch":
        x, work, unit = floor.operations / floor.least_bytes, floor.operations / 1e6, "TFLOP/s"
        roof, ridge = floor.peak_tflops, 1000 * floor.peak_tflops / ceilings.dram_gb_s
        across = log_axis("Operations for each byte", (x / 2, x * 2, ridge / 4, ridge * 4), _plain)
    else:
        x, work, unit = floor.least_bytes, floor.least_bytes / 1e3, "GB/s"
        roof = ceilings.dram_gb_s
        ridge = max(1.0, 1000 * roof * ceilings.launch_floor_us)
        across = log_axis("Bytes that must move", (x / 2, x * 2, ridge / 4, ridge * 4), _bytes)
    marks = [
        Mark(name, x, work / time_us, series, units.amount(work / time_us, unit))
        for series, (name, time_us) in enumerate(calls.items())
    ]
    corners = [(across.low, roof * across.low / ridge), (ridge, roof), (across.high, roof)]
    up = log_axis(unit, [corners[0][1], roof, *(mark.y for mark in marks)], _plain)
    ground = [(across.high, up.low), (across.low, up.low)]
    return Plot(across, up, [Line("reachable", [*corners, *ground]), Line("roof", corners)], marks)


def _calls(timing: Timing | None, profile: Profile | None) -> list[tuple[str, float]]:
    if timing:
        return [(name, times.median_us) for name, times in timed_sides(timing)]
    return [("Profiled", profile.time_us)] if profile and profile.time_us else []


def timed_sides(timing: Timing) -> list[tuple[str, Times]]:
    return [
        ("Solution", timing.solution),
        ("Eager PyTorch", timing.reference),
        *((row.label, other.times) for row, other in timing.others.items()),
    ]


def _plain(value: float) -> str:
    return f"{value:,.0f}" if 1 <= value < 1e6 else f"{value:g}"


def _bytes(value: float) -> str:
    power = sum(value >= 1000**step for step in range(1, 5))
    return f"{value / 1000**power:g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
