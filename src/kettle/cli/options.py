"""The arguments and options that several commands share, and how a setting becomes a flag."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

if TYPE_CHECKING:
    from kettle.records.job import Placement


class Offers(NamedTuple):
    """Marks a parameter for which a command has no use for some of its record's settings."""

    only: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()  # still accepted, so that one set of flags serves several commands


LocalPlacement = Annotated["Placement", Offers(("device", "readable"))]
JsonFlag = Annotated[bool, typer.Option("--json", help="One JSON document on stdout.")]
ProblemArgument = Annotated[
    str, typer.Argument(metavar="PROBLEM", help="A problem's file or folder, or a built-in name.")
]
SolutionArgument = Annotated[
    Path, typer.Argument(metavar="SOLUTION", help="A solution's file or folder.")
]


def as_flag(name: str, value: str = "") -> str:
    """A flag leaves the unit to its help."""
    return f"--{name.removesuffix('_s').removesuffix('_usd').replace('_', '-')} {value}".rstrip()
