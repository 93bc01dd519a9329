"""How far a run has come, and what it has spent."""

import time
from collections import Counter
from collections.abc import Collection

from kettle.records.events import RESUMABLE, EpisodeEnded, Event, ModelReplied
from kettle.runs.episode_log import EpisodeLog, EpisodeStatus


class RunTally:
    """Outcomes are those of the planned episodes. Spend is that of the whole folder."""

    def __init__(self, planned: Collection[str], statuses: dict[str, EpisodeStatus]) -> None:
        finished = [
            statuses[id_] for id_ in planned if id_ in statuses and statuses[id_].is_finished
        ]
        costs = [each.cost_usd for each in statuses.values() if each.cost_usd is not None]
        self.planned = len(planned)
        self.outcomes = Counter(each.outcome for each in finished)
        self.tokens = sum(each.tokens or 0 for each in statuses.values())
        self.cost_usd = sum(costs) if costs else None
        self._finished_before = len(finished)
        self._began = time.monotonic()

    @property
    def finished(self) -> int:
        return sum(count for outcome, count in self.outcomes.items() if outcome not in RESUMABLE)

    @property
    def faults(self) -> int:
        return self.outcomes["provider_error"] + self.outcomes["machine_error"]

    @property
    def seconds_left(self) -> float | None:
        """At the pace of this start. None before any episode has ended."""
        ended = self.outcomes.total()
        if ended == self._finished_before:
            return None
        pace_s = (time.monotonic() - self._began) / (ended - self._finished_before)
        return pace_s * (self.planned - ended)

    def count(self, event: Event) -> None:
        if isinstance(event, EpisodeEnded):
            self.outcomes[event.verdict_or_ending] += 1
        elif isinstance(event, ModelReplied):
            if usage := event.reply.usage:
                self.tokens += usage.input_tokens + usage.output_tokens
            if event.cost_usd is not None:
                self.cost_usd = (self.cost_usd or 0) + event.cost_usd


class RunWatcher:
    """Follows a run. This one shows nothing."""

    def begin(self, tally: RunTally) -> None:
        """The tally that is kept up from here on."""

    def recall(self, log: EpisodeLog) -> None:
        """An episode of an earlier start of `kettle run`."""

    def observe(self, log: EpisodeLog, event: Event) -> None:
        """Called once the event is on disk and in the tally."""

    def note(self, line: str) -> None:
        """What the user should know, though no event says it."""
