"""`kettle run` and `optimize`: one model's search for each problem's kernel. It resumes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path

from kettle.agent.plan import Plan, resolve
from kettle.agent.prompts import Prompts
from kettle.agent.providers.table import open_model
from kettle.common.errors import UsageError
from kettle.common.files import safe_names
from kettle.executor.base import Executor, Progress
from kettle.records.baselines import with_the_strongest
from kettle.records.device import Machine
from kettle.records.events import EpisodeEnded, Event, StartingPoint
from kettle.records.job import Problem
from kettle.report.site import check_site
from kettle.runs.candidate import rank
from kettle.runs.episode_log import EpisodeLog, NotBegun
from kettle.runs.folder import MENDING, RunFolder
from kettle.runs.run_file import Row, Run, SearchTerms, plan_fields
from kettle.search.models import ModelEpisode, ModelQueue
from kettle.search.notes import notes_on
from kettle.search.options import USUAL_CONCURRENCY, Search
from kettle.search.scheduler import Scheduler
from kettle.search.strategies.strategy import Step
from kettle.search.strategies.table import STRATEGIES
from kettle.search.tally import RunTally, RunWatcher
from kettle.search.terms import changed_term, problem_terms, templates_digest


async def run_problems(
    executor: Executor,
    problems: Sequence[Problem],
    plan: Plan,
    out: Path,
    search: Search | None = None,
    *,
    watcher: RunWatcher | None = None,
    progress: Progress | None = None,
) -> dict[str, EpisodeEnded]:
    """Returns the endings by episode id, those of earlier starts included.

    A plan that cannot work raises `UsageError` before anything is written or paid for.
    """
    folder, search = RunFolder(out), search or Search()
    _stored_run(folder)
    check_site(folder.report)
    async with aclosing(open_model(plan.model)) as model:
        machine = await executor.machine()
        plan = _with_default_baselines(plan, machine.device.kind)
        plan = resolve(plan, machine, problems, caps_cost=bool(search.max_total_cost_usd))
        queue = ModelQueue(
            concurrency=search.concurrency or max(USUAL_CONCURRENCY, search.samples),
            model=model,
            needs_token_counts=bool(search.max_total_tokens or search.max_total_cost_usd),
            progress=progress,
        )
        with folder.locked(Run):
            run = _Run(folder, _by_key(problems), plan, search, queue, watcher or RunWatcher())
            endings = await run.play(executor, machine)
    if queue.fault:
        raise queue.fault
    if run.unreadable:
        raise UsageError("\n".join(run.unreadable.values()))
    return endings


def problem_key(episode_id: str) -> str:
    """The id of that problem's first episode."""
    return episode_id.partition(".")[0]


def winners(endings: Mapping[str, EpisodeEnded]) -> dict[str, EpisodeEnded]:
    """By problem, the ending with the best kernel; failing that, one with a verdict."""

    def order(ended: EpisodeEnded) -> tuple[float, bool]:
        speedup = ended.best.result.speedup if ended.best else None
        return rank(bool(ended.best), speedup), not ended.result

    found: dict[str, EpisodeEnded] = {}
    for id_, ended in endings.items():
        key = problem_key(id_)
        found[key] = min(found.get(key, ended), ended, key=order)
    return found


