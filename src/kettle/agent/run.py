"""Playing one episode in its folder, and a run of one episode for each of some problems."""

from collections.abc import Sequence
from contextlib import aclosing
from pathlib import Path

from kettle.agent.calls import ToolRunner
from kettle.agent.folder import check_unused, create_episode, create_run
from kettle.agent.journal import Journal, Observer
from kettle.agent.loop import Episode
from kettle.agent.model import Gate, Model
from kettle.agent.plan import Plan, resolve
from kettle.agent.prompts import Prompts
from kettle.agent.providers.table import open_model
from kettle.agent.retries import RetryingClient
from kettle.common.errors import UsageError
from kettle.executor.base import Executor, Progress
from kettle.executor.grader import Grader
from kettle.records.events import RESUMABLE, EpisodeEnded, EpisodeResumed
from kettle.records.job import Problem


async def play_episode(
    executor: Executor,
    model: Model,
    plan: Plan,
    problem: Problem,
    folder: Path,
    *,
    sample: int = 1,
    gate: Gate | None = None,
    observer: Observer | None = None,
    progress: Progress | None = None,
) -> EpisodeEnded:
    """Begin the episode in `folder`, or go on from the last event of its log.

    One that goes on keeps the problem, prompts and settings of its log; only the prices and the
    limits on one request are the plan's. A key or model name that the provider refuses raises
    `UsageError`, once that is logged. Cancelling the call logs the episode as interrupted.
    """
    machine = await executor.machine()
    if journal := Journal.read(folder, observer):
        ended, device = journal.state.ended, journal.state.started.machine.device
        if ended and ended.ending not in RESUMABLE:
            return ended
        if device.name != machine.device.name:
            raise UsageError(
                f"{folder} began on {device.name}, so it cannot go on with {machine.device.name}."
            )
        journal.record(EpisodeResumed())
    else:
        started = plan.first_event(problem, machine, folder.name, sample)
        journal = Journal.begin(folder, started, observer)
    episode = Episode(ToolRunner(Grader(executor), journal, Prompts(plan.prompts), progress))
    return await episode.play(RetryingClient(model, plan.budget, plan.model.prices, gate))


async def run_problems(
    executor: Executor,
    problems: Sequence[Problem],
    plan: Plan,
    folder: Path,
    *,
    observer: Observer | None = None,
    progress: Progress | None = None,
) -> dict[str, EpisodeEnded]:
    """Play one episode for each problem in turn, and return their endings by episode id.

    A plan that cannot work raises `UsageError` before anything is written or paid for.
    """
    check_unused(folder)
    async with aclosing(open_model(plan.model)) as model:
        machine = await executor.machine()
        plan = resolve(plan, model, machine, problems)
        create_run(folder, plan.run_record(machine))
        endings = {}
        for problem in problems:
            place = create_episode(folder, problem.name)
            endings[place.name] = await play_episode(
                executor, model, plan, problem, place, observer=observer, progress=progress
            )
        return endings
