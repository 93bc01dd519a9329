"""The scheduler and the ranking, with no judge."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from kettle.records.events import EpisodeEnded
from kettle.records.result import Result
from kettle.runs.candidate import Candidate, ranked
from kettle.runs.episode_log import EpisodeLog
from kettle.runs.folder import RunFolder
from kettle.search.scheduler import EpisodeQueue, Scheduler
from kettle.search.tally import RunTally, RunWatcher

((_, STORED),) = RunFolder(Path(__file__).parents[1] / "fixtures" / "run_v1").episodes()


@dataclass
class Ending:
    queue: EpisodeQueue
    ending: str
    played: list

    async def play(self, id_, scheduler):
        self.played.append(id_)
        log = EpisodeLog.begin(scheduler.folder.log_path(id_), STORED.started, scheduler.observe)
        log.record(EpisodeEnded(ending=self.ending, message=""))


def play(path, endings):
    folder, queue, played = RunFolder(path), EpisodeQueue(2), []
    planned = {id_: Ending(queue, ending, played) for id_, ending in endings.items()}
    statuses, _ = folder.statuses()
    scheduler = Scheduler(folder, statuses, None, RunTally(planned, statuses), RunWatcher(), 2)
    asyncio.run(scheduler.run(planned))
    return played


def test_a_fault_is_taken_up_at_the_next_start_and_before_new_work(tmp_path):
    endings = {"a": "gave_up", "b": "provider_error"}

    assert play(tmp_path, endings) == ["a", "b"]
    assert play(tmp_path, {"c": "gave_up", **endings}) == ["b", "c"]


def test_timed_kernels_rank_before_untimed_ones_and_failures_come_last():
    timed = STORED.result
    faster = timed.model_copy(update={"timing": timed.timing.model_copy(update={"speedup": 1e6})})
    results = [
        ("wrong", Result(verdict="incorrect", reason="wrong_output", message="")),
        ("untimed", timed.model_copy(update={"timing": None})),
        ("slow", timed),
        ("fast", timed),
        ("fast", faster),
    ]
    best = ranked(Candidate(STORED.started, *each) for each in results)

    assert [each.solution for each in best] == ["fast", "slow", "untimed", "wrong"]
    assert best[0].speedup == 1e6
