"""What an episode used up, summed from its events."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from kettle.records.base import Record
from kettle.records.events import EpisodeEnded, Event, ModelReplied, ProviderFailed, ToolFinished

Number = TypeVar("Number", int, float)


class Totals(Record):
    """A count that no reply gave is None."""

    input_tokens: int | None  # cached ones included
    cached_tokens: int | None
    output_tokens: int | None  # reasoning included
    reasoning_tokens: int | None
    cost_usd: float | None
    model_s: float  # failed requests included
    queue_s: float
    build_s: float
    device_s: float

    @property
    def tokens(self) -> int | None:
        return _sum([self.input_tokens, self.output_tokens])


def totals(events: Sequence[Event]) -> Totals:
    replies = [event for event in events if isinstance(event, ModelReplied)]
    usages = [event.reply.usage for event in replies if event.reply.usage]
    jobs = [event.outcome for event in events if isinstance(event, ToolFinished) and event.outcome]
    for event in events:
        if isinstance(event, EpisodeEnded):  # these may have been graded outside any call
            for result in (event.result, event.best.result if event.best else None):
                if result and result not in jobs:
                    jobs.append(result)
    spent = [job.spent for job in jobs if job.spent]
    return Totals(
        input_tokens=_sum(usage.input_tokens for usage in usages),
        cached_tokens=_sum(usage.cached_tokens for usage in usages),
        output_tokens=_sum(usage.output_tokens for usage in usages),
        reasoning_tokens=_sum(usage.reasoning_tokens for usage in usages),
        cost_usd=_sum(event.cost_usd for event in replies),
        model_s=sum(e.seconds for e in events if isinstance(e, ModelReplied | ProviderFailed)),
        queue_s=sum(each.queue_s for each in spent),
        build_s=sum(job.build.seconds for job in jobs),
        device_s=sum(each.device_s for each in spent),
    )


def _sum(values: Iterable[Number | None]) -> Number | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None
