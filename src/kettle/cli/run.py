"""kettle run: episodes, verdicts, report."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from kettle.cli.options import JsonFlag, Offers
from kettle.common.errors import KettleError, MachineError

if TYPE_CHECKING:
    from collections.abc import Awaitable

    from kettle.agent.plan import Plan
    from kettle.problems.selection import Selection
    from kettle.records.job import Placement, Problem
    from kettle.search.options import Search

INTERRUPTED_STATUS = 130

T = TypeVar("T")


def run_command(
    problems: Annotated[
        list[str],
        typer.Argument(metavar="PROBLEM...", help="Files, folders, built-in names or suites."),
    ],
    plan: "Plan",
    search: "Search",
    selection: "Selection",
    placement: Annotated["Placement", Offers(("device", "readable", "jobs"))],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The run folder; the same one resumes.", show_default="runs/TIME"
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Have a model write a kernel for each problem, grade it, and write a report."""
    from kettle.runs.folder import default_run_folder

    found = [problem for spec in problems for problem in selection.find(spec)]
    _run_and_report(found, plan, search, placement, out or default_run_folder(), as_json)


def _run_and_report(
    problems: "list[Problem]",
    plan: "Plan",
    search: "Search",
    placement: "Placement",
    folder: Path,
    as_json: bool,
) -> None:
    import asyncio

    from kettle.cli.progress import status_line
    from kettle.cli.run_view import RunView
    from kettle.executor.opening import open_executor
    from kettle.report.site import write_report
    from kettle.runs.folder import REPORT_FOLDER
    from kettle.scores.best_baseline import closing_lines
    from kettle.search.run import run_problems, winners

    # What stopped the run waits until the episodes so far have their report.
    stop: Exception | None = None
    endings = {}
    with (
        status_line() as status,
        open_executor(
            placement.device, jobs=placement.jobs, readable=placement.readable
        ) as executor,
    ):
        view = RunView(status)
        run = run_problems(executor, problems, plan, folder, search, watcher=view, progress=status)
        try:
            endings = asyncio.run(until_terminated(run))
            if any(end.ending in ("provider_error", "machine_error") for end in endings.values()):
                stop = typer.Exit(MachineError.exit_status)
        except (KeyboardInterrupt, asyncio.CancelledError):
            stop = typer.Exit(INTERRUPTED_STATUS)
        except KettleError as error:
            stop = error
    if view.has_episodes:
        report = write_report([folder], folder / REPORT_FOLDER)
        if as_json:
            view.print_json(folder, report)
        else:
            view.print_table(report)
        ends = winners(endings).items()
        for line in closing_lines({key: (end.best or end).result for key, end in ends}):
            typer.echo(line, err=as_json)
    if stop:
        raise stop


async def until_terminated(run: "Awaitable[T]") -> T:
    """Take SIGTERM, which schedulers send, as asyncio takes Ctrl-C: by cancelling the run."""
    import asyncio
    import signal
    import sys

    task = asyncio.ensure_future(run)
    if sys.platform != "win32":
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    return await task
