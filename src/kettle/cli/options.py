"""The options that several commands share.

A command decorated with `@with_grading` takes a parameter `grading: Grading`, and typer sees
the fields of `Grading` as its options. `@with_selection` does the same for `Selection`.
"""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kettle.common.errors import UsageError, spelled

if TYPE_CHECKING:
    from kettle.executor.local import LocalExecutor
    from kettle.records.job import Problem, Settings

Command = Callable[..., None]


def _option(name: str, help_text: str, metavar: str | None = None) -> Any:
    return typer.Option(name, help=help_text, metavar=metavar)


Json = Annotated[bool, typer.Option("--json", help="One JSON document on stdout.")]
ProblemArgument = Annotated[
    str, typer.Argument(metavar="PROBLEM", help="A problem file, or a built-in name.")
]
SolutionArgument = Annotated[
    Path, typer.Argument(metavar="SOLUTION", help="A file that defines ModelNew.")
]


@dataclass(frozen=True)
class Grading:
    device: Annotated[
        str, _option("--device", "By default a GPU if there is one.", "cpu|cuda[:N]")
    ] = "auto"
    precision: Annotated[
        str, _option("--precision", "The precision contract.", "fp32|tf32|fp16|bf16")
    ] = "fp32"
    size: Annotated[str, _option("--size", "Sizes to pass; timed on the last.", "NAME[,NAME]")] = ""
    baseline: Annotated[str, _option("--baseline", "What to time against.", "eager,compile")] = (
        "eager"
    )
    classic: Annotated[bool, _option("--classic", "Also run KernelBench's own protocol.")] = False
    strict: Annotated[bool, _option("--strict", "Forbid PyTorch's computing operators.")] = False
    no_timing: Annotated[bool, _option("--no-timing", "Check correctness only.")] = False
    seed: Annotated[int | None, _option("--seed", "Repeat an earlier evaluation's draws.")] = None
    timeout: Annotated[
        float | None, _option("--timeout", "The solution's running time, builds aside.", "SECONDS")
    ] = None
    limit: Annotated[
        list[str] | None, _option("--limit", "Change a limit, such as build_s=900.", "NAME=VALUE")
    ] = None
    world_size: Annotated[int, _option("--world-size", "Ranks, each with its own GPU.", "N")] = 1
    energy: Annotated[bool, _option("--energy", "Also measure the GPU's energy for a call.")] = (
        False
    )
    readable: Annotated[
        list[Path] | None,
        _option("--readable", "A package of yours that workers may import.", "DIR"),
    ] = None
    require_sandbox: Annotated[
        bool, _option("--require-sandbox", "Stop if this host lacks a confinement layer.")
    ] = False

    def executor(self) -> "LocalExecutor":
        from kettle.executor.local import LocalExecutor

        return LocalExecutor(self.device, readable=self.readable or ())

    def settings(self) -> "Settings":
        from kettle.records.base import parse_user_input
        from kettle.records.job import Limits, Settings

        limits: dict[str, object] = {}
        for entry in self.limit or ():
            name, equals, value = entry.partition("=")
            if not equals:
                raise UsageError(f"--limit takes NAME=VALUE, not {entry!r}.")
            limits[name.strip()] = value.strip()
        if self.timeout is not None:
            limits["run_s"] = self.timeout
        return parse_user_input(
            Settings,
            precision=self.precision,
            sizes=split_names(self.size),
            baselines=split_names(self.baseline),
            classic=self.classic,
            strict=self.strict,
            timing=not self.no_timing,
            seed=self.seed,
            world_size=self.world_size,
            energy=self.energy,
            require_sandbox=self.require_sandbox,
            limits=parse_user_input(Limits, **limits),
        )


@dataclass(frozen=True)
class Selection:
    level: Annotated[str, _option("--level", "Of a folder: only these levels.", "N[,N-M]")] = ""
    variant: Annotated[str | None, _option("--variant", "Only this variant.", "NAME")] = None
    ids: Annotated[str, _option("--id", "Only the problems with these numbers.", "N[,N-M]")] = ""

    def find(self, spec: str) -> "list[Problem]":
        from kettle.problems.catalog import find_problems

        levels, ids = _numbers("--level", self.level), _numbers("--id", self.ids)
        return find_problems(spec, levels=levels, variant=self.variant, ids=ids)


def _numbers(option: str, text: str) -> set[int]:
    numbers: set[int] = set()
    for part in split_names(text):
        match = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise UsageError(f"{option} takes numbers and ranges such as 1,4-7, not {part!r}.")
        numbers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return numbers


def as_flag(name: str, value: str = "") -> str:
    """A flag leaves the unit to its help."""
    return f"--{name.removesuffix('_s').removesuffix('_usd').replace('_', '-')} {value}".rstrip()


def split_names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def spread(group: type[Any], name: str) -> Callable[[Command], Command]:
    """Show a dataclass's fields as options, and pass them on as the one parameter `name`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            values = {field.name: arguments.pop(field.name) for field in fields(group)}
            with spelled(as_flag):
                command(**{name: group(**values)}, **arguments)

        own = [p for p in inspect.signature(command).parameters.values() if p.name != name]
        parameters = [
            parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for parameter in (*own, *inspect.signature(group).parameters.values())
        ]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


with_grading = spread(Grading, "grading")
with_selection = spread(Selection, "selection")
