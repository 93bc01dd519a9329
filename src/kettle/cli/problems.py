"""kettle problems: list problems, and check their references."""

from typing import TYPE_CHECKING, Annotated

import typer

from kettle.cli.options import JsonFlag, LocalPlacement
from kettle.cli.tool_commands import exit_status
from kettle.common.errors import UsageError

if TYPE_CHECKING:
    from kettle.problems.selection import Selection
    from kettle.records.job import Problem, Settings
    from kettle.records.result import ProblemCheck


def problems_command(
    settings: "Settings",
    placement: LocalPlacement,
    selection: "Selection",
    path: Annotated[
        str | None,
        typer.Argument(metavar="[PATH]", help="A file, folder or suite; else the built-in ones."),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Name the broken, random and degenerate ones.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """List problems; with --check, put each reference through the judge's trials."""
    import json

    from kettle.common.text import visible
    from kettle.problems.catalog import builtin_problems
    from kettle.problems.formats.table import FORMATS
    from kettle.problems.workloads import named_workloads, sizes_in_brief

    if path is None and selection.model_fields_set:
        raise UsageError("--level, --variant and --id select from a folder or a suite. Name one.")
    statuses = [0]

    def skip(error: UsageError) -> None:
        typer.echo(visible(f"Left out: {error}"), err=True)
        statuses.append(error.exit_status)

    problems = builtin_problems() if path is None else selection.find(path, skip)
    checks = _check_all(problems, settings, placement, show=not as_json) if check else []
    if as_json:
        rows = [
            problem.model_dump(include={"name", "level", "number", "variant", "format"})
            | {"sizes": list(named_workloads(problem))}
            | (checks[index].model_dump(mode="json", exclude={"kind"}) if check else {})
            for index, problem in enumerate(problems)
        ]
        typer.echo(json.dumps({"problems": rows}, indent=2))
    elif check:
        failed = sum(checked.failure is not None for checked in checks)
        typer.echo(f"{len(checks) - failed} of {len(checks)} references pass.")
    elif len(problems) == 1 and FORMATS[problems[0].format].benchmark:
        typer.echo(visible(f"{problems[0].name}: {sizes_in_brief(problems[0])}"))
        for name, workload in named_workloads(problems[0]).items():
            typer.echo(visible(f"  {name}: {workload.values}".rstrip(": ")))
    else:
        width = max(len(problem.name) for problem in problems)
        for problem in problems:
            typer.echo(visible(f"{problem.name:{width}}  {sizes_in_brief(problem)}".rstrip()))
    raise typer.Exit(max(statuses + [exit_status(checked.failure) for checked in checks]))


def _check_all(
    problems: "list[Problem]", settings: "Settings", placement: LocalPlacement, *, show: bool
) -> "list[ProblemCheck]":
    import asyncio

    from kettle.cli.progress import one_line
    from kettle.executor.grader import Grader
    from kettle.executor.local import LocalExecutor
    from kettle.records.job import Job
    from kettle.records.result import ProblemCheck

    checks = []
    with LocalExecutor(placement.device, readable=placement.readable) as executor:
        asyncio.run(executor.machine())
        for problem in problems:
            job = Job(task="check_problem", problem=problem, settings=settings)
            checked = asyncio.run(Grader(executor).run(job, ProblemCheck))
            checks.append(checked)
            typer.echo(one_line(f"{problem.name}: {_summary(checked)}"), err=not show)
    return checks


def _summary(checked: "ProblemCheck") -> str:
    if checked.failure is None:
        return ", ".join(("ok", *checked.flags))
    state = "broken" if checked.failure.verdict == "problem_error" else "not checked"
    return f"{state}: {' '.join(checked.failure.message.split())}"
