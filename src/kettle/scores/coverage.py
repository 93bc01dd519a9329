"""What a run set out to do and has no log of: episodes not started, and what a regrade left out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

from kettle.common import units
from kettle.common.errors import UsageError
from kettle.runs.folder import RUN_FILE, RunFolder
from kettle.runs.run_file import Omission, RegradeRun, Row, Run, SweepRun
from kettle.scores.summary import Entrant, Summary

_OMISSIONS: dict[Omission, tuple[str, str]] = {
    "backend": ("solution", "for a backend that the device lacks"),
    "no_file": ("problem", "with no file"),
    "no_problem": ("file", "named for no problem"),
    "unfinished": ("episode", "that the original run did not finish"),
}


@dataclass(frozen=True)
class Coverage:
    """Of one run. None stands for what its run.json does not tell."""

    run: str
    planned: int | None = None
    not_started: int | None = None
    by_row: dict[Row, int] = field(default_factory=dict)  # `not_started`, where it can be split
    absent: tuple[str, ...] = ()  # models with no episode at all, and so with no row
    left_out: dict[Omission, int] | None = field(default_factory=dict)
    is_readable: bool = True

    def not_started_of(self, entrant: Entrant) -> int | None:
        return self.by_row.get(_row(entrant), 0 if self.by_row or self.not_started == 0 else None)

    def left_out_for(self, why: Omission) -> int | None:
        return None if self.left_out is None else self.left_out.get(why, 0)

    @property
    def warnings(self) -> list[str]:
        if not self.is_readable:
            return [f"{self.run}/{RUN_FILE} cannot be read, so the run may not be whole."]
        said = []
        if self.not_started:
            absent = f" None was started for {', '.join(self.absent)}." if self.absent else ""
            planned = units.count(self.planned, "planned episode")
            said.append(
                f"{self.run} is not whole: {self.not_started:,} of {planned} not started.{absent}"
            )
        if omitted := [
            f"{units.count(count, noun)} {which}"
            for why, (noun, which) in _OMISSIONS.items()
            if (count := self.left_out_for(why))
        ]:
            said.append(f"{self.run} leaves out {'; '.join(omitted)}. No score counts them.")
        return said


def read_coverage(runs: dict[str, Path], episodes: Sequence[Summary]) -> dict[str, Coverage]:
    """By the run's name."""
    found = {}
    for run, folder in runs.items():
        own = [episode for episode in episodes if episode.entrant.run == run]
        try:
            found[run] = _coverage(run, RunFolder(folder).record(), own)
        except UsageError:
            found[run] = Coverage(run, is_readable=False)
    return found


def _coverage(
    run: str, record: Run | SweepRun | RegradeRun | None, episodes: Sequence[Summary]
) -> Coverage:
    if record is None or record.planned is None:
        return Coverage(run)
    strays = set(record.strays)
    started = Counter(_row(episode.entrant) for episode in episodes if episode.id not in strays)
    recorded = Counter({each.row: each.episodes for each in record.rows})
    planned = recorded or _even_split(record, record.planned, started)
    by_row = {row: max(0, count - started[row]) for row, count in planned.items()}
    not_started = sum(by_row.values()) if planned else max(0, record.planned - started.total())
    begun = {episode.entrant.model for episode in episodes}
    absent = tuple(dict.fromkeys(row.label for row in planned if row.label not in begun))
    left_out = record.left_out if isinstance(record, RegradeRun) else {}
    return Coverage(run, record.planned, not_started, by_row, absent, left_out)


def _even_split(
    record: Run | SweepRun | RegradeRun, planned: int, started: Counter[Row]
) -> Counter[Row]:
    """For a run.json with only a total. A sweep is a grid, so its rows are of one length."""
    rows = list(started)
    if isinstance(record, SweepRun):
        backends, tool_sets = {row.backend for row in rows}, {row.tool_set for row in rows}
        rows = [Row(*each) for each in product(record.models, backends, tool_sets)]
    elif len(rows) > 1:
        return Counter()
    if not rows or planned % len(rows):
        return Counter()
    even = Counter(dict.fromkeys(rows, planned // len(rows)))
    return even if started <= even else Counter()  # else the config has shrunk


def _row(entrant: Entrant) -> Row:
    return Row(entrant.model, entrant.backend, entrant.tool_set)
