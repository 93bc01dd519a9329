"""What scores and listings keep of an episode."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, TypeAdapter

from kettle.common.text import file_stem
from kettle.records.job import Problem, Settings
from kettle.records.job_record import TimingMethod
from kettle.records.result import Result, geomean
from kettle.runs.episode_log import EpisodeLog
from kettle.scores.headline import Standing, headline, without_model

# Bounded, so that no logarithm or interval over them can overflow.
Ratio = Annotated[float, Field(ge=1e-12, le=1e12)]
Amount = Annotated[float, Field(ge=0, le=1e15)]
# A summary is also read back from a report's folder, which may have come from a stranger.
Page = Annotated[str, Field(pattern=r"^(episodes|problems)/[a-z0-9_-]+\.html$")]
Apart = Literal["problem", "provider", "machine", "unfinished"]


@dataclass(frozen=True)
class FoundLog:
    path: Path
    run: str
    page: str  # within the report


class Conditions(NamedTuple):
    """Episodes are compared only where all of this is the same."""

    device: str
    precision: str
    size: str
    world_size: int
    backward: bool


class Entrant(NamedTuple):
    """Who is scored."""

    model: str
    tool_set: str
    backend: str
    run: str
    stand_in: str  # what took the place of a language model


class Subject(NamedTuple):
    """A problem. Two files of one name and different text are two problems."""

    name: str
    page: Page
    suite: str | None
    level: int | None


@dataclass(frozen=True, slots=True)
class Timed:
    method: TimingMethod
    runtime_us: Amount
    reference_us: Amount
    speedup: Ratio
    interval: tuple[Amount, Amount]
    over: dict[str, Ratio]  # each other baseline that was timed, by name
    sol: Amount | None


@dataclass(frozen=True, slots=True)
class Summary:
    id: str  # within its run
    page: Page
    conditions: Conditions
    entrant: Entrant
    problem: Subject
    sample: int
    round: int
    standing: Standing
    label: str
    reason: str | None
    apart: Apart | None  # why it does not count for or against the model
    fallback: bool
    flags: tuple[str, ...]
    timed: Timed | None
    classic_asked: bool
    classic_pass: bool | None
    classic_speedup: Ratio | None
    turns: int
    tokens: Amount | None
    cost_usd: Amount | None
    seconds: Amount

    @property
    def is_untimed(self) -> bool:
        """Correct at an unknown speed."""
        return self.standing == "correct" and self.timed is None

    @property
    def is_disturbed(self) -> bool:
        return self.is_untimed and "timing_disturbed" in self.flags


_CHECKED = TypeAdapter(Summary)


def summarise(log: FoundLog, episode: EpisodeLog) -> Summary:
    """Raises `ValidationError` for a number that no measurement could give."""
    start, outcome = episode.started, headline(episode.ended)
    apart = _apart(episode, outcome.standing)
    result = None if apart else episode.result
    settings, classic = start.settings, result.classic if result else None
    return _CHECKED.validate_python(
        {
            "id": log.path.parts[-2],
            "page": log.page,
            "conditions": Conditions(
                episode.machine.device.name,
                settings.precision,
                ", ".join(settings.sizes) + " (each timed)" * _times_several(settings),
                settings.world_size,
                settings.backward,
            ),
            "entrant": Entrant(
                start.label or start.model,
                start.tool_set or "",
                start.backend,
                log.run,
                without_model(start.model) or "",
            ),
            "problem": subject(start.problem),
            "sample": start.sample,
            "round": start.round,
            "standing": outcome.standing,
            "label": outcome.label,
            "reason": outcome.reason,
            "apart": apart,
            "fallback": bool(result and episode.ended and episode.ended.fallback),
            "flags": result.flags if result else (),
            "timed": _timed(result) if result and result.timing else None,
            "classic_asked": settings.classic,
            "classic_pass": classic.passed if classic else result.classic_pass if result else None,
            "classic_speedup": classic.speedup if classic and classic.passed else None,
            "turns": len(episode.turns),
            "tokens": episode.totals.tokens,
            "cost_usd": episode.totals.cost_usd,
            "seconds": episode.seconds,
        }
    )


def subject(problem: Problem) -> Subject:
    """A problem's suite is its variant, or else the folder that its name begins with."""
    folder, slash, _ = problem.name.partition("/")
    suite = problem.variant or (folder if slash and problem.level is None else None)
    stem = file_stem(problem.name, f"{problem.name}\0{problem.source}")
    return Subject(problem.name, f"problems/{stem}.html", suite, problem.level)


def _times_several(settings: Settings) -> bool:
    return settings.timed == "all" and (len(settings.sizes) > 1 or "all" in settings.sizes)


def _timed(result: Result) -> dict[str, object]:
    """Geometric means, where several workloads were timed."""
    gain = result.gain
    assert result.timing and gain
    sols = [timing.sol for timing in result.timings if timing.sol is not None]
    return {
        "method": result.timing.method,
        "runtime_us": result.medians_us[0],
        "reference_us": result.medians_us[1],
        "speedup": gain.speedup,
        "interval": gain.speedup_ci,
        "over": {row.name: other.speedup for row, other in result.other_gains.items()},
        "sol": geomean(sols) if sols else None,
    }


def _apart(episode: EpisodeLog, standing: Standing) -> Apart | None:
    if episode.ended is None or standing == "unfinished":
        return "unfinished"
    if standing != "blameless":
        return None
    if episode.ended.ending == "provider_error":
        return "provider"
    verdict = episode.result.verdict if episode.result else None
    return "problem" if "problem_error" in (verdict, episode.ended.ending) else "machine"
