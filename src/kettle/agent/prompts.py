"""All that kettle says to a model, from the files in templates/ or a user's own."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from jinja2 import (
    ChoiceLoader,
    DictLoader,
    Environment,
    FileSystemLoader,
    StrictUndefined,
    TemplateSyntaxError,
)

from kettle.agent.code_block import fenced
from kettle.agent.solution_kinds import solution_kind
from kettle.backends.table import BACKENDS
from kettle.common.errors import UsageError
from kettle.problems.formats.table import FORMATS
from kettle.problems.workloads import select_workloads, size_names, times_all
from kettle.records.device import Machine
from kettle.records.events import Budget, StartingPoint, ToolFinished
from kettle.records.job import Problem, Settings
from kettle.tools.device import describe_machine

TEMPLATES = Path(__file__).with_name("templates")


class Note(NamedTuple):
    """On a kernel of an earlier episode."""

    idea: str  # in the model's words, if it gave any
    outcome: str
    is_start: bool


class Prompts:
    def __init__(self, folder: Path | None = None) -> None:
        """A file in `folder` takes the place of the template of its name."""
        self._environment = _environment(folder)

    def opening(
        self,
        problem: Problem,
        backend: str,
        machine: Machine,
        settings: Settings,
        tools: tuple[str, ...],
        budget: Budget | None,  # None: work with no limit, and any number of submissions
        start: StartingPoint | None = None,
    ) -> tuple[str, str]:
        """The system prompt and the task."""
        form = FORMATS[problem.format]
        values: dict[str, object] = {
            "problem": problem,
            "format": form,
            "kind": solution_kind(form, BACKENDS[backend]),
            "format_notes": form.notes(problem) if form.notes else "",
            "workloads": select_workloads(problem, settings.sizes) if form.benchmark else [],
            "is_function": form.is_function,
            "backend": backend,
            "language": BACKENDS[backend].language,
            "instruction": BACKENDS[backend].instruction,
            "interpreted": BACKENDS[backend].is_interpreted(machine.device.kind),
            "machine": machine,
            "on_gpu": machine.device.kind == "cuda",
            # With the popcorn tools, the rest is for get_gpu_specs to tell.
            "device": machine.device.name
            if "get_gpu_specs" in tools and "benchmark_kernel" not in tools
            else describe_machine(machine),
            "settings": settings,
            "sizes": size_names(problem, settings.sizes),
            "times_all": times_all(problem, settings),
            "tools": tools,
            "budget": budget,
            "start": start,
        }
        return self._render("system.md.jinja", values), self._render("task.md.jinja", values)

    def feedback(self, kind: str, **values: object) -> str:
        return self._render("feedback.md.jinja", {"kind": kind, **values})

    def notes(self, notes: Sequence[Note]) -> str:
        return self._render("notes.md.jinja", {"notes": notes})

    def check_feedback(self) -> None:
        """Meet a template's faults now, and not in the middle of a paid episode."""
        for kind in ("no_call", "cut_off", "not_run", "stopped"):
            self.feedback(kind)
        for turns, calls in ((1, 1), (2, 0), (2, 1)):
            self.feedback("budget", turns=turns, calls=calls, seconds=1)
        call = ToolFinished(turn=1, seconds=0, call_id="", name="", ok=True, text="", solution="")
        for latest in (None, call):
            self.feedback("restart", latest=latest)
        for notes in ([], [Note("", "", is_start=True)]):
            self.notes(notes)

    def _render(self, name: str, values: dict[str, object]) -> str:
        try:
            text = self._environment.get_template(name).render(values).strip()
        except TemplateSyntaxError as error:
            raise UsageError(f"{error.filename}, line {error.lineno}: {error.message}") from None
        except Exception as error:  # a template's expressions can raise anything
            raise UsageError(f"The template {name} cannot be filled in: {error}") from error
        if not text:
            raise UsageError(f"The template {name} gives no text, which providers refuse.")
        return text


def check_templates(folder: Path) -> None:
    """A misspelt name would be passed over in silence."""
    known = _environment(None).list_templates()
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder of prompt templates.")
    found = sorted(path.name for path in folder.glob("*.jinja") if not path.name.startswith("."))
    unknown = [name for name in found if name not in known]
    if unknown or not found:
        fault = f"holds {unknown[0]}, which is not a" if unknown else "holds no"
        raise UsageError(f"{folder} {fault} template. These are: {', '.join(known)}.")
    Prompts(folder).check_feedback()


@lru_cache(maxsize=8)
def _environment(folder: Path | None) -> Environment:
    files = FileSystemLoader([folder, TEMPLATES] if folder else TEMPLATES, "utf-8-sig")
    examples = {f"example_{name}.py.jinja": each.example for name, each in BACKENDS.items()}
    examples |= {f"function_{n}.py.jinja": each.function_example for n, each in BACKENDS.items()}
    for name, each in BACKENDS.items():
        examples[f"backward_example_{name}.py.jinja"] = each.backward_example
        examples[f"backward_function_{name}.py.jinja"] = each.with_backward.function_example
    # Prompts are plain text, so nothing is escaped.
    environment = Environment(
        loader=ChoiceLoader([files, DictLoader(examples)]),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["fenced"] = fenced
    return environment
