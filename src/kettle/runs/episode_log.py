"""One episode's log, and where the episode stands.

That follows from the events alone, so resuming is no special case.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Self

from kettle.common.errors import UsageError
from kettle.common.files import unused_path, writing
from kettle.records.device import Machine
from kettle.records.events import (
    RESUMABLE,
    SUBMIT,
    ContextTrimmed,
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
from kettle.records.job_record import BLAMELESS
from kettle.records.reasons import is_machine_fault
from kettle.records.result import Result
from kettle.runs.candidate import Candidate, ranked
from kettle.runs.events_file import append_event, read_ends, read_events
from kettle.runs.totals import Totals, totals
from kettle.runs.turns import Attempt, ToolStep, Turn, add_to_turns, attempts_of

SOLUTION_FILE = "solution.py"
BEST_FILE = "best.py"

# Called with each new event, once it is on disk.
Observer = Callable[["EpisodeLog", Event], None]


class NotBegun(UsageError):
    """A log holds no whole event, as when its process was killed at once."""


class EpisodeLog:
    def __init__(self, started: EpisodeStarted, path: Path | None, observer: Observer | None):
        """With no path, nothing is stored."""
        self.started, self.path, self._observer = started, path, observer
        self.events: list[Event] = []
        self.replies: list[ModelReplied] = []
        self.answers: list[ToolFinished] = []
        self.pending: list[ToolCall] = []  # the latest reply's calls that have no answer yet
        self.messages: list[ModelReplied | ToolFinished | FeedbackSent] = []
        self.restarted_at = 0  # the model is shown no message before this
        self.trimmed: ContextTrimmed | None = None  # the latest
        self.lost_s = 0.0  # to the provider's faults; resuming gives it back
        self._worked_s = 0.0
        self.turns: dict[int, Turn] = {}
        self.attempts: dict[str, Attempt] = {}  # by source, as of when the log was read

    @classmethod
    def begin(
        cls, path: Path | None, started: EpisodeStarted, observer: Observer | None = None
    ) -> Self:
        if path:
            with writing(path.parent):
                path.parent.mkdir(parents=True, exist_ok=True)
        log = cls(started, path, observer)
        log.record(started)
        return log

    @classmethod
    def read(cls, path: Path, observer: Observer | None = None) -> Self:
        events = read_events(path)
        log = cls(_start_of(path, events[0] if events else None), path, observer)
        for event in events:
            log._apply(event)
        log.attempts = attempts_of(log.steps, log.started.start)
        return log

    def record(self, event: Event) -> None:
        if self.path:
            with writing(self.path.parent):
                if isinstance(event, EpisodeEnded):
                    store_kernels(self.path, event)
                append_event(self.path, event)
        self._apply(event)
        if self._observer:
            self._observer(self, event)

    def _apply(self, event: Event) -> None:
        self.events.append(event)
        add_to_turns(self.turns, event)
        match event:
            case ModelReplied():
                self.replies.append(event)
                self.messages.append(event)
                self.pending = list(event.reply.calls)
                self._worked_s += event.seconds
            # A call that the machine failed stays pending, and the model never hears of it.
            case ToolFinished() if not is_machine_fault(event.outcome):
                self.answers.append(event)
                self.messages.append(event)
                del self.pending[:1]
                spent = event.outcome.spent if event.outcome else None
                self._worked_s += max(0, event.seconds - (spent.queue_s if spent else 0))
            case FeedbackSent():
                if event.restart:
                    self.restarted_at = len(self.messages)
                self.messages.append(event)
            case ContextTrimmed():
                self.trimmed = event
            case ProviderFailed():
                self.lost_s += event.seconds + (event.retry_in_s or 0)
            case EpisodeResumed():
                self.lost_s = 0.0

    @property
    def ended(self) -> EpisodeEnded | None:
        return last if isinstance(last := self.events[-1], EpisodeEnded) else None

    @property
    def is_finished(self) -> bool:
        return bool(self.ended and self.ended.ending not in RESUMABLE)

    @property
    def result(self) -> Result | None:
        return self.ended.result if self.ended else None

    @property
    def totals(self) -> Totals:
        return totals(self.events)

    def candidates(self, tool: str | None = None) -> Iterator[Candidate]:
        """Each kernel that got a verdict, oldest first; or only those that `tool` was given."""
        for event in self.events:
            match event:
                case ToolFinished(outcome=Result() as result) if tool in (None, event.name):
                    yield Candidate(self.started, event.solution or "", result, event.kernel_id)
                case EpisodeEnded(result=Result() as result, solution=str(source)) if not tool:
                    yield Candidate(self.started, source, result)

    def passing(self) -> list[Candidate]:
        """The kernels that passed all of their checks, best first; of equals, the latest."""
        graded = [each for each in self.candidates() if each.result.verdict not in BLAMELESS]
        failed = {each.solution for each in graded if not each.is_correct}
        return ranked(each for each in reversed(graded) if each.solution not in failed)

    @property
    def best(self) -> Candidate | None:
        """As its ending names it. A log that was cut short, or is older, names none."""
        if not self.ended or "best" not in self.ended.model_fields_set:
            return next(iter(self.passing()), None)
        best = self.ended.best
        return Candidate(self.started, best.solution, best.result) if best else None

    # What is left of the budget.

    @property
    def turn(self) -> int:
        """That of the latest reply."""
        return len(self.replies)

    @property
    def seconds_left(self) -> float:
        return self.started.budget.episode_timeout_s - self._worked_s - self.lost_s

    def calls_left(self, before_turn: float = math.inf) -> int:
        used = sum(each.name != SUBMIT and each.turn < before_turn for each in self.answers)
        return max(0, self.started.budget.max_tool_calls - used)

    @property
    def turns_of_tokens(self) -> float:
        used = [each.reply.usage for each in self.replies if each.reply.usage]
        tokens: list[float] = [usage.input_tokens + usage.output_tokens for usage in used]
        return _turns_within(self.started.budget.max_tokens, tokens)

    @property
    def turns_of_money(self) -> float:
        costs = [each.cost_usd or 0.0 for each in self.replies]
        return _turns_within(self.started.budget.max_cost_usd, costs)

    @property
    def turns_left(self) -> int:
        turns = self.started.budget.max_turns - self.turn
        return math.ceil(min(turns, self.turns_of_tokens, self.turns_of_money))

    # For pages and scores, which read a log that no longer grows.

    @property
    def steps(self) -> list[ToolStep]:
        return [step for turn in self.turns.values() for step in turn.steps]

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
        return (self.result and self.result.environment) or self.started.machine

    @property
    def cut_off_replies(self) -> int:
        return sum(event.reply.stop in ("cut_off", "context_full") for event in self.replies)

    @property
    def submitted(self) -> Attempt | None:
        return (
            self.attempts.get(self.ended.solution) if self.ended and self.ended.solution else None
        )

    @property
    def last_failure(self) -> ToolStep | ProviderFailed | None:
        """The last call that failed, or a later request that was not tried again."""
        for part in reversed([part for turn in self.turns.values() for part in turn.parts]):
            if isinstance(part, ToolStep) and part.finished and not part.finished.ok:
                return part
            if isinstance(part, ProviderFailed) and part.retry_in_s is None:
                return part
        return None

    @property
    def profile_step(self) -> ToolStep | None:
        """The last profile of the final kernel, or else of any attempt."""
        steps = [step for step in self.steps if step.profile]
        of_final = [step for step in steps if step.attempt is self.submitted]
        return (of_final or steps)[-1] if steps else None


def best_kernels(logs: Iterable[EpisodeLog]) -> list[Candidate]:
    """Each episode's best, the fastest first."""
    return ranked(best for log in logs if (best := log.best))


