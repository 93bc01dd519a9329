"""kettle regrade: a run's submissions, or a folder of solutions, graded into a new run folder."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kettle.backends.table import BACKENDS
from kettle.cli.options import JsonFlag
from kettle.common.errors import UsageError

if TYPE_CHECKING:
    from kettle.problems.selection import Selection
    from kettle.records.job import Placement, Settings
    from kettle.sweep.submissions import Submissions


def regrade_command(
    source: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run folder, or a folder of solution files.")
    ],
    settings: "Settings",
    placement: "Placement",
    selection: "Selection",
    problems: Annotated[
        str | None, typer.Option(metavar="PATH", help="For solution files: their problems.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The new run folder; resumes.", show_default="runs/TIME"),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Grade stored solutions again. Settings stay as they were, but for the options given."""
    from kettle.cli.sweep_view import SweepView
    from kettle.executor.opening import open_executor
    from kettle.runs.folder import RunFolder, default_run_folder
    from kettle.runs.run_file import RegradeRun
    from kettle.sweep.regrade import Regrade

    submissions = _find(source, problems, selection)
    folder = out or default_run_folder()
    if folder.resolve() == source.resolve():
        raise UsageError("A regrade leaves the originals as they are. Give --out another folder.")
    devices = {BACKENDS[name].device for name in submissions.backends.values() if name}
    device = "cpu" if placement.device == "auto" and devices == {"cpu"} else placement.device
    view = SweepView(folder, f"Run it again with --out {folder} to go on")
    with RunFolder(folder).locked(RegradeRun):
        regrade = Regrade(
            submissions,
            lambda old: old.model_copy(update={"timing": True}).updated(settings),
            RunFolder(folder),
        )
        with open_executor(device, **placement.model_dump(exclude={"device"})) as pool:
            view.follow(regrade.run(pool, view))
        view.conclude(as_json, bool(regrade.unreadable))


def _find(source: Path, problems: str | None, selection: "Selection") -> "Submissions":
    from kettle.runs.folder import EPISODES_FOLDER
    from kettle.sweep.submissions import of_files, of_run

    if not source.is_dir():
        raise UsageError(f"{source} is not a folder. `kettle eval` grades a single file.")
    if (source / EPISODES_FOLDER).is_dir():
        if problems is not None or selection.model_fields_set:
            raise UsageError("A run holds its own problems, so it takes no choice of them.")
        return of_run(source)
    if problems is None:
        raise UsageError(
            f"{source} holds no run. If it holds solution files, name their problems' folder or "
            "suite with --problems."
        )
    return of_files(source, selection.find(problems))
