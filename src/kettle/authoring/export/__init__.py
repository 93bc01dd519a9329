"""The best kernels of a run, as modules that need no kettle."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kettle.authoring.export.checks import Unfit, verify
from kettle.authoring.export.folder import Verified, check_free, module_name, write_folder
from kettle.common.errors import UsageError
from kettle.common.text import slug
from kettle.executor.base import Executor, Progress
from kettle.records.job import Settings
from kettle.records.result import Result
from kettle.runs.candidate import Candidate

_MOST_TRIED = 3  # each costs a stock build


@dataclass(frozen=True)
class Export:
    problem: str
    module: Path | None  # None: none of its kernels is fit to export
    record: Verified | None
    warnings: tuple[str, ...]
    result: Result | None = None  # of the last check


def plan_folders(
    candidates: dict[str, list[Candidate]], out: Path, *, overwrite: bool
) -> dict[Path, list[Candidate]]:
    """A folder for each problem, whose name can be part of a module's."""

    def word(text: str) -> str:
        return slug(text.lower(), "_")[-80:].strip("_") or "problem"

    short = [word(name.rpartition("/")[2]) for name in candidates]
    folders: dict[Path, list[Candidate]] = {}
    for stem, (name, kernels) in zip(short, candidates.items(), strict=True):
        folder = out / (stem if short.count(stem) == 1 else word(name))
        if folder in folders:
            folder = out / f"{folder.name}_{len(folders)}"
        check_free(folder, overwrite=overwrite)
        folders[folder] = kernels
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot make the folder {out}: {error.strerror}.") from error
    return folders


async def export_best(
    candidates: list[Candidate],
    folder: Path,
    executor_for: Callable[[str], Executor],
    progress: Progress | None,
    given: Settings,
    *,
    overwrite: bool,
) -> Export:
    """Write the fastest that passes the checks. `executor_for` takes the run's kind of device."""
    name, notes = candidates[0].started.problem.name, []
    for candidate in candidates[:_MOST_TRIED]:
        executor = executor_for(candidate.started.machine.device.kind)
        try:
            checked = await verify(candidate, executor, progress or (lambda _: None), given)
        except Unfit as unfit:
            notes.append(f"{name}: a kernel of {candidate.started.episode_id} is left out. {unfit}")
            continue
        record = write_folder(folder, candidate, checked, overwrite=overwrite)
        notes += [f"{name}: {warning}" for warning in record.warnings]
        return Export(
            name, folder / f"{module_name(folder)}.py", record, tuple(notes), checked.result
        )
    return Export(name, None, None, tuple(notes))
