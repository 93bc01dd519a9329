"""A model's episodes: each begun or resumed from its log, within the provider's rate limits."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from kettle.agent.briefing import Briefings
from kettle.agent.context import CHARS_PER_TOKEN
from kettle.agent.episode import Episode
from kettle.agent.model import Gate, Halted, ModelClient
from kettle.agent.plan import Plan
from kettle.agent.prompts import Prompts
from kettle.agent.providers.table import find_provider
from kettle.agent.retries import RetryingClient
from kettle.common.errors import UsageError
from kettle.executor.base import Executor, Progress
from kettle.executor.grader import Grader
from kettle.executor.warming import warm
from kettle.records.events import (
    EpisodeEnded,
    EpisodeResumed,
    Event,
    ModelReplied,
    StartingPoint,
)
from kettle.records.job import Problem
from kettle.runs.episode_log import EpisodeLog, Observer
from kettle.runs.events_file import read_ends
from kettle.search.scheduler import EpisodeQueue, Scheduler

# A guess at a first request, which its reply corrects.
PROMPT_TOKENS = 2000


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


@dataclass(eq=False, kw_only=True)
class ModelQueue(EpisodeQueue):
    model: ModelClient
    limiter: RateLimiter = field(default_factory=lambda: RateLimiter(None, None))
    needs_token_counts: bool = False  # for a cap on the whole run
    naming: Callable[[], AbstractContextManager[None]] = nullcontext  # says whose fault it is
    progress: Progress | None = None


@dataclass(frozen=True, slots=True)
class ModelEpisode:
    queue: ModelQueue
    plan: Plan
    problem: Problem
    sample: int = 1
    start: StartingPoint | None = None  # None: the plan's

    async def play(self, id_: str, scheduler: Scheduler) -> None:
        """A `UsageError` stops this model's queue, and nothing else."""
        queue, estimate = self.queue, PROMPT_TOKENS + len(self.problem.source) // CHARS_PER_TOKEN

        def check() -> None:
            if reason := scheduler.cap() or (queue.fault and str(queue.fault)):
                raise Halted(reason)

        def observe(log: EpisodeLog, event: Event) -> None:
            nonlocal estimate
            if isinstance(event, ModelReplied) and (usage := event.reply.usage):
                used = usage.input_tokens + usage.output_tokens
                queue.limiter.correct(used - estimate)
                estimate = used  # the next request holds all of this one
            elif (
                isinstance(event, ModelReplied)
                and event.reply.provider_items
                and queue.needs_token_counts
            ):
                reason = "The server counts no tokens, so a cap on the whole run cannot be kept."
                queue.fault = UsageError(f"{self.plan.label or self.plan.model.spec}: {reason}")
            scheduler.observe(log, event)

        if (executor := await scheduler.executor_for(id_)) is None:
            return
        try:
            with queue.naming():
                await play_episode(
                    executor,
                    queue.model,
                    replace(self.plan, start=self.start or self.plan.start),
                    self.problem,
                    scheduler.folder.log_path(id_),
                    sample=self.sample,
                    briefings=scheduler.briefings,
                    gate=lambda: queue.limiter.admit(estimate, check),
                    observer=observe,
                    progress=queue.progress,
                )
        except UsageError as error:
            queue.fault = queue.fault or error


async def play_episode(
    executor: Executor,
    model: ModelClient,
    plan: Plan,
    problem: Problem,
    path: Path,
    *,
    sample: int = 1,
    briefings: Briefings | None = None,
    gate: Gate | None = None,
    observer: Observer | None = None,
    progress: Progress | None = None,
) -> EpisodeEnded:
    """Begin the episode, or go on from the last event of its log at `path`.

    One that goes on keeps the problem, prompts and settings of its log; only the prices and the
    limits on one request are the plan's. A key or model name that the provider refuses raises
    `UsageError`, once that is logged. Cancelling the call logs the episode as interrupted.
    """
    machine = await executor.machine()
    if path.exists() and read_ends(path):
        log = EpisodeLog.read(path, observer)
        if log.ended and log.is_finished:
            return log.ended
        if (began_on := log.started.machine.device.name) != machine.device.name:
            raise UsageError(
                f"{path.parent} began on {began_on}, so it cannot go on with {machine.device.name}."
            )
        log.record(EpisodeResumed())
    else:
        if briefings:
            plan = replace(plan, briefing=await briefings.of(problem, plan, executor, progress))
        started = plan.first_event(problem, machine, path.parent.name, sample)
        log = EpisodeLog.begin(path, started, observer)
    if (provider := find_provider(plan.model.spec)) is None or provider.is_paid:  # else no wait
        warm(executor, log.started.backend)
    episode = Episode(log, Grader(executor), Prompts(plan.prompts), progress)
    await episode.play(RetryingClient(model, plan.budget, plan.model.prices, gate))
    assert log.ended, "it plays to the end"
    return log.ended


def _now() -> float:
    return asyncio.get_running_loop().time()