class _Run(RunWatcher):
    """Keeps each problem's logs for the strategy, and run.json's plan as that grows."""

    def __init__(
        self,
        folder: RunFolder,
        problems: dict[str, Problem],
        plan: Plan,
        search: Search,
        queue: ModelQueue,
        watcher: RunWatcher,
    ) -> None:
        self._folder, self._problems, self._plan, self._search = folder, problems, plan, search
        self._queue, self._watcher = queue, watcher
        self._logs: defaultdict[str, dict[str, EpisodeLog]] = defaultdict(dict)  # by problem, by id
        self._rows: dict[str, Row] = {}  # of every episode that has been named
        self.unreadable: dict[str, str] = {}  # what to say of each such log, by id

    async def play(self, executor: Executor, machine: Machine) -> dict[str, EpisodeEnded]:
        self._record = self._take_up(machine)
        statuses, _ = self._folder.statuses()
        self._read_logs()
        for key in self._problems:
            self._steps(key)
            for log in self._logs_of(key):
                self._watcher.recall(log)
        self._tally = RunTally(self._rows, statuses)
        self._write_plan()
        places, cap = self._queue.concurrency, partial(self._search.reached_cap, self._tally)
        self._watcher.begin(self._tally)
        scheduler = Scheduler(self._folder, statuses, executor, self._tally, self, places, cap)
        # A problem's next steps follow from all of its logs.
        held_up = set(map(problem_key, self.unreadable))
        await scheduler.search(partial(self._next, k) for k in self._problems if k not in held_up)
        if (reached := cap()) and any(map(self._steps, self._problems)):
            self._watcher.note(f"{reached} Raise it and run again in {self._folder.path} to go on.")
        logs = [log for key in self._problems for log in self._logs_of(key)]
        return {log.started.episode_id: log.ended for log in logs if log.ended}

    def observe(self, log: EpisodeLog, event: Event) -> None:
        id_ = log.started.episode_id
        self._logs[problem_key(id_)][id_] = log
        self._watcher.observe(log, event)

    def _take_up(self, machine: Machine) -> Run:
        """This start's run.json. Changed terms are refused once the folder holds work."""
        plan, stored = self._plan, _stored_run(self._folder)
        problems = {key: problem_terms(each, plan.start) for key, each in self._problems.items()}
        terms = SearchTerms(
            **self._search.model_dump(include={"strategy", "samples", "rounds"}),
            fallback=plan.fallback,
            hide_speedup=plan.hide_speedup,
            prompts=templates_digest(plan.prompts),
            problems=(stored.search.problems if stored and stored.search else {}) | problems,
        )
        record = plan.run_record(machine).model_copy(update={"search": terms})
        statuses, unreadable = self._folder.statuses()
        if stored and (change := changed_term(stored, record)):
            if unreadable or any(status.holds_work for status in statuses.values()):
                raise UsageError(
                    f"{change}, but {self._folder.path} holds episodes from before that. "
                    "Put it back, or choose another run folder."
                )
            for id_ in statuses:
                self._folder.discard(id_)
        return record

    def _read_logs(self) -> None:
        for path in self._folder.logs():
            id_, key = path.parent.name, problem_key(path.parent.name)
            try:
                log = self._logs[key][id_] = EpisodeLog.read(path)
            except NotBegun:
                continue
            except UsageError as error:
                self.unreadable[id_] = f"{key} is held up: {error} {MENDING}"
            else:
                self._rows[id_] = self._row(log.started.round)

    def _next(self, key: str) -> dict[str, ModelEpisode]:
        steps = self._steps(key, tell=True)
        if self._tally.planned < len(self._rows):
            self._write_plan()
        return {id_: self._episode(self._problems[key], step) for id_, step in steps.items()}

    def _steps(self, key: str, *, tell: bool = False) -> dict[str, Step]:
        steps, early_stop = STRATEGIES[self._search.strategy](self._search, self._logs_of(key))
        if early_stop and tell:
            self._watcher.note(f"{self._problems[key].name}: stopping early, since {early_stop}.")
        named = {_episode_id(key, step): step for step in steps}
        self._rows |= {id_: self._row(step.round) for id_, step in named.items()}
        return named

    def _episode(self, problem: Problem, step: Step) -> ModelEpisode:
        plan, start, notes = self._plan, step.start, ""
        if self._search.rounds > 1:
            notes = Prompts(plan.prompts).notes(notes_on(step.told_of, start))
        plan = replace(plan, label=self._label(step.round), round=step.round, notes=notes)
        if start:
            point = StartingPoint(source=start.solution)
            plan = replace(plan, start=point, parent=start.started.episode_id)
        return ModelEpisode(self._queue, plan, problem, step.sample)

    def _label(self, round_: int) -> str | None:
        """A later round is scored apart, since its episodes are no independent samples."""
        return f"{self._plan.model.spec}, round {round_}" if round_ > 1 else self._plan.label

    def _row(self, round_: int) -> Row:
        plan = self._plan
        return Row(self._label(round_) or plan.model.spec, str(plan.backend), plan.tool_set)

    def _logs_of(self, key: str) -> list[EpisodeLog]:
        logs = self._logs[key].values()
        return sorted(logs, key=lambda log: (log.started.round, log.started.sample))

    def _write_plan(self) -> None:
        self._tally.planned = len(self._rows)
        self._folder.write(self._record.model_copy(update=plan_fields(self._rows, ())))


def _with_default_baselines(plan: Plan, device_kind: str) -> Plan:
    if "baselines" in plan.settings.model_fields_set:
        return plan
    baselines = with_the_strongest(plan.settings.baselines, device_kind)
    return replace(plan, settings=plan.settings.model_copy(update={"baselines": baselines}))


def _stored_run(folder: RunFolder) -> Run | None:
    """Refuses one that does not tell its terms, such as that of an MCP session."""
    if (stored := folder.read(Run)) and not stored.search:
        folder.check_unused()
    return stored


def _by_key(problems: Sequence[Problem]) -> dict[str, Problem]:
    keyed, taken = {}, set()
    for problem in problems:
        # Some file systems take no notice of case.
        key = next(name for name in safe_names(problem.name) if name.lower() not in taken)
        taken.add(key.lower())
        keyed[key] = problem
    return keyed


def _episode_id(key: str, step: Step) -> str:
    """No key holds a dot, so this is no other problem's."""
    return key if (step.round, step.sample) == (1, 1) else f"{key}.r{step.round}s{step.sample}"
