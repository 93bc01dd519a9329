"""Where an episode's time went, as lanes of spans."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from kettle.records.events import EpisodeEnded, Event, ModelReplied, ProviderFailed, ToolFinished
from kettle.records.job_record import JobRecord
from kettle.report.plots import percent
from kettle.runs.episode_log import EpisodeLog

LANES = ("model", "queue", "build", "device", "other")
_TICK_STEPS_S = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600)
_MOST_TICKS = 5


@dataclass(frozen=True)
class Span:
    x: float
    width: float
    turn: int | None  # None: the grading after the last turn
    label: str
    seconds: float
    failed: bool


@dataclass(frozen=True)
class Timeline:
    lanes: dict[str, list[Span]]
    ticks: list[tuple[float, str]]


def timeline(episode: EpisodeLog) -> Timeline | None:
    """An event is stamped as it ends. The log gives a call's phases no order; this is the usual."""
    total_s = episode.seconds
    lanes: dict[str, list[Span]] = {lane: [] for lane in LANES}
    for event, end_s in zip(episode.events, episode.clock_s, strict=True):
        label, failed, phases = _activity(event, episode)
        failed_in = _lane_of_failure(event, [lane for lane, _ in phases]) if failed else None
        start_s = end_s - sum(seconds for _, seconds in phases)
        for lane, seconds in phases:
            x, width = percent(start_s, total_s), percent(seconds, total_s)
            turn = getattr(event, "turn", None)
            lanes[lane].append(Span(x, width, turn, label, seconds, lane == failed_in))
            start_s += seconds
    if total_s == 0 or not any(lanes.values()):
        return None
    return Timeline({lane: spans for lane, spans in lanes.items() if spans}, _ticks(total_s))


def _activity(event: Event, episode: EpisodeLog) -> tuple[str, bool, list[tuple[str, float]]]:
    match event:
        case ModelReplied():
            return "reply", False, [("model", event.seconds)]
        case ProviderFailed():
            return "request", True, [("model", event.seconds)]
        case ToolFinished():
            return event.name, not event.ok, list(_phases(event.outcome, event.seconds))
        case EpisodeEnded(result=result) if result and result.seconds:
            if not any(step.outcome == result for step in episode.steps):
                return "grading", result.verdict != "correct", list(_phases(result, result.seconds))
    return "", False, []


def _lane_of_failure(event: Event, lanes: list[str]) -> str:
    """A build fails in the compiler, and a kernel on the device."""
    record = event.result if isinstance(event, EpisodeEnded) else getattr(event, "outcome", None)
    failure = record.failure if record else None
    likely = ("build", "device") if failure and failure.verdict == "compile_error" else ("device",)
    return next((lane for lane in likely if lane in lanes), lanes[-1])


def _phases(record: JobRecord | None, seconds: float) -> Iterator[tuple[str, float]]:
    """What the record accounts for, within the call's own time, and then the rest."""
    spent = record.spent if record else None
    known = {
        "queue": spent.queue_s if spent else 0.0,
        "build": record.build.seconds if record else 0.0,
        "device": spent.device_s if spent else 0.0,
    }
    left_s = seconds
    for lane, phase_s in known.items():
        if (phase_s := min(phase_s, left_s)) > 0:
            left_s -= phase_s
            yield lane, phase_s
    if left_s > 0 or left_s == seconds:
        yield "other", left_s


def _ticks(total_s: float) -> list[tuple[float, str]]:
    least_s = total_s / _MOST_TICKS
    hours_s = 3600 * math.ceil(least_s / 3600)
    step_s = next((step for step in _TICK_STEPS_S if step >= least_s), hours_s)
    # A label at the very end would overhang the chart.
    marks = [index * step_s for index in range(_MOST_TICKS) if index * step_s < 0.9 * total_s]
    scale, unit = (1, "s") if step_s < 60 else (60, "min") if step_s < 3600 else (3600, "h")
    return [(percent(mark, total_s), f"{mark / scale:g} {unit}") for mark in marks]
