"""Writes docs/commands.md from the command line's own help. `make docs` runs it."""

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import typer

from kettle.cli.app import build_app

PAGE = Path(__file__).parents[1] / "docs" / "commands.md"
# An option that this many commands have alike is described once.
SHARED_FROM = 4
INTRODUCTION = """\
# Commands

<!-- Written by scripts/command_reference.py. Change the command's help, and run `make docs`. -->

`kettle COMMAND --help` prints the same descriptions. Options that many commands take are
described once, under [Shared options](#shared-options)."""


class Row(NamedTuple):
    name: str
    value: str
    meaning: str
    default: str


def render() -> str:
    commands = typer.main.get_command(build_app()).commands
    commands = {name: command for name, command in commands.items() if not command.hidden}
    counts = Counter(row for command in commands.values() for row in rows(command, "option"))
    shared = [row for row, count in counts.items() if count >= SHARED_FROM]
    index = [
        (f"[`{name}`](#kettle-{name})", description(command).partition("\n\n")[0])
        for name, command in commands.items()
    ]
    blocks = [INTRODUCTION, table(("command", "does"), index)]
    for name, command in commands.items():
        blocks += section(name, command, shared)
    blocks += ["## Shared options", parameter_table(shared)]
    return "\n\n".join(blocks) + "\n"


def section(name: str, command: Any, shared: list[Row]) -> Iterator[str]:
    arguments, options = rows(command, "argument"), rows(command, "option")
    usage = [row.name if row.default == "required" else f"[{row.name}]" for row in arguments]
    usage += [f"{row.name} {row.value}" for row in options if row.default == "required"]
    usage += ["[OPTIONS]"] if options else []
    yield f"## kettle {name}"
    yield f"```sh\n{' '.join(['kettle', name, *usage])}\n```"
    yield description(command)
    if own := [row for row in arguments + options if row not in shared]:
        yield parameter_table(own)
    if common := [f"`{row.name}`" for row in options if row in shared]:
        yield f"[Shared options](#shared-options): {', '.join(common)}."


def description(command: Any) -> str:
    return inspect.cleandoc(command.help)


def rows(command: Any, kind: str) -> list[Row]:
    """From the declarations, since the formatted help differs between releases of typer."""
    return [
        Row(
            name=(each.metavar or each.name.upper()).strip("[]")
            if kind == "argument"
            else ", ".join(each.opts + each.secondary_opts),
            value="" if kind == "argument" or each.is_flag else each.metavar or "VALUE",
            meaning=each.help or "",
            default=default_of(each),
        )
        for each in command.params
        if each.param_type_name == kind and not each.hidden
    ]


def default_of(parameter: Any) -> str:
    if parameter.required:
        return "required"
    if isinstance(parameter.show_default, str):
        return parameter.show_default
    default = parameter.default
    unset = default is None or default is False or default == ""
    return "" if unset or not parameter.show_default else str(default)


def parameter_table(parameters: Iterable[Row]) -> str:
    cells = [
        (f"`{row.name} {row.value}`" if row.value else f"`{row.name}`", row.meaning, row.default)
        for row in parameters
    ]
    return table(("name", "meaning", "default"), cells)


def table(header: tuple[str, ...], body: Iterable[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *body]
    return "\n".join(
        "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in line) + " |"
        for line in lines
    )


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
