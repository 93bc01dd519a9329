"""`kettle run` and `optimize`: one model's episodes, one for each problem in turn."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

from kettle.agent.plan import Plan, resolve
from kettle.agent.providers.table import open_model
from kettle.common.files import safe_names
from kettle.executor.base import Executor, Progress
from kettle.records.baselines import with_the_strongest
from kettle.records.events import EpisodeEnded
from kettle.records.job import Problem
from kettle.runs.episode_log import read_start_and_end
from kettle.runs.folder import RunFolder
from kettle.search.models import ModelEpisode, ModelQueue
from kettle.search.scheduler import Scheduler
from kettle.search.tally import RunTally, RunWatcher


async def run_problems(
    executor: Executor,
    problems: Sequence[Problem],
    plan: Plan,
    out: Path,
    *,
    watcher: RunWatcher | None = None,
    progress: Progress | None = None,
) -> dict[str, EpisodeEnded]:
    """Returns the endings by episode id.

    A plan that cannot work raises `UsageError` before anything is written or paid for.
    """
    folder = RunFolder(out)
    folder.check_unused()
    async with aclosing(open_model(plan.model)) as model:
        machine = await executor.machine()
        plan = resolve(_with_default_baselines(plan, machine.device.kind), machine, problems)
        folder.create(plan.run_record(machine).model_copy(update={"planned": len(problems)}))
        queue = ModelQueue(concurrency=1, model=model, progress=progress)
        planned, taken = {}, set()
        for problem in problems:
            # Some file systems take no notice of case.
            id_ = next(name for name in safe_names(problem.name) if name.lower() not in taken)
            taken.add(id_.lower())
            planned[id_] = ModelEpisode(queue, plan, problem)
        tally = RunTally(planned, {})
        await Scheduler(folder, {}, executor, tally, watcher or RunWatcher(), 1).run(planned)
    if queue.fault:
        raise queue.fault
    return {id_: end for id_ in planned if (end := read_start_and_end(folder.log_path(id_))[1])}


def _with_default_baselines(plan: Plan, device_kind: str) -> Plan:
    if "baselines" in plan.settings.model_fields_set:
        return plan
    baselines = with_the_strongest(plan.settings.baselines, device_kind)
    return replace(plan, settings=plan.settings.model_copy(update={"baselines": baselines}))
