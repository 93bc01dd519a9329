"""An episode's events as pages show them: in turns, tool calls and versions of the kernel."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from kettle.records.analysis import Profile
from kettle.records.events import (
    ContextTrimmed,
    EpisodeEnded,
    EpisodeResumed,
    EpisodeStarted,
    Event,
    FeedbackSent,
    ModelReplied,
    ProviderFailed,
    StartingPoint,
    ToolCall,
    ToolFinished,
)
from kettle.records.result import Outcome

SOURCE_ARGUMENT = "kernel_code"


@dataclass
class Attempt:
    """One version of the solution, and every call that was given it."""

    number: int
    source: str
    previous: "Attempt | None" = field(repr=False)
    steps: "list[ToolStep]" = field(default_factory=list, repr=False)

    @property
    def name(self) -> str:
        return f"attempt {self.number}" if self.number else "the starting kernel"

    @property
    def kernel_id(self) -> str | None:
        return next((s.finished.kernel_id for s in self.steps if s.finished), None)


@dataclass(eq=False)
class ToolStep:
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


Part = ModelReplied | ProviderFailed | FeedbackSent | ContextTrimmed | EpisodeResumed | ToolStep


@dataclass
class Turn:
    number: int
    parts: list[Part] = field(default_factory=list)

    @property
    def steps(self) -> list[ToolStep]:
        return [part for part in self.parts if isinstance(part, ToolStep)]

    @property
    def model_s(self) -> float:
        return sum(p.seconds for p in self.parts if isinstance(p, ModelReplied | ProviderFailed))

    @property
    def tools_s(self) -> float:
        return sum(step.finished.seconds for step in self.steps if step.finished)


def add_to_turns(turns: dict[int, Turn], event: Event) -> None:
    if isinstance(event, EpisodeStarted | EpisodeEnded):
        return
    number = max(turns, default=1) if isinstance(event, EpisodeResumed) else event.turn
    turn = turns.setdefault(number, Turn(number))
    if isinstance(event, ToolFinished):
        _step_awaiting(turn, event).finished = event
    else:
        turn.parts.append(event)
    if isinstance(event, ModelReplied):
        for call in event.reply.calls:
            _add_step(turn, call)


def _step_awaiting(turn: Turn, event: ToolFinished) -> ToolStep:
    # Some servers give every call the same id, so take the first that is still open.
    for step in turn.steps:
        if step.finished is None and step.call_id == event.call_id:
            return step
    return _add_step(turn, ToolCall(id=event.call_id, name=event.name, arguments=""))


def _add_step(turn: Turn, call: ToolCall) -> ToolStep:
    anchor = f"turn-{turn.number}-call-{len(turn.steps) + 1}"
    step = ToolStep(anchor, turn.number, call.name, call.id, *_split_arguments(call.arguments))
    turn.parts.append(step)
    return step


def attempts_of(steps: Sequence[ToolStep], start: StartingPoint | None) -> dict[str, Attempt]:
    """By source. The starting kernel is number 0, so that the first change to it is a diff."""
    latest = Attempt(0, start.source, None) if start else None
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
