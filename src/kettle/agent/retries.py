"""Getting one reply out of a provider, within the deadlines, with each failure logged."""

import asyncio
import random
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace

from kettle.agent.journal import Journal
from kettle.agent.model import Gate, Model, ProviderFault
from kettle.common.errors import spell
from kettle.records.events import Budget, ModelReplied, Prices, ProviderFailed, Reply

FIRST_WAIT_S = 0.5
LONGEST_WAIT_S = 60
# Running out of time is laid on the provider if its faults took this much of it.
PROVIDERS_TIME_SHARE = 0.1


class OutOfTime(Exception):
    """The episode's time ran out while a sound provider was writing."""


@dataclass(frozen=True)
class RetryingClient:
    """What the caller decides even for a resumed episode, so as to get past a provider's fault."""

    model: Model
    budget: Budget  # for its limits on one request
    prices: Prices | None = None
    gate: Gate | None = None

    async def ask(self, journal: Journal) -> None:
        """Log the next reply. Raises the `ProviderFault` that is not retried."""
        state, failures = journal.state, 0
        turn, budget = state.turn + 1, self.budget
        while True:
            async with self.gate() if self.gate else nullcontext():
                began = time.monotonic()
                try:
                    reply = await self._request(journal, has_worked=turn > 1 and not failures)
                except ProviderFault as error:
                    fault, seconds = error, time.monotonic() - began
                else:
                    cost = (
                        reply.usage.cost_usd(self.prices) if reply.usage and self.prices else None
                    )
                    seconds = time.monotonic() - began
                    journal.record(
                        ModelReplied(turn=turn, seconds=seconds, reply=reply, cost_usd=cost)
                    )
                    return

            wait_s = max(fault.retry_after_s or 0, _backoff_s(failures))
            failures += 1
            again = fault.kind == "transient" and failures <= budget.max_retries
            again = again and seconds + wait_s < state.seconds_left
            retry_in_s = wait_s if again else None
            journal.record(
                ProviderFailed(
                    turn=turn, seconds=seconds, message=str(fault), retry_in_s=retry_in_s
                )
            )
            if not again:
                raise fault
            await asyncio.sleep(wait_s)

    async def _request(self, journal: Journal, has_worked: bool) -> Reply:
        state = journal.state
        request_s, left_s = self.budget.request_timeout_s, state.seconds_left
        limit_s, begun = min(request_s, left_s), asyncio.Event()
        try:
            # An SDK's own timeout limits only the gap between bytes, which a trickle never hits.
            async with asyncio.timeout(limit_s):
                return await self.model.reply(replace(state.conversation(), heard=begun.set))
        except TimeoutError:
            had_time = limit_s > PROVIDERS_TIME_SHARE * state.started.budget.episode_timeout_s
            if has_worked and left_s < request_s and (begun.is_set() or not had_time):
                raise OutOfTime from None
            limit = spell("episode_timeout_s" if left_s <= request_s else "request_timeout_s")
            message = f"No whole reply in {limit_s:.1f} s ({limit})."
            raise ProviderFault("transient", message) from None


def _backoff_s(earlier_failures: int) -> float:
    """Doubling waits, spread so that episodes which failed together do not return together."""
    wait_s = min(LONGEST_WAIT_S, FIRST_WAIT_S * 2.0 ** min(earlier_failures, 20))
    return wait_s * random.uniform(0.75, 1)
