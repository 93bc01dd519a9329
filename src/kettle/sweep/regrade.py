"""Grading stored solutions into a run folder of their own. It resumes, as a sweep does."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from kettle.agent.calls import ToolRunner
from kettle.agent.journal import Journal
from kettle.agent.loop import Episode, ending_of
from kettle.agent.prompts import Prompts
from kettle.backends.table import BACKENDS, choose_backend
from kettle.common.errors import UsageError
from kettle.executor.grader import Grader
from kettle.executor.pool import Pool
from kettle.problems.workloads import select_workloads
from kettle.records.device import Machine
from kettle.records.events import EpisodeEnded, Event
from kettle.records.job import Settings
from kettle.runs.layout import EPISODES_FOLDER, EVENTS_FILE, RegradeRun
from kettle.sweep.changes import differences
from kettle.sweep.crew import together
from kettle.sweep.folder import (
    discard,
    read_start_and_last,
    read_stored,
    write_record,
)
from kettle.sweep.submissions import Submission, Submissions
from kettle.sweep.tally import Tally, Watcher
from kettle.sweep.toml_file import key_name


class Regrade:
    """The caller holds the lock of `folder`. `adjust` changes each episode's settings."""

    def __init__(
        self, submissions: Submissions, adjust: Callable[[Settings], Settings], folder: Path
    ) -> None:
        self._submissions, self._adjust, self._folder = submissions, adjust, folder
        self._stored, self.unreadable = read_stored(folder)

    async def run(self, pool: Pool, watcher: Watcher) -> None:
        pool.raises_when_lost = True
        machine = await pool.machine()
        ids = self._runnable(machine)
        for note in (*self._submissions.notes, *self.unreadable.values()):
            watcher.note(note)
        readable = (id_ for id_ in ids if id_ not in self.unreadable)
        pending = [id_ for id_ in readable if not self._is_done(self._read(id_, machine))]
        origin = self._submissions.origin
        write_record(self._folder, RegradeRun(origin=origin, planned=len(ids), environment=machine))
        tally = Tally(ids, self._stored)
        watcher.begin(tally)

        def observe(episode_id: str, event: Event) -> None:
            tally.count(event)
            watcher.observe(episode_id, event)

        async def serve(queue: Iterator[str]) -> None:
            for id_ in queue:
                if id_ in self._stored:  # cut short, with nothing in it to lose
                    discard(self._folder, id_)
                submission = self._read(id_, machine)
                place = self._folder / EPISODES_FOLDER / id_
                journal = Journal.begin(place, submission.started, observe)
                calls = ToolRunner(Grader(pool), journal, Prompts())
                with Episode(calls).logging_what_stops_it():
                    journal.record(await _grade(calls, submission.ended))

        queue, jobs = iter(pending), (await pool.capacity())[machine.device.name]
        await together(serve(queue) for _ in range(jobs))

    def _runnable(self, machine: Machine) -> list[str]:
        backends, device = self._submissions.backends, machine.device
        names = set(filter(None, backends.values()))
        foreign = {name for name in names if not BACKENDS[name].runs_on(device.kind)}
        why = f"{' and '.join(sorted(foreign))} solutions do not run on {device.name}"
        self._submissions.leave_out(why, [id_ for id_ in backends if backends[id_] in foreign])
        for name in names - foreign:
            choose_backend(name, device.kind, machine.versions)
        if ids := [id_ for id_ in backends if backends[id_] not in foreign]:
            return ids
        raise UsageError(f"There is nothing to grade: {why}. Choose another --device.")

    def _read(self, id_: str, machine: Machine) -> Submission:
        submission = self._submissions.readers[id_](machine)
        settings = self._adjust(submission.started.settings)
        select_workloads(submission.started.problem, settings.sizes)
        started = submission.started.model_copy(update={"settings": settings})
        return replace(submission, started=started)

    def _is_done(self, wanted: Submission) -> bool:
        """Refuses a folder in which the episode was graded on other terms."""
        id_ = wanted.started.episode_id
        log = self._folder / EPISODES_FOLDER / id_ / EVENTS_FILE
        if id_ not in self._stored or not self._stored[id_].is_finished:
            return False
        match read_start_and_last(log):
            case (started, EpisodeEnded() as ended):
                for place, _, _ in differences(_terms(Submission(started, ended)), _terms(wanted)):
                    raise UsageError(
                        f"{self._folder} holds {id_} graded with another {key_name(place)}. "
                        "Choose another folder with --out."
                    )
        return True


def _terms(submission: Submission) -> dict[str, object]:
    return submission.started.model_dump(include={"model", "problem", "settings"}) | {
        "device": submission.started.machine.device.name,
        "solution": submission.ended.solution,
    }


async def _grade(calls: ToolRunner, old: EpisodeEnded) -> EpisodeEnded:
    if old.solution is None:  # an old result would name the old device
        return EpisodeEnded(ending=old.ending, message=old.message)
    result = (await calls.grade(old.solution)).result
    ending = ending_of(result)
    return EpisodeEnded(
        ending=old.ending if old.fallback and ending == "submitted" else ending,
        message=result.message,
        result=result,
        solution=old.solution,
        fallback=old.fallback,
    )
