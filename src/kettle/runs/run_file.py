"""What a run folder's run.json holds, for each kind of run."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from kettle.records.base import Record
from kettle.records.device import Machine
from kettle.records.events import Budget, ModelOptions, Timestamped
from kettle.records.job import Settings

# Why a regrade left something out.
Omission = Literal["backend", "no_file", "no_problem", "unfinished"]


class Row(NamedTuple):
    """What tells one run's rows of a leaderboard apart."""

    label: str
    backend: str
    tool_set: str


class PlannedRow(Record):
    label: str
    backend: str
    tool_set: str
    episodes: int

    @property
    def row(self) -> Row:
        return Row(self.label, self.backend, self.tool_set)


class Planned(Timestamped):
    """What a run set out to do, so that its scores can tell whether it is whole."""

    planned: int | None = None  # episodes
    rows: tuple[PlannedRow, ...] = ()
    strays: tuple[str, ...] = ()  # episodes in the folder that an earlier plan left there


def plan_fields(rows: Mapping[str, Row], stored: Iterable[str]) -> dict[str, Any]:
    """Those of `Planned`, from each planned episode's row, by id, and the ids in the folder."""
    counts = Counter(rows.values())
    return {
        "planned": len(rows),
        "rows": tuple(PlannedRow(**row._asdict(), episodes=n) for row, n in counts.items()),
        "strays": tuple(id_ for id_ in stored if id_ not in rows),
    }


class SweptProblem(Record):
    """Texts are kept as SHA-256 digests."""

    source: str
    start_from: str | None = None
    source_gpu: str | None = None


class SearchTerms(Record):
    """What `kettle run` needs to know in order to resume, beside the rest of its run.json."""

    strategy: str
    samples: int
    rounds: int
    fallback: bool
    hide_speedup: bool
    prompts: str | None  # a digest of the user's templates
    problems: dict[str, SweptProblem]  # by the id of the first episode


class Run(Planned):
    """The run.json of one model on some problems."""

    format_version: Literal[1] = 1
    model: str
    model_options: ModelOptions = ModelOptions()
    backend: str
    tools: tuple[str, ...]
    settings: Settings
    budget: Budget
    environment: Machine
    search: SearchTerms | None = None  # None: it cannot be resumed


class SweptModel(ModelOptions):
    model: str


class SweepTerms(Record):
    """All that gives a sweep's episodes their meaning, under the config's own keys."""

    settings: Settings
    budget: Budget
    fallback: bool
    hide_speedup: bool
    prompts: str | None  # a digest of the user's templates
    models: dict[str, SweptModel]  # by label
    problems: dict[str, SweptProblem]  # by name


class SweepRun(SweepTerms, Planned):
    """The run.json of a sweep, as of its latest start."""

    format_version: Literal[1] = 1
    kind: Literal["sweep"] = "sweep"
    tool_sets_edition: int = 1  # what the names in its config meant when it began
    planned: int
    environment: Machine


class RegradeRun(Planned):
    """The run.json of a regrade. Its episodes' logs hold their settings."""

    format_version: Literal[1] = 1
    kind: Literal["regrade"] = "regrade"
    origin: str  # the name of the folder that the solutions came from
    planned: int
    left_out: dict[Omission, int] | None = None  # None: an earlier release did not count it
    environment: Machine
