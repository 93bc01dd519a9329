"""Grading stored solutions into a run folder of their own. It resumes, as a sweep does."""

from collections.abc import Callable
from dataclasses import replace

from kettle.agent.episode import Episode
from kettle.backends.table import BACKENDS, choose_backend
from kettle.common.errors import UsageError
from kettle.executor.grader import Grader
from kettle.executor.groups import group_names, side_by_side, terms_key
from kettle.executor.pool import Pool
from kettle.problems.workloads import select_workloads
from kettle.records.job import Settings
from kettle.runs.episode_log import EpisodeLog
from kettle.runs.folder import RunFolder
from kettle.runs.run_file import RegradeRun, Row, plan_fields
from kettle.search.scheduler import EpisodeQueue, Scheduler
from kettle.search.tally import RunTally, RunWatcher
from kettle.search.terms import differences
from kettle.sweep.submissions import Submission, Submissions, read_submission
from kettle.sweep.toml_file import key_name


class Regrade:
    """The caller holds the lock of `folder`. `adjust` changes each episode's settings."""

    def __init__(
        self, submissions: Submissions, adjust: Callable[[Settings], Settings], folder: RunFolder
    ) -> None:
        self._submissions, self._adjust, self._folder = submissions, adjust, folder
        self._statuses, self.unreadable = folder.statuses()

    async def run(self, pool: Pool, watcher: RunWatcher) -> None:
        pool.raises_when_lost = True
        self._machine = machine = await pool.machine()
        ids = self._runnable()
        for note in (*self._submissions.notes, *self.unreadable.values()):
            watcher.note(note)
        rows, terms, self._texts = {}, [], {}
        for id_ in ids:
            self._check_terms(id_, submission := self._read(id_))
            start = submission.started
            rows[id_] = Row(start.label or start.model, start.backend, start.tool_set or "")
            terms.append(terms_key(start.problem, start.settings))
            self._texts[id_] = hash(submission.ended.solution)
        groups = group_names(terms)
        self._groups = dict(zip(ids, groups, strict=True))
        in_order = (ids[index] for index in side_by_side(groups))
        planned = {id_: self for id_ in in_order if id_ not in self.unreadable}
        self._folder.write(
            RegradeRun(
                origin=self._submissions.origin,
                left_out=self._submissions.left_out,
                environment=machine,
                **plan_fields(rows, self._statuses),
            )
        )
        tally = RunTally(ids, self._statuses)
        jobs = (await pool.capacity())[machine.device.name]
        self.queue = EpisodeQueue(jobs)
        await Scheduler(self._folder, self._statuses, pool, tally, watcher, jobs).run(planned)

    async def play(self, id_: str, scheduler: Scheduler) -> None:
        if id_ in self._statuses:  # cut short, with nothing in it to lose
            self._folder.discard(id_)
        submission = self._read(id_)
        log = EpisodeLog.begin(self._folder.log_path(id_), submission.started, scheduler.observe)
        # One that has been edited since the start may know a seed from the results.
        group = self._groups[id_] if hash(submission.ended.solution) == self._texts[id_] else None
        await Episode(log, Grader(scheduler.executor, group=group)).regrade(submission.ended)

    def _runnable(self) -> list[str]:
        backends, device = self._submissions.backends, self._machine.device
        names = set(filter(None, backends.values()))
        foreign = {name for name in names if not BACKENDS[name].runs_on(device.kind)}
        why = f"{' and '.join(sorted(foreign))} solutions do not run on {device.name}"
        unrunnable = [id_ for id_ in backends if backends[id_] in foreign]
        self._submissions.leave_out("backend", why, unrunnable)
        for name in names - foreign:
            choose_backend(name, device.kind, self._machine.versions)
        if ids := [id_ for id_ in backends if backends[id_] not in foreign]:
            return ids
        raise UsageError(f"There is nothing to grade: {why}. Choose another --device.")

    def _read(self, id_: str) -> Submission:
        submission = self._submissions.readers[id_](self._machine)
        settings = self._adjust(submission.started.settings)
        select_workloads(submission.started.problem, settings.sizes)
        started = submission.started.model_copy(update={"settings": settings})
        return replace(submission, started=started)

    def _check_terms(self, id_: str, wanted: Submission) -> None:
        """Refuses a folder in which the episode was graded on other terms."""
        if id_ in self._statuses and self._statuses[id_].is_finished:
            done = read_submission(self._folder.log_path(id_))
            for place, _, _ in differences(_terms(done), _terms(wanted)):
                raise UsageError(
                    f"{self._folder.path} holds {id_} graded with another {key_name(place)}. "
                    "Choose another folder with --out."
                )


def _terms(submission: Submission) -> dict[str, object]:
    return submission.started.model_dump(include={"model", "problem", "settings"}) | {
        "device": submission.started.machine.device.name,
        "solution": submission.ended.solution,
    }
