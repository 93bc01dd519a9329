"""kettle tune."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kettle.cli.options import JsonFlag, Offers, ProblemArgument, SolutionArgument
from kettle.cli.tool_commands import exit_status
from kettle.common.errors import UsageError

if TYPE_CHECKING:
    from kettle.records.job import Placement, Settings
    from kettle.tools.tune import TuneArguments
    from kettle.tools.workbench import ToolResult


def tune_command(
    problem: ProblemArgument,
    solution: SolutionArgument,
    settings: Annotated["Settings", Offers(hidden=("timing",))],
    placement: "Placement",
    constants: Annotated[
        list[str] | None,
        typer.Option(
            "--set", help="Values to try. Without any, the names are listed.", metavar="NAME=A,B"
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Where the fastest variant goes.", metavar="FILE")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace that file.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Try values for a solution's constants, and keep the fastest that is correct."""
    import asyncio

    from kettle.cli.progress import status_line
    from kettle.common.files import write_atomically, writing
    from kettle.executor.grader import Grader
    from kettle.executor.opening import open_executor
    from kettle.problems.catalog import find_problem
    from kettle.problems.solutions import read_solution
    from kettle.tools.arguments import BadArguments
    from kettle.tools.tune import tune_kernel
    from kettle.tools.workbench import Workbench

    found = find_problem(problem)
    given = _arguments(read_solution(solution, settings.limits.source_bytes), constants or [])
    if out:
        _check_out(out, overwrite)
    with open_executor(**dict(placement)) as executor, status_line() as status:
        try:
            bench = Workbench(Grader(executor), found, settings, status)
            tuned = asyncio.run(tune_kernel(bench, given))
        except BadArguments as error:
            raise UsageError(f"Cannot tune {solution}: {error}.") from None
    _show(tuned, as_json)
    if out and tuned.ok and tuned.solution:
        with writing(out.parent):
            write_atomically(out.resolve(), tuned.solution)
        typer.echo(f"Wrote {out}", err=as_json)
    raise typer.Exit(exit_status(tuned.outcome.failure if tuned.outcome else None) or not tuned.ok)


def _arguments(source: str, constants: list[str]) -> "TuneArguments":
    from kettle.tools.arguments import BadArguments, validate_arguments
    from kettle.tools.tune import TuneArguments
    from kettle.tools.tune.grid import MAX_NAMES, MAX_VALUES, Choice

    if len(constants) > MAX_NAMES:
        raise UsageError(f"At most {MAX_NAMES} constants can be tuned at a time.")
    choices = []
    for each in constants:
        name, _, listed = each.partition("=")
        values = [value for value in listed.split(",") if value.strip()]
        if not 0 < len(values) <= MAX_VALUES:
            form = f"NAME=A,B with 1 to {MAX_VALUES} values, such as BLOCK=128,256"
            raise UsageError(f"--set takes {form}, and not {each[:80]!r}.")
        try:
            choices.append(validate_arguments(Choice, {"name": name.strip(), "values": values}))
        except BadArguments as error:
            raise UsageError(f"--set {each[:80]}: {error}.") from None
    return TuneArguments(kernel_code=source, constants=tuple(choices))


def _check_out(out: Path, overwrite: bool) -> None:
    """Before the work, which would be lost."""
    if out.is_dir() or not out.resolve().parent.is_dir():
        raise UsageError(f"--out {out} must name a file in a folder that exists.")
    if out.exists() and not overwrite:
        raise UsageError(f"{out} exists. Give --overwrite to replace it.")


def _show(tuned: "ToolResult", as_json: bool) -> None:
    import json

    from kettle.common.text import visible

    if not as_json:
        typer.echo(visible(tuned.text))
        return
    document = {
        "variants": [each.model_dump(mode="json") for each in tuned.variants],
        "solution": tuned.solution,
        "result": tuned.outcome and tuned.outcome.model_dump(mode="json"),
        "text": tuned.text,
    }
    typer.echo(json.dumps(document, indent=2))
