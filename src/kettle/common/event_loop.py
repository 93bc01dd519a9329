"""Waiting for a coroutine from code that is not async."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

_WIND_DOWN_S = 30


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """Run it on a loop of our own, since a notebook's is already running."""
    ended = threading.Event()

    async def watched() -> T:
        try:
            return await work
        finally:
            ended.set()

    future = asyncio.run_coroutine_threadsafe(watched(), _loop_of(os.getpid()))
    try:
        return future.result()  # jobs and episodes have their own deadlines
    finally:
        if future.cancel():  # on Ctrl-C, which an episode has yet to log
            ended.wait(_WIND_DOWN_S)


def start(work: Coroutine[Any, Any, object]) -> None:
    """Run it on that loop, and wait for nothing."""
    asyncio.run_coroutine_threadsafe(work, _loop_of(os.getpid()))


@cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    """One for each process, since a forked child has none of its parent's threads."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
