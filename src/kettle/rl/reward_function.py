"""Rewards for a trainer's raw completions."""

import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from kettle.agent.code_block import find_solution
from kettle.common.errors import MachineError, UsageError
from kettle.common.event_loop import wait_for
from kettle.common.text import well_formed
from kettle.executor.grader import Grader
from kettle.executor.opening import shared_executor
from kettle.executor.pool import Pool
from kettle.executor.warming import warm
from kettle.problems.arguments import Paths, Source, paths_from, problem_from
from kettle.problems.formats.table import FORMATS
from kettle.records.job import Job, Problem, Settings
from kettle.records.options import build, documents
from kettle.records.reasons import party_of
from kettle.records.result import Result
from kettle.rl.reward import Reward, reward_of

Completion = str | Sequence[Mapping[str, Any]]  # text, or chat messages

# More than the rollouts of one broken problem, and less than a few training steps.
MOST_UNGRADED = 100
_RECENT_SCORES = 32


@documents(Settings)
class RewardFunction:
    """Grades a batch side by side, on one kind of device. Judges start at the first call.

    `settings` are the options of `kettle eval`:
    """

    def __init__(
        self,
        *,
        device: str = "auto",
        scheduler: str | None = None,
        readable: Paths = (),
        **settings: Any,
    ) -> None:
        self.__name__ = "kettle"  # trainers label their metrics with it
        self._placement = (device, paths_from(readable), scheduler)
        self._settings = build(Settings, settings)
        self._had_device = False
        self._ungraded, self._last_fault = 0, ""  # since a solution last ran to its end
        self._recent: dict[Source, deque[float]] = {}  # each problem's latest scores, for verl

    def grade(self, problems: Sequence[Source], completions: Sequence[Completion]) -> list[Reward]:
        """Each completion's reward for the problem in the same place, with its parts."""
        if isinstance(problems, str) or isinstance(completions, str):
            raise UsageError("Give a list of problems, and a list of completions.")
        if len(problems) != len(completions):
            raise UsageError(f"{len(problems)} problems do not fit {len(completions)} completions.")
        found = {problem: problem_from(problem) for problem in dict.fromkeys(problems)}
        pairs = [
            (problem, find_solution(_text(completion), FORMATS[found[problem].format].entry_name))
            for problem, completion in zip(problems, completions, strict=True)
        ]
        # Equal solutions are graded once, so that timing noise cannot rank one above another.
        jobs = {pair: self._job(found[pair[0]], pair[1]) for pair in pairs if pair[1] is not None}
        results = {}
        if jobs:
            grader = Grader(self._pool(), for_rewards=True)
            graded = wait_for(grader.grade_many([*jobs.values()]))
            results = dict(zip(jobs, graded, strict=True))
            for message in {each.message for each in graded if party_of(each.failure) == "request"}:
                warnings.warn(f"{message} Such completions earn 0.", stacklevel=1)
        return [reward_of(results.get(pair)) for pair in pairs]

    def __call__(
        self,
        completions: Sequence[Completion],
        problem: Sequence[Source] | None = None,
        log_extra: Callable[[str, list[Any]], None] | None = None,
        **_: object,
    ) -> list[float | None]:
        """TRL's convention, in which each column of the data set is a keyword."""
        if problem is None:
            raise UsageError("The data set needs a column `problem`: a name, a path or the text.")
        rewards = self.grade(problem, completions)
        if log_extra is not None:
            log_extra("verdict", [_verdict(reward) for reward in rewards])
            log_extra("speed", [reward.speed for reward in rewards])
        return [reward.total for reward in rewards]

    def verl(self, **given: Any) -> dict[str, float] | list[dict[str, float]]:
        """verl's `compute_score`, for a batch or one sample. The ground truth is the problem."""
        if "solution_strs" in given:
            return self._scores(list(given["solution_strs"]), list(given["ground_truths"]))
        return self._scores([given["solution_str"]], [given["ground_truth"]])[0]

    def _scores(self, replies: list[str], problems: list[Source]) -> list[dict[str, float]]:
        """verl needs a number. In a batch, the mean of its group is no advantage either way."""
        self._pool()  # verl stops only if every sample raises, even those with no code
        rewards = self.grade(problems, replies)
        self._stop_if_nothing_runs([reward.result for reward in rewards if reward.result])
        earned: dict[Source, list[float]] = {problem: [] for problem in problems}
        for problem, reward in zip(problems, rewards, strict=True):
            if reward.total is not None:
                earned[problem].append(reward.total)
                self._recent.setdefault(problem, deque(maxlen=_RECENT_SCORES)).append(reward.total)

        def stand_in(problem: Source, reward: Reward) -> float:
            if not reward.correct:
                return fmean(earned[problem] or [0])
            # A pass of unknown speed. Asked for alone, the rest of its group came in earlier calls.
            return max(reward.correct, fmean(earned[problem] or self._recent.get(problem, [0])))

        return [
            {
                "score": stand_in(problem, reward) if reward.total is None else reward.total,
                "correct": reward.correct or 0.0,
                "speed": reward.speed or 0.0,
                "graded": float(reward.total is not None),
            }
            for problem, reward in zip(problems, rewards, strict=True)
        ]

    def _stop_if_nothing_runs(self, results: list[Result]) -> None:
        """A syntax error does not count as running: it is found without a compiler or a GPU."""
        for result in results:
            if party_of(result.failure) in ("machine", "problem", "request"):
                self._ungraded, self._last_fault = self._ungraded + 1, result.message
                warnings.warn(f"A solution could not be graded. {result.message}", stacklevel=1)
        if any(result.verdict in ("correct", "incorrect") for result in results):
            self._ungraded = 0
        if self._ungraded >= MOST_UNGRADED:
            raise MachineError(
                f"{self._ungraded} solutions could not be graded, and none ran in between. "
                f"The latest: {self._last_fault}"
            )

    def _pool(self) -> Pool:
        pool = shared_executor(*self._placement)
        if not self._had_device:
            wait_for(pool.machine())  # raises, or a wrong set-up would train on no rewards
            self._had_device = True
            warm(pool)
        return pool

    def _job(self, problem: Problem, solution: str) -> Job:
        return Job(task="evaluate", problem=problem, solution=solution, settings=self._settings)


def _text(completion: Completion) -> str:
    """Of chat messages, the model's last one."""
    text: object = completion
    if isinstance(completion, list | tuple) and all(isinstance(m, Mapping) for m in completion):
        said = [m.get("content") for m in completion if m.get("role") == "assistant"]
        text = (said[-1] if said else "") or ""
        if isinstance(text, list):
            text = "".join(part.get("text") or "" for part in text)
    if not isinstance(text, str):
        raise UsageError(f"A completion is text or a list of chat messages, not {text!r:.80}.")
    return well_formed(text)


def _verdict(reward: Reward) -> str:
    return reward.result.verdict if reward.result else "no_solution"
