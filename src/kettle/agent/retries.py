"""Getting one reply out of a provider, within the deadlines, with each failure logged."""

import asyncio
import random
import time
from dataclasses import dataclass

from kettle.agent.context import shown
from kettle.agent.model import Conversation, Gate, ModelClient, ProviderFault
from kettle.common.errors import spell
from kettle.records.events import Budget, Prices, ProviderFailed, Reply
from kettle.runs.episode_log import EpisodeLog

# Six retries then wait 90 to 120 s in all, which outlasts a rate limit's minute.
FIRST_WAIT_S = 0.5
WAIT_GROWTH = 3
LONGEST_WAIT_S = 60
# Running out of time is laid on the provider if its faults, or its silence, took this much of it.
PROVIDERS_TIME_SHARE = 0.1


class OutOfTime(Exception):
    """The episode's time ran out while the model was writing."""


@dataclass(frozen=True)
class RetryingClient:
    """What the caller decides even for a resumed episode, so as to get past a provider's fault."""

    model: ModelClient
    budget: Budget  # for its limits on one request
    prices: Prices | None = None
    gate: Gate | None = None

    async def ask(self, log: EpisodeLog) -> tuple[Reply, float, float | None]:
        """The next reply, its seconds and its cost. Raises the `ProviderFault` that is final."""
        turn, budget, failures = log.turn + 1, self.budget, 0
        while True:
            if self.gate:
                await self.gate()
            began = time.monotonic()
            try:
                reply = await self._request(log)
            except ProviderFault as error:
                fault, seconds = error, time.monotonic() - began
            else:
                cost = reply.usage.cost_usd(self.prices) if reply.usage and self.prices else None
                return reply, time.monotonic() - began, cost

            wait_s = max(fault.retry_after_s or 0, _backoff_s(failures))
            failures += 1
            again = fault.kind == "transient" and failures <= budget.max_retries
            again = again and seconds + wait_s < log.seconds_left
            retry_in_s = wait_s if again else None
            log.record(
                ProviderFailed(
                    turn=turn, seconds=seconds, message=str(fault), retry_in_s=retry_in_s
                )
            )
            if not again:
                raise fault
            await asyncio.sleep(wait_s)

    async def _request(self, log: EpisodeLog) -> Reply:
        """Only silence is the provider's fault. A model may write until the episode's deadline."""
        clock, steps = asyncio.get_running_loop().time, shown(log)
        silence_s, last_heard = self.budget.request_timeout_s, clock()
        deadline = last_heard + log.seconds_left

        def heard() -> None:
            nonlocal last_heard
            if not timeout.expired():
                last_heard = clock()
                timeout.reschedule(min(last_heard + silence_s, deadline))

        try:
            # An SDK's own timeout limits only the gap between bytes, which keep-alives fill.
            async with asyncio.timeout_at(min(last_heard + silence_s, deadline)) as timeout:
                return await self.model.reply(Conversation(log.started, steps, log.turn + 1, heard))
        except TimeoutError:
            silent_s = min(silence_s, deadline - last_heard)
            allowed_s = PROVIDERS_TIME_SHARE * log.started.budget.episode_timeout_s
            if silent_s < silence_s and silent_s <= allowed_s:
                raise OutOfTime from None
            limit = spell("episode_timeout_s" if silent_s < silence_s else "request_timeout_s")
            message = f"No token came for {silent_s:.1f} s ({limit})."
            raise ProviderFault("transient", message) from None


def _backoff_s(earlier_failures: int) -> float:
    """Growing waits, spread so that episodes which failed together do not return together."""
    wait_s = min(LONGEST_WAIT_S, FIRST_WAIT_S * WAIT_GROWTH ** min(earlier_failures, 20))
    return wait_s * random.uniform(0.75, 1)
