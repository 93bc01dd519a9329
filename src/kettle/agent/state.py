"""Where an episode stands. It follows from the events alone, so resuming is no special case."""

import math

from kettle.agent.model import Conversation, Step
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
from kettle.records.job_record import Failure
from kettle.records.reasons import party_of
from kettle.records.result import Outcome
from kettle.tools.table import SUBMIT


class State:
    def __init__(self, started: EpisodeStarted) -> None:
        self.started = started
        self.ended: EpisodeEnded | None = None
        self.replies: list[ModelReplied] = []
        self.answers: list[ToolFinished] = []
        self.pending: list[ToolCall] = []  # the latest reply's calls that have no answer yet
        self.steps: list[Step] = []
        self._restarted_at = 0  # the model is shown no step before this
        self.lost_s = 0.0  # to the provider's faults; resuming gives it back
        self._worked_s = 0.0

    def apply(self, event: Event) -> None:
        match event:
            case ModelReplied():
                self.replies.append(event)
                self.steps.append(event)
                self.pending = list(event.reply.calls)
                self._worked_s += event.seconds
            # A call that the machine failed stays pending, and the model never hears of it.
            case ToolFinished() if not is_machine_fault(event.outcome):
                self.answers.append(event)
                self.steps.append(event)
                del self.pending[:1]
                spent = event.outcome.spent if event.outcome else None
                self._worked_s += max(0, event.seconds - (spent.queue_s if spent else 0))
            case FeedbackSent():
                if event.restart:
                    self._restarted_at = len(self.steps)
                self.steps.append(event)
            case ProviderFailed():
                self.lost_s += event.seconds + (event.retry_in_s or 0)
            case EpisodeResumed():
                self.ended, self.lost_s = None, 0.0
            case EpisodeEnded():
                self.ended = event

    def conversation(self) -> Conversation:
        return Conversation(self.started, tuple(self.steps[self._restarted_at :]), self.turn + 1)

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


def blameless_failure(outcome: Outcome | None) -> Failure | None:
    """A fault that no model could mend."""
    failure = outcome.failure if outcome else None
    return failure if party_of(failure) in ("machine", "problem") else None


def is_machine_fault(outcome: Outcome | None) -> bool:
    return outcome is not None and party_of(outcome.failure) == "machine"


def _turns_within(cap: float | None, used: list[float]) -> float:
    """How many more turns fit under a cap, if each is as much dearer as the last was."""
    if cap is None or not any(used):
        return math.inf
    before, last = [0.0, *used][-2:]
    return max(0, cap - sum(used)) / max(2 * last - before, max(used))
