"""An event log, gathered into the turns and totals that pages show."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path

from kettle.common.errors import UsageError
from kettle.records.analysis import Profile
from kettle.records.device import Machine
from kettle.records.events import (
    EpisodeEnded,
    EpisodeResumed,
    EpisodeStarted,
    Event,
    FeedbackSent,
    ModelReplied,
    ProviderFailed,
    ToolCall,
    ToolFinished,
)
from kettle.records.result import Outcome, Result
from kettle.records.totals import totals
from kettle.runs.layout import read_events

SOURCE_ARGUMENT = "kernel_code"


@dataclass
class Attempt:
    """One version of the solution, and every call that was given it."""

    number: int
    source: str
    previous: "Attempt | None" = field(repr=False)
    steps: "list[Step]" = field(default_factory=list, repr=False)

    @property
    def name(self) -> str:
        return f"attempt {self.number}" if self.number else "the starting kernel"

    @property
    def kernel_id(self) -> str | None:
        return next((s.finished.kernel_id for s in self.steps if s.finished), None)


@dataclass(eq=False)
class Step:
    """A tool call and, once it has run, its result."""

    anchor: str
    turn: int
    name: str
    call_id: str
    source: str | None  # as the call spelled it out; an edit or a kernel's id has none
    arguments: str  # all but the source
    attempt: Attempt | None = None
    finished: ToolFinished | None = None
    type: str = "step"

    @property
    def outcome(self) -> Outcome | None:
        return self.finished.outcome if self.finished else None

    @property
    def profile(self) -> Profile | None:
        """What it found out about a solution, if it is a profile that went well."""
        outcome = self.outcome
        if not isinstance(outcome, Profile) or outcome.failure or outcome.of_reference:
            return None
        return outcome


Part = ModelReplied | ProviderFailed | FeedbackSent | EpisodeResumed | Step


@dataclass
class Turn:
    number: int
    parts: list[Part] = field(default_factory=list)

    @property
    def steps(self) -> list[Step]:
        return [part for part in self.parts if isinstance(part, Step)]

    @property
    def model_s(self) -> float:
        return sum(p.seconds for p in self.parts if isinstance(p, ModelReplied | ProviderFailed))

    @property
    def tools_s(self) -> float:
        return sum(step.finished.seconds for step in self.steps if step.finished)


class Episode:
    def __init__(self, start: EpisodeStarted, events: Sequence[Event]) -> None:
        self.start = start
        self.events = events
        self.end = events[-1] if isinstance(events[-1], EpisodeEnded) else None
        self.result: Result | None = self.end.result if self.end else None
        self.replies = [event for event in events if isinstance(event, ModelReplied)]
        self.totals = totals(events)
        self.turns: dict[int, Turn] = {}
        for event in events:
            self._take(event)
        self.steps = [step for turn in self.turns.values() for step in turn.steps]
        self.attempts = _attempts(self.steps, start.start.source if start.start else None)

    @cached_property
    def clock_s(self) -> list[float]:
        """When each event happened, from the start. The clock stands still until a resumption."""
        gaps_s = (
            0.0 if isinstance(event, EpisodeResumed) else (event.at - before.at).total_seconds()
            for before, event in pairwise(self.events)
        )
        return list(accumulate((max(0.0, gap_s) for gap_s in gaps_s), initial=0.0))

    @property
    def seconds(self) -> float:
        return self.clock_s[-1]

    @property
    def machine(self) -> Machine:
        """The one that gave the verdict, which on a cluster need not be the first one asked."""
        return (self.result and self.result.environment) or self.start.machine

    @property
    def cut_off_replies(self) -> int:
        return sum(event.reply.stop in ("cut_off", "context_full") for event in self.replies)

    @property
    def submitted(self) -> Attempt | None:
        return self.attempts.get(self.end.solution) if self.end and self.end.solution else None

    @property
    def profile_step(self) -> Step | None:
        """The last profile of the final kernel, or else of any attempt."""
        steps = [step for step in self.steps if step.profile]
        of_final = [step for step in steps if step.attempt is self.submitted]
        return (of_final or steps)[-1] if steps else None

    def _take(self, event: Event) -> None:
        if isinstance(event, EpisodeStarted | EpisodeEnded):
            return
        number = max(self.turns, default=1) if isinstance(event, EpisodeResumed) else event.turn
        turn = self.turns.setdefault(number, Turn(number))
        if isinstance(event, ToolFinished):
            _step_awaiting(turn, event).finished = event
        else:
            turn.parts.append(event)
        if isinstance(event, ModelReplied):
            for call in event.reply.calls:
                _add_step(turn, call)


def _step_awaiting(turn: Turn, event: ToolFinished) -> Step:
    # Some servers give every call the same id, so take the first that is still open.
    for step in turn.steps:
        if step.finished is None and step.call_id == event.call_id:
            return step
    return _add_step(turn, ToolCall(id=event.call_id, name=event.name, arguments=""))


def _add_step(turn: Turn, call: ToolCall) -> Step:
    anchor = f"turn-{turn.number}-call-{len(turn.steps) + 1}"
    step = Step(anchor, turn.number, call.name, call.id, *_split_arguments(call.arguments))
    turn.parts.append(step)
    return step


def _attempts(steps: Sequence[Step], starting_kernel: str | None) -> dict[str, Attempt]:
    """By source. The starting kernel is number 0, so that the first change to it is a diff."""
    latest = None if starting_kernel is None else Attempt(0, starting_kernel, None)
    attempts = {latest.source: latest} if latest else {}
    for step in steps:
        source = (step.finished and step.finished.solution) or step.source
        if source is None:
            continue
        if source not in attempts:
            latest = attempts[source] = Attempt(latest.number + 1 if latest else 1, source, latest)
        step.attempt = attempts[source]
        step.attempt.steps.append(step)
    return {source: attempt for source, attempt in attempts.items() if attempt.steps}


def read_episode(log: Path) -> Episode:
    events = read_events(log)
    if not events:
        raise UsageError(f"{log} holds no event.")
    if not isinstance(events[0], EpisodeStarted):
        raise UsageError(f"{log} does not begin with the start of an episode.")
    return Episode(events[0], events)


def _split_arguments(written: str) -> tuple[str | None, str]:
    """The solution's source, and the other arguments. What is no JSON object stays as written."""
    try:
        arguments = json.loads(written)
        if not isinstance(arguments, dict):
            return None, written
        has_source = isinstance(arguments.get(SOURCE_ARGUMENT), str)
        source = arguments.pop(SOURCE_ARGUMENT) if has_source else None
        return source, json.dumps(arguments, indent=2, ensure_ascii=False) if arguments else ""
    except (ValueError, RecursionError):
        return None, written