@dataclass(frozen=True, slots=True)
class EpisodeStatus:
    """What resuming needs to know of a log. A finished episode's first and last lines tell it."""

    label: str
    problem: str
    device: str
    outcome: str
    has_replies: bool
    tokens: int | None
    cost_usd: float | None

    @property
    def is_finished(self) -> bool:
        return self.outcome not in RESUMABLE

    @property
    def holds_work(self) -> bool:
        return self.is_finished or self.has_replies


def read_status(path: Path) -> EpisodeStatus:
    started, ended = read_start_and_end(path)
    has_replies = True
    if ended and ended.ending not in RESUMABLE:
        used: EpisodeEnded | Totals = ended
    else:
        log = EpisodeLog.read(path)
        has_replies, used = bool(log.replies), log.totals
    return EpisodeStatus(
        label=started.label or started.model,
        problem=started.problem.name,
        device=started.machine.device.name,
        outcome=ended.verdict_or_ending if ended else "interrupted",
        has_replies=has_replies,
        tokens=used.tokens,
        cost_usd=used.cost_usd,
    )


def read_start_and_end(path: Path) -> tuple[EpisodeStarted, EpisodeEnded | None]:
    """Nothing between them is read."""
    first, last = read_ends(path) or (None, None)
    return _start_of(path, first), last if isinstance(last, EpisodeEnded) else None


def store_kernels(log: Path, ended: EpisodeEnded | None) -> None:
    """Beside the log. With no ending, they are removed."""
    _store(log, SOLUTION_FILE, ended.solution if ended else None)
    _store(log, BEST_FILE, ended.best.solution if ended and ended.best else None)


def _store(log: Path, name: str, solution: str | None) -> None:
    """Only a file that kettle wrote is replaced, even if a kill cut it short."""
    file = log.with_name(name)
    if file.is_file() and not file.is_symlink():
        events, content = read_events(log), file.read_bytes()
        logged = [e.solution for e in events if isinstance(e, EpisodeEnded | ToolFinished)]
        if any((each or "").encode().startswith(content) for each in (solution, *logged)):
            file.unlink()
    if solution is not None:
        if os.path.lexists(file):  # the user's
            file.rename(unused_path(log.parent, f"{file.stem}_yours", ".py"))
        file.write_bytes(solution.encode())


def _start_of(path: Path, first: Event | None) -> EpisodeStarted:
    if first is None:
        raise NotBegun(f"{path} holds no event.")
    if not isinstance(first, EpisodeStarted):
        raise UsageError(f"{path} does not begin with episode_started.")
    return first


def _turns_within(cap: float | None, used: list[float]) -> float:
    """How many more turns fit under a cap, if each is as much dearer as the last was."""
    if cap is None or not any(used):
        return math.inf
    before, last = [0.0, *used][-2:]
    return max(0, cap - sum(used)) / max(2 * last - before, max(used))
