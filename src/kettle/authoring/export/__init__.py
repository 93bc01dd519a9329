"""Kernels as modules that need no kettle.

candidates.py finds them, and checks.py grades them again. verification.py establishes a guard, with
cases.py, and dimensions.py and ladder.py for the sizes. folder.py writes all that down. sol.py
writes SOL-ExecBench's solution.json instead.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kettle.authoring.export.checks import Offer, verify
from kettle.authoring.export.folder import Verified, check_free, module_name, write_folder
from kettle.authoring.export.sol import export_solution
from kettle.authoring.export.verification import Unfit
from kettle.common.errors import UsageError, spell
from kettle.common.text import slug
from kettle.executor.base import Executor, Progress
from kettle.records.job import Settings
from kettle.records.result import Result

_MOST_TRIED = 3  # each costs a stock build


@dataclass(frozen=True)
class Export:
    problem: str
    module: Path | None  # None: none of its kernels is fit to export
    record: Verified | None  # only a module has one
    warnings: tuple[str, ...]
    result: Result | None = None  # of the last check


def plan_folders(
    candidates: dict[str, list[Offer]], out: Path, *, overwrite: bool
) -> dict[Path, list[Offer]]:
    """A folder for each problem, whose name can be part of a module's."""

    def word(text: str) -> str:
        return slug(text.lower(), "_")[-80:].strip("_") or "problem"

    short = [word(name.rpartition("/")[2]) for name in candidates]
    folders: dict[Path, list[Offer]] = {}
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
    candidates: list[Offer],
    folder: Path,
    executor_for: Callable[[str], Executor],
    progress: Progress | None,
    given: Settings,
    *,
    overwrite: bool,
    form: str = "module",
) -> Export:
    """Write the fastest that passes the checks. `executor_for` takes the run's kind of device."""
    if form not in ("module", "sol"):
        raise UsageError(f"{spell('format')} is module or sol, not {form!r}.")
    name, notes = candidates[0].problem.name, []
    for offer in candidates[:_MOST_TRIED]:
        executor = executor_for(offer.device_kind)
        try:
            if form == "sol":
                path, result = await export_solution(offer, folder, executor, progress, given)
                if result.format_verdict and result.format_verdict.passed is False:
                    notes.append(f"{name}: it is correct, but fails the benchmark's own tolerance.")
                return Export(name, path, None, tuple(notes), result)
            checked = await verify(offer, executor, progress or (lambda _: None), given)
        except Unfit as unfit:
            notes.append(f"{name}: a kernel of {offer.origin} is left out. {unfit}")
            continue
        record = write_folder(folder, offer, checked, overwrite=overwrite)
        notes += [f"{name}: {warning}" for warning in record.warnings]
        return Export(
            name, folder / f"{module_name(folder)}.py", record, tuple(notes), checked.result
        )
    return Export(name, None, None, tuple(notes))
