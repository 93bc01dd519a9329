"""What a run folder's run.json holds, for each kind of run."""

from typing import Literal

from kettle.records.base import Record
from kettle.records.device import Machine
from kettle.records.events import Budget, ModelOptions, Timestamped
from kettle.records.job import Settings


class Run(Timestamped):
    """The run.json of one model on some problems."""

    format_version: Literal[1] = 1
    model: str
    model_options: ModelOptions = ModelOptions()
    backend: str
    tools: tuple[str, ...]
    settings: Settings
    budget: Budget
    environment: Machine


class SweptModel(ModelOptions):
    model: str


class SweptProblem(Record):
    """Texts are kept as SHA-256 digests."""

    source: str
    start_from: str | None = None
    source_gpu: str | None = None


class SweepTerms(Record):
    """All that gives a sweep's episodes their meaning, under the config's own keys."""

    settings: Settings
    budget: Budget
    fallback: bool
    hide_speedup: bool
    prompts: str | None  # a digest of the user's templates
    models: dict[str, SweptModel]  # by label
    problems: dict[str, SweptProblem]  # by name


class SweepRun(SweepTerms, Timestamped):
    """The run.json of a sweep, as of its latest start."""

    format_version: Literal[1] = 1
    kind: Literal["sweep"] = "sweep"
    planned: int
    environment: Machine


class RegradeRun(Timestamped):
    """The run.json of a regrade. Its episodes' logs hold their settings."""

    format_version: Literal[1] = 1
    kind: Literal["regrade"] = "regrade"
    origin: str  # the name of the folder that the solutions came from
    planned: int
    environment: Machine
