"""kettle eval, and the other commands that run one tool as the model would see it."""

from collections.abc import Callable
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kettle.cli.options import JsonFlag, LocalPlacement, Offers, ProblemArgument, SolutionArgument
from kettle.common.errors import UsageError

if TYPE_CHECKING:
    from kettle.records.job import Settings
    from kettle.records.job_record import Failure

_EXIT_STATUSES = {"problem_error": 2, "harness_error": 3}
_OF_A_SOLUTION = ("baseline", "classic", "strict", "timing", "energy", "stock_build")


def _runs(tool: str, unused: tuple[str, ...] = ()) -> Callable[..., Callable[..., None]]:
    """Makes a command of a function that takes the tool's own options, and gives its arguments."""

    def decorate(own: Callable[..., dict[str, Any]]) -> Callable[..., None]:
        def command(
            problem: ProblemArgument,
            settings: Annotated["Settings", Offers(hidden=unused)],
            placement: LocalPlacement,
            as_json: JsonFlag = False,
            **options: object,
        ) -> None:
            _run_tool(tool, problem, settings, placement, as_json, **own(**options))

        first, *shared, _ = signature(command).parameters.values()
        parameters = [first, *signature(own).parameters.values(), *shared]
        command.__doc__ = own.__doc__
        command.__signature__ = Signature([p.replace(kind=p.KEYWORD_ONLY) for p in parameters])  # type: ignore[attr-defined]
        return command

    return decorate


@_runs("submit_kernel")
def eval_command(
    solution: SolutionArgument,
    traces: Annotated[
        Path | None,
        typer.Option(help="Add SOL-ExecBench's trace of each workload to this.", metavar="FILE"),
    ] = None,
) -> dict[str, Any]:
    """Grade one solution. Exits with 0 if it is correct."""
    return {"solution": solution, "traces": traces}


@_runs("compile_kernel")
def compile_command(solution: SolutionArgument) -> dict[str, Any]:
    """Build a solution and call it once."""
    return {"solution": solution}


@_runs("profile_kernel")
def profile_command(
    solution: Annotated[
        Path | None, typer.Argument(metavar="SOLUTION", help="A solution's file or folder.")
    ] = None,
    reference: Annotated[
        bool, typer.Option("--reference", help="Profile the problem's own module.")
    ] = False,
) -> dict[str, Any]:
    """Time one call of a solution, with each kernel's counters and what to try next."""
    if reference == (solution is not None):
        raise UsageError("Give either a SOLUTION or --reference.")
    return {"solution": solution, "reference": reference}


@_runs("disassemble_kernel")
def disassemble_command(
    solution: SolutionArgument,
    name: Annotated[
        str, typer.Option("--name", help="Only kernels whose name contains this.", metavar="TEXT")
    ] = "",
    listing: Annotated[
        str, typer.Option("--listing", help="What the excerpt shows.", metavar="sass|ptx")
    ] = "sass",
) -> dict[str, Any]:
    """Show the machine code of a solution's GPU kernels."""
    return {"solution": solution, "name": name, "listing": listing}


@_runs("sanitize_kernel")
def sanitize_command(
    solution: SolutionArgument,
    checks: Annotated[
        str,
        typer.Option(
            help="Some of memcheck, racecheck, initcheck and synccheck.", metavar="NAME[,NAME]"
        ),
    ] = "",
) -> dict[str, Any]:
    """Find bad accesses and races in a solution's GPU kernels, with compute-sanitizer."""
    from kettle.records.options import read_names

    return {"solution": solution, "checks": read_names(checks)}


@_runs("roofline", unused=_OF_A_SOLUTION)
def roofline_command() -> dict[str, Any]:
    """Give the device's measured ceilings, and the least time that a problem can take."""
    return {}


def lint_command(
    problem: ProblemArgument,
    solution: SolutionArgument,
    settings: Annotated["Settings", Offers(("precision", "limits"))],
    as_json: JsonFlag = False,
) -> None:
    """Read a solution for what the judge would reject, without running it."""
    import dataclasses
    import json

    from kettle.common.text import visible
    from kettle.problems.catalog import find_problem
    from kettle.problems.solutions import read_solution
    from kettle.tools.static_check import check_solution, describe_findings

    source = read_solution(solution, settings.limits.source_bytes)
    found = find_problem(problem)
    findings = check_solution(source, found, settings.precision)
    if as_json:
        typer.echo(json.dumps({"findings": list(map(dataclasses.asdict, findings))}, indent=2))
    else:
        typer.echo(visible(describe_findings(findings)))
    raise typer.Exit(int(any(finding.severity == "error" for finding in findings)))


def _run_tool(
    tool: str,
    problem: str,
    settings: "Settings",
    placement: LocalPlacement,
    as_json: bool,
    solution: Path | None = None,
    traces: Path | None = None,
    **arguments: object,
) -> None:
    from kettle.executor.local import LocalExecutor

    # The judge starts first, and imports torch while the rest of this is imported and read.
    with LocalExecutor(placement.device, readable=placement.readable) as executor:
        import asyncio

        from kettle.cli.progress import status_line
        from kettle.common.text import visible
        from kettle.executor.grader import Grader
        from kettle.problems.catalog import find_problem
        from kettle.problems.solutions import read_solution
        from kettle.records.job import Job
        from kettle.records.result import Result
        from kettle.tools.arguments import BadArguments, validate_arguments
        from kettle.tools.table import TOOLS
        from kettle.tools.workbench import Workbench

        found = find_problem(problem)
        if solution is not None:
            arguments["kernel_code"] = read_solution(solution, settings.limits.source_bytes)
        try:
            given = validate_arguments(TOOLS[tool].arguments, arguments)
        except BadArguments as error:
            raise UsageError(f"Bad option: {error}.") from None
        if traces:
            from kettle.cli.traces import check_traceable, write_traces

            check_traceable(traces, found, settings)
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
        if traces and solution and isinstance(result.outcome, Result):
            code = str(arguments["kernel_code"])
            job = Job(task="evaluate", problem=found, solution=code, settings=settings)
            writing = write_traces(traces, solution.stem, job, result.outcome, Grader(executor))
            typer.echo(visible(asyncio.run(writing)), err=True)
    raise typer.Exit(exit_status(result.outcome.failure) or int(not result.ok))


def exit_status(failure: "Failure | None") -> int:
    return 0 if failure is None else _EXIT_STATUSES.get(failure.verdict, 1)
