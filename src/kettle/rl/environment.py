"""An episode with Gymnasium's `reset` and `step`, for a policy that the caller runs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from kettle.agent.briefing import Briefings
from kettle.agent.episode import Episode
from kettle.agent.model import ModelConfig
from kettle.agent.plan import Plan, make_plan, resolve
from kettle.agent.prompts import Prompts
from kettle.agent.providers.api import Json
from kettle.common.errors import UsageError
from kettle.common.event_loop import wait_for
from kettle.common.extras import require_extra
from kettle.executor.grader import Grader
from kettle.executor.opening import shared_executor
from kettle.executor.warming import warm
from kettle.problems.arguments import (
    PathLike,
    Paths,
    Source,
    problem_from,
)
from kettle.problems.catalog import find_problems
from kettle.problems.formats.table import FORMATS
from kettle.records.job import Problem
from kettle.records.options import documents
from kettle.rl.actions import Action, read_action
from kettle.rl.trajectories.chat import chat_message, chat_messages, chat_tools
from kettle.rl.trajectories.export import episode_reward
from kettle.runs.episode_log import EpisodeLog
from kettle.runs.folder import RunFolder

require_extra("rl", "kettle.KernelEnv")

import gymnasium  # noqa: E402

MODEL = "environment"
TERMINAL = ("submitted", "gave_up")  # the policy's own doing; any other ending truncates


class _Chat(gymnasium.Space[Any]):
    """Gymnasium's own `Text` has a fixed alphabet and length, which code does not keep to."""

    def __init__(self, kinds: tuple[type, ...]) -> None:
        super().__init__()
        self.kinds = kinds

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        return self.kinds[0]()

    def contains(self, x: Any) -> bool:
        return isinstance(x, self.kinds)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Chat) and other.kinds == self.kinds


@documents(Plan, fixed=("model", "fallback"))
class KernelEnv(gymnasium.Env[list[Json], Action]):
    """An observation is the chat messages that are new, and an action is the policy's reply.

    The reward is 0 until the last step, whose `info["reward"]` has its parts. After a fault of the
    machine or the problem it is None. `settings` are `kettle.optimize`'s, without the model's:
    """

    def __init__(
        self,
        problems: Source | Sequence[Source],
        *,
        out: PathLike | None = None,
        device: str = "auto",
        scheduler: str | None = None,
        readable: Paths = (),
        **settings: Any,
    ) -> None:
        self.observation_space, self.action_space = _Chat((list,)), _Chat((str, Mapping))
        self._problems = _find(problems)
        # The fallback would make a cheating submission free of risk.
        plan = make_plan(settings, model=ModelConfig(spec=MODEL), fallback=False)
        self._executor = shared_executor(device, readable, scheduler=scheduler)
        self._machine = wait_for(self._executor.machine())
        self._plan = resolve(plan, self._machine, self._problems)
        warm(self._executor, self._plan.backend)
        self._out = None if out is None else RunFolder(Path(out).absolute())
        self._episode: Episode | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[list[Json], Json]:
        """Begin on the problem named in `options["problem"]`, or on one drawn with the seed."""
        super().reset(seed=seed)
        problem, id_, path = self._choose((options or {}).get("problem")), MODEL, None
        self.close()
        if self._out:
            self._out.join(self._plan.run_record(self._machine))
            path = self._out.log_path(id_ := self._out.new_episode(problem.name))
        briefing = wait_for(_briefings(os.getpid()).of(problem, self._plan, self._executor, None))
        started = replace(self._plan, briefing=briefing).first_event(problem, self._machine, id_)
        grader, prompts = Grader(self._executor, for_rewards=True), Prompts(self._plan.prompts)
        self._episode = Episode(EpisodeLog.begin(path, started), grader, prompts)
        return chat_messages(started, ()), {"problem": problem.name, "tools": chat_tools(started)}

    def step(  # type: ignore[override]  # no number could stand for "no reward"
        self, action: Action
    ) -> tuple[list[Json], float | None, bool, bool, Json]:
        if self._episode is None or self._episode.log.ended:
            raise UsageError("No episode is under way. Call reset() first.")
        log = self._episode.log
        seen = len(log.messages) + 1  # with the policy's own reply
        entry_name = FORMATS[log.started.problem.format].entry_name
        reply = read_action(action, log.turn + 1, log.started.tools, entry_name)
        # The time between steps is the trainer's, and does not use up the episode's.
        wait_for(self._episode.step(reply, seconds=0))
        messages = [chat_message(event) for event in log.messages[seen:]]
        if (ended := log.ended) is None:
            return messages, 0.0, False, False, {}
        reward, is_terminal = episode_reward(ended), ended.ending in TERMINAL
        info = {"reward": reward, "ending": ended.ending, "solution": ended.solution}
        return messages, reward.total, is_terminal, not is_terminal, info

    def close(self) -> None:
        """The judges stay warm for other environments, until Python exits."""
        if self._episode:
            self._episode.end("interrupted", "The environment was reset or closed.")

    def _choose(self, name: str | None) -> Problem:
        if name is None:
            return self._problems[self.np_random.integers(len(self._problems))]
        for problem in self._problems:
            if problem.name == name:
                return problem
        raise UsageError(f"{name!r} is not one of its problems, such as {self._problems[0].name}.")


@cache
def _briefings(process: int) -> Briefings:
    """One for all environments, since the rollouts of a group must share their prompt."""
    return Briefings()


def _find(problems: Source | Sequence[Source]) -> list[Problem]:
    """Unlike one problem's name, these may name a folder or a suite."""
    found: list[Problem] = []
    for each in [problems] if isinstance(problems, str | os.PathLike) else problems:
        is_name = isinstance(each, str | os.PathLike) and "\n" not in str(each)
        found += find_problems(os.fspath(each)) if is_name else [problem_from(each)]
    if not found:
        raise UsageError("An environment needs at least one problem.")
    return found
