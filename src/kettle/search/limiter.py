"""Keeping to a provider's rate limits."""

import asyncio
from collections.abc import Callable


class RateLimiter:
    """Spaces requests evenly, since providers enforce a minute's limit over a few seconds.

    Each request puts off the next by its share of a minute. Its tokens are not known until the
    reply comes, so it is charged an estimate, and the difference afterwards.
    """

    def __init__(self, requests_per_minute: float | None, tokens_per_minute: float | None) -> None:
        self._request_s = 60 / requests_per_minute if requests_per_minute else 0.0
        self._token_s = 60 / tokens_per_minute if tokens_per_minute else 0.0
        self._requests_free_at = self._tokens_free_at = 0.0
        self._queue = asyncio.Lock()  # first come, first served

    async def admit(self, tokens: int, check: Callable[[], None]) -> None:
        """Wait for a request's turn. `check` may raise to end the wait."""
        async with self._queue:
            check()
            while (wait_s := max(self._requests_free_at, self._tokens_free_at) - _now()) > 0:
                await asyncio.sleep(min(wait_s, 1))  # a correction may shorten the wait
                check()
            self._requests_free_at = _now() + self._request_s
            self._tokens_free_at = _now() + tokens * self._token_s

    def correct(self, extra_tokens: int) -> None:
        """Charge what a request used beyond its estimate, or give back what it did not use."""
        if extra_tokens > 0:
            self._tokens_free_at = max(self._tokens_free_at, _now())
        self._tokens_free_at += extra_tokens * self._token_s


def _now() -> float:
    return asyncio.get_running_loop().time()
