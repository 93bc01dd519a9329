"""From a config file to the episodes that it asks for. Nothing is run, sent or written."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kettle.agent.model import ModelConfig
from kettle.agent.plan import Plan
from kettle.agent.prompts import check_templates
from kettle.agent.providers.table import find_provider, spec_forms
from kettle.common.errors import UsageError
from kettle.common.text import slug
from kettle.executor.host import select_device
from kettle.problems.formats.table import FORMATS
from kettle.problems.solutions import read_solution
from kettle.problems.source import clean_solution
from kettle.problems.workloads import select_workloads
from kettle.records.events import StartingPoint
from kettle.records.job import Problem, Settings
from kettle.records.tool_sets import TOOL_SETS_EDITION, as_first_named, as_named_now
from kettle.search.terms import digest
from kettle.sweep.config import MAX_EPISODES, PLAN_KEYS, ModelEntry, ProblemsEntry, SweepConfig
from kettle.sweep.solution_files import match_solutions
from kettle.sweep.toml_file import TomlFile, suggest
from kettle.tools.table import ONE_SHOT, TOOL_SETS, TOOLS, select_tools


@dataclass(frozen=True)
class SweptTask:
    problem: Problem
    start: StartingPoint | None


@dataclass(frozen=True, slots=True)
class Cell:
    """One episode of the grid."""

    label: str
    problem: str
    backend: str | None  # None: not known before the device is
    tools: str
    sample: int
    edition: int = TOOL_SETS_EDITION  # of the names of tool sets, when its sweep began

    @property
    def id(self) -> str:
        tools = as_first_named(self.tools) if self.edition == 1 else self.tools
        return episode_id(self.label, self.problem, str(self.backend), tools, str(self.sample))


def episode_id(*names: str) -> str:
    """Safe in a path, a URL and a shell. The digest keeps apart what the shortening does not."""
    return "-".join([*filter(None, map(_words, names)), digest(*names)[:8]])


@cache
def _words(name: str) -> str:
    return slug(name)[:40]


class Sweep:
    """A config whose every value has been checked as far as it can be with no device and no key."""

    def __init__(self, file: TomlFile, config: SweepConfig, out: Path | None = None) -> None:
        self.file, self.config = file, config
        self.folder = out or self.path_of(config.out or str(Path("runs", file.path.stem)))
        self.prompts = self.path_of(config.prompts) if config.prompts else None
        self.models: dict[str, ModelEntry] = {}  # by label
        self.tasks: dict[str, SweptTask] = {}  # by the problem's name
        self._check_top()
        for index, model in enumerate(config.models):
            self._add_model(index, model)
        for index, problems in enumerate(config.problems):
            self._add_problems(index, problems)
        sides = (self.models, self.tasks, config.backends or [None], config.tools)
        if (count := math.prod(map(len, sides)) * config.samples) > MAX_EPISODES:
            limit = f"That makes {count:,} episodes, and a sweep takes up to {MAX_EPISODES:,}."
            raise UsageError(file.say(("samples",), limit))

    def path_of(self, text: str | Path) -> Path:
        """From the config's folder, so that a sweep resumes from any working folder."""
        return self.file.path.parent / os.path.expanduser(text)  # noqa: PTH111 (it never raises)

    def cells(
        self, default_backend: str | None, edition: int = TOOL_SETS_EDITION
    ) -> Iterator[Cell]:
        """Sample by sample, so that a sweep which stops early covers the most problems."""
        config = self.config
        for sample, problem, backend, tools, label in itertools.product(
            range(1, config.samples + 1),
            self.tasks,
            config.backends or [default_backend],
            map(as_named_now, config.tools) if edition == 1 else config.tools,
            self.models,
        ):
            yield Cell(label, problem, backend, tools, sample, edition)

    def model_config(self, label: str) -> ModelConfig:
        entry = self.models[label]
        kind, _, name = entry.model.partition("/")
        takes_path = (provider := find_provider(entry.model)) and provider.recording
        spec = f"{kind}/{self.path_of(name)}" if takes_path else entry.model
        return ModelConfig(spec=spec, **entry.model_dump(include=set(ModelConfig.model_fields)))

    def plan(self, cell: Cell) -> Plan:
        config, budget = self.config, self.config.budget
        if timeout_s := self.models[cell.label].request_timeout_s:
            budget = budget.model_copy(update={"request_timeout_s": timeout_s})
        return Plan(
            model=self.model_config(cell.label),
            backend=cell.backend,
            tools=cell.tools,
            settings=config.settings,
            budget=budget,
            start=self.tasks[cell.problem].start,
            label=cell.label,
            **config.model_dump(include=set(PLAN_KEYS), exclude={"prompts"}),
            prompts=self.prompts,
        )

    def _check_top(self) -> None:
        config, at = self.config, self.file.at
        for key, names in (("backends", config.backends), ("tools", config.tools)):
            if len(set(names)) < len(names):
                raise UsageError(self.file.say((key,), "A name is there twice. Use samples."))
        for index, tools in enumerate(config.tools):
            with at("tools", index):
                _check_tools(tools)
        with at("device"):
            select_device(config.device)
        if self.prompts:
            with at("prompts"):
                check_templates(self.prompts)

    def _add_model(self, index: int, model: ModelEntry) -> None:
        name = model.model.partition("/")[2]
        forms = [form.replace("NAME", name or "NAME") for form in spec_forms()]
        with self.file.at("models", index, "model"):
            if not (provider := find_provider(model.model)):
                raise UsageError(f"This is not a model. {suggest(model.model, forms)}")
        with self.file.at("models", index, "name"):
            if self.models.setdefault(model.label, model) is not model:
                raise UsageError(f"Two models are called {model.label}. Give each its own name.")
        has_cap = self.config.max_total_cost_usd or self.config.budget.max_cost_usd
        with self.file.at("models", index, "prices"):
            if has_cap and provider.is_paid and not model.prices:
                raise UsageError("A cap on cost needs each model's prices.")

    def _add_problems(self, index: int, entry: ProblemsEntry) -> None:
        with self.file.at("problems", index):
            problems = self._select(entry)
        with self.file.at("problems", index, "start_from"):
            starts = self._starts(entry, problems, self.config.settings)
        for problem in problems:
            task = SweptTask(problem, starts.get(problem.name))
            with self.file.at("problems", index):
                if self.tasks.setdefault(problem.name, task) != task:
                    raise UsageError(f"Another entry has a different problem {problem.name}.")
            with self.file.at("settings", "sizes"):
                select_workloads(problem, self.config.settings.sizes)

    def _select(self, entry: ProblemsEntry) -> list[Problem]:
        path, skipped = self.path_of(entry.path), _flat(entry.skip_ids)
        # What is not beside the config may be a built-in name, but never a path from elsewhere.
        is_path = os.path.lexists(path) or os.path.lexists(entry.path)
        found = entry.find(str(path) if is_path else entry.path)
        if absent := sorted(_flat(entry.levels) - {problem.level for problem in found}):
            raise UsageError(f"The selection from {entry.path} has nothing of level {absent[0]}.")
        if problems := [problem for problem in found if problem.number not in skipped]:
            return problems
        raise UsageError("skip_ids leaves no problem.")

    def _starts(
        self, entry: ProblemsEntry, problems: list[Problem], settings: Settings
    ) -> dict[str, StartingPoint]:
        if entry.start_from is None:
            if entry.source_gpu:
                raise UsageError("source_gpu needs a kernel to start from.")
            return {}
        path = self.path_of(entry.start_from)
        if os.path.isdir(path):  # noqa: PTH112 (it never raises)
            matches = match_solutions(path, problems)
        elif len(problems) == 1:
            matches = {path: problems[0]}
        else:
            raise UsageError(f"For {len(problems)} problems, this must be a folder of kernels.")
        starts = {}
        for problem in problems:
            files = [file for file, matched in matches.items() if matched is problem]
            if len(files) != 1:
                raise UsageError(f"{path} needs one kernel for {problem.name}, not {len(files)}.")
            text = read_solution(files[0], settings.limits.source_bytes)
            source = clean_solution(text, FORMATS[problem.format].entry_name)
            if not source.strip():
                raise UsageError(f"{files[0]} is empty.")
            starts[problem.name] = StartingPoint(source=source, gpu=entry.source_gpu)
        return starts


def read_config(path: Path) -> tuple[TomlFile, SweepConfig]:
    file = TomlFile(path)
    if "run" in file.data and "problems" not in file.data:
        raise UsageError(f"{path} looks like a PopcornBench config. Translate it with --convert.")
    return file, file.parse(SweepConfig)


def _check_tools(tools: str) -> None:
    known = [*TOOL_SETS, ONE_SHOT, *TOOLS]
    for name in map(str.strip, tools.split(",")):
        if name not in known:
            raise UsageError(f"There is no tool or tool set {name[:60]!r}. {suggest(name, known)}")
    select_tools(tools)


def _flat(ranges: Iterable[range]) -> set[int]:
    return set().union(*ranges)
