"""The commands that run one tool, as the model would see it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kettle.cli.options import (
    Grading,
    Json,
    ProblemArgument,
    SolutionArgument,
    split_names,
    with_grading,
)
from kettle.common.errors import UsageError

if TYPE_CHECKING:
    from kettle.records.job_record import Failure

_EXIT_STATUSES = {"problem_error": 2, "harness_error": 3}


@with_grading
def compile_command(
    problem: ProblemArgument, solution: SolutionArgument, grading: Grading, as_json: Json = False
) -> None:
    """Build a solution and call it once."""
    run_tool("compile_kernel", problem, solution, grading, as_json)


@with_grading
def profile_command(
    problem: ProblemArgument,
    grading: Grading,
    solution: Annotated[
        Path | None, typer.Argument(metavar="SOLUTION", help="A file that defines ModelNew.")
    ] = None,
    reference: Annotated[
        bool, typer.Option("--reference", help="Profile the problem's own module.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Time one call of a solution, with each kernel's counters and what to try next."""
    if reference == (solution is not None):
        raise UsageError("Give either a SOLUTION or --reference.")
    run_tool("profile_kernel", problem, solution, grading, as_json, reference=reference)


@with_grading
def disassemble_command(
    problem: ProblemArgument,
    solution: SolutionArgument,
    grading: Grading,
    name: Annotated[
        str, typer.Option("--name", help="Only kernels whose name contains this.", metavar="TEXT")
    ] = "",
    listing: Annotated[
        str, typer.Option("--listing", help="What the excerpt shows.", metavar="sass|ptx")
    ] = "sass",
    as_json: Json = False,
) -> None:
    """Show the machine code of a CUDA or Triton solution."""
    run_tool("disassemble_kernel", problem, solution, grading, as_json, name=name, listing=listing)


@with_grading
def sanitize_command(
    problem: ProblemArgument,
    solution: SolutionArgument,
    grading: Grading,
    checks: Annotated[
        str,
        typer.Option(
            "--checks",
            help="Some of memcheck, racecheck, initcheck and synccheck.",
            metavar="NAME[,NAME]",
        ),
    ] = "",
    as_json: Json = False,
) -> None:
    """Find bad accesses and races in a CUDA or Triton solution, with compute-sanitizer."""
    run_tool("sanitize_kernel", problem, solution, grading, as_json, checks=split_names(checks))


@with_grading
def roofline_command(problem: ProblemArgument, grading: Grading, as_json: Json = False) -> None:
    """Give the device's measured ceilings, and the least time that a problem can take."""
    run_tool("roofline", problem, None, grading, as_json)


def lint_command(
    problem: ProblemArgument, solution: SolutionArgument, as_json: Json = False
) -> None:
    """Read a solution for what the judge would reject, without running it."""
    import dataclasses
    import json

    from kettle.common.text import visible
    from kettle.problems.catalog import find_problem
    from kettle.problems.source import read_source
    from kettle.records.job import Limits
    from kettle.tools.static_check import check
    from kettle.tools.text.results import describe_findings

    findings = check(read_source(solution, Limits().source_bytes), find_problem(problem).source)
    if as_json:
        typer.echo(json.dumps({"findings": list(map(dataclasses.asdict, findings))}, indent=2))
    else:
        typer.echo(visible(describe_findings(findings)))
    raise typer.Exit(int(any(finding.severity == "error" for finding in findings)))


def run_tool(
    tool: str,
    problem: str,
    solution: Path | None,
    grading: Grading,
    as_json: bool,
    **arguments: object,
) -> None:
    # The judge starts first, and imports torch while the rest of this is imported and read.
    with grading.executor() as executor:
        import asyncio

        from kettle.cli.progress import status_line
        from kettle.common.text import visible
        from kettle.executor.grader import Grader
        from kettle.problems.catalog import find_problem
        from kettle.problems.source import read_source
        from kettle.records.base import parse_user_input
        from kettle.tools.table import TOOLS
        from kettle.tools.workbench import Workbench

        settings = grading.settings()
        found = find_problem(problem)
        if solution is not None:
            arguments["kernel_code"] = read_source(solution, settings.limits.source_bytes)
        given = parse_user_input(TOOLS[tool].arguments, **arguments)
        with status_line() as status:
            status("Starting the judge")
            result = asyncio.run(
                TOOLS[tool].run(Workbench(Grader(executor), found, settings, status), given)
            )
        assert result.outcome is not None
        if as_json:
            typer.echo(result.outcome.model_dump_json(indent=2, ensure_ascii=True))
        else:
            typer.echo(visible(result.text))
    raise typer.Exit(exit_status(result.outcome.failure) or int(not result.ok))


def exit_status(failure: "Failure | None") -> int:
    return 0 if failure is None else _EXIT_STATUSES.get(failure.verdict, 1)
