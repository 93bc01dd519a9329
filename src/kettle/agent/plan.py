"""What a user asks of an episode, checked before anything is written or paid for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from kettle.agent.model import ModelConfig
from kettle.agent.prompts import Prompts, check_templates
from kettle.agent.providers.table import find_provider
from kettle.backends.table import BackendName, choose_backend
from kettle.common.errors import MachineError, UsageError, spell
from kettle.problems.arguments import solution_from
from kettle.problems.source import clean_solution
from kettle.problems.workloads import select_workloads
from kettle.records.device import Machine
from kettle.records.events import Budget, EpisodeStarted, StartingPoint
from kettle.records.job import Problem, Settings
from kettle.records.options import Option, build, choices, declared, read_names
from kettle.runs.run_file import Run
from kettle.tools.table import ONE_SHOT, TOOLS, select_tools

# How the log of an open-ended episode, which has no budget, spells that.
UNLIMITED = Budget(max_turns=10**9, max_tool_calls=10**9, episode_timeout_s=10**9)


@dataclass(frozen=True)
class Plan:
    """A replay's backend, tools, budget and starting kernel default to its recording's."""

    model: ModelConfig
    backend: Annotated[
        BackendName | None,
        Option("What to write.", choices(BackendName), default="cuda on a GPU, else cpp"),
    ] = None
    tools: Annotated[
        str | None,
        Option(
            "single, default, all, popcorn, tools, or one_shot.",
            "NAME[,NAME]",
            default="default",
            read=lambda names: ",".join(read_names(names)),
        ),
    ] = None
    settings: Settings = field(default_factory=Settings)
    budget: Budget = field(default_factory=Budget)
    start: StartingPoint | None = None
    fallback: Annotated[bool, Option("Grade nothing but a submission.")] = True
    hide_speedup: Annotated[bool, Option("Keep the reference's time from the model.")] = False
    prompts: Annotated[Path | None, Option("Templates that replace kettle's own.", "DIR")] = None
    label: str | None = None  # what a sweep calls the model
    # An episode's place in a search.
    round: int = 1
    parent: str | None = None
    notes: str = ""
    briefing: str = ""  # what was measured of the problem

    @property
    def tool_set(self) -> str:
        return "default" if self.tools is None else self.tools

    def run_record(self, machine: Machine) -> Run:
        return Run(
            model=self.model.spec,
            model_options=self.model.options(),
            backend=self.backend_on(machine),
            tools=self._tools(machine),
            settings=self.settings,
            budget=self.budget,
            environment=machine,
        )

    def first_event(
        self, problem: Problem, machine: Machine, episode_id: str, sample: int = 1
    ) -> EpisodeStarted:
        backend, tools = self.backend_on(machine), self._tools(machine)
        budget = None if self.budget == UNLIMITED else self.budget
        system_prompt, user_prompt = Prompts(self.prompts).opening(
            problem, backend, machine, self.settings, tools, budget, self.start
        )
        return EpisodeStarted(
            episode_id=episode_id,
            model=self.model.spec,
            problem=problem,
            backend=backend,
            backend_required=True,
            settings=self.settings,
            budget=self.budget,
            machine=machine,
            tools=tuple(TOOLS[name].spec() for name in tools),
            system_prompt=system_prompt,
            user_prompt="\n\n".join(filter(None, (user_prompt, self.briefing, self.notes))),
            label=self.label,
            tool_set=self.tool_set,
            sample=sample,
            round=self.round,
            parent=self.parent,
            start=self.start,
            fallback=self.fallback,
            hide_speedup=self.hide_speedup,
        )

    def backend_on(self, machine: Machine) -> str:
        return choose_backend(self.backend, machine.device.kind, machine.versions).name

    def _tools(self, machine: Machine) -> tuple[str, ...]:
        on_gpu = machine.device.kind == "cuda"
        return select_tools(self.tool_set, on_gpu, hide_speedup=self.hide_speedup)


def make_plan(given: Mapping[str, Any], **fixed: object) -> Plan:
    """From a user's keywords. The fields in `fixed` are not theirs to choose."""
    if (start := given.get("start_from")) is not None:
        grading = {key: given.get(key) for key in declared(Settings)}
        source = solution_from(start, build(Settings, grading).limits)
        given = {**given, "start_from": clean_solution(source)}
    elif given.get("source_gpu") is not None:
        raise UsageError(f"{spell('source_gpu')} needs {spell('start_from')}, the kernel to port.")
    return build(Plan, given, **fixed)


def resolve(
    plan: Plan, machine: Machine, problems: Sequence[Problem], *, caps_cost: bool = False
) -> Plan:
    """The plan with its defaults filled in. Raises `KettleError` if it cannot work."""
    provider = find_provider(plan.model.spec)  # None: the caller takes the model's turns
    if provider and provider.recording:
        plan = _as_recorded(plan, provider.recording(plan.model.spec.partition("/")[2]).started)
    if provider and provider.default_backend and not plan.backend:
        plan = replace(plan, backend=provider.default_backend(problems, machine.device.kind))
    caps_cost = caps_cost or bool(plan.budget.max_cost_usd)
    if caps_cost and not plan.model.prices and (not provider or provider.is_paid):
        raise UsageError(f"A cap on cost needs the prices of {plan.model.spec}.")
    backend = plan.backend_on(machine)
    if plan.settings.require_sandbox and machine.sandbox_missing:
        missing = ", ".join(machine.sandbox_missing)
        raise MachineError(f"This host lacks {missing}, and a whole sandbox is required.")
    if plan.start and not plan.start.source.strip():
        raise UsageError("The kernel to start from is empty.")
    if plan.prompts:
        check_templates(plan.prompts)
    for problem in problems:
        select_workloads(problem, plan.settings.sizes)
        if provider and provider.check_task:
            provider.check_task(problem, backend)
    for problem in problems[:1]:
        plan.first_event(problem, machine, "")
    return replace(plan, backend=backend, tools=plan.tool_set)


def _as_recorded(plan: Plan, recorded: EpisodeStarted) -> Plan:
    return replace(
        plan,
        backend=plan.backend or recorded.backend,
        tools=plan.tools or ",".join(tool.name for tool in recorded.tools) or ONE_SHOT,
        budget=recorded.budget.model_copy(update=plan.budget.model_dump(exclude_unset=True)),
        start=plan.start or recorded.start,
    )
