"""kettle export: a run's best kernels, as modules that need no kettle."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kettle.cli.options import Json
from kettle.cli.own_options import Overwrite, Readable

if TYPE_CHECKING:
    from kettle.authoring.export import Export


def export_command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets a folder for each problem.")],
    problem: Annotated[
        str | None, typer.Argument(metavar="[PROBLEM]", help="Only this one of its problems.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="cpu|cuda[:N]", help="By default the run's kind.")
    ] = None,
    readable: Readable = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Check a run's best kernels again, and write them as modules that need no kettle."""
    import asyncio
    import json

    from kettle.authoring.export import export_best, plan_folders
    from kettle.authoring.export.candidates import find_candidates
    from kettle.cli.progress import status_line
    from kettle.common.text import visible
    from kettle.executor.base import Executor
    from kettle.executor.shared import shared_executor

    def executor_for(kind: str) -> Executor:
        return shared_executor(device or kind, readable or ())

    exports = []
    folders = plan_folders(find_candidates(run, problem), out, overwrite=overwrite)
    for folder, candidates in folders.items():
        with status_line() as status:
            exports.append(asyncio.run(export_best(candidates, folder, executor_for, status)))
        for warning in exports[-1].warnings:
            typer.echo(visible(f"warning: {warning}"), err=True)
        typer.echo(visible(_summary(exports[-1])), err=as_json)
    if as_json:
        rows = [
            {
                "problem": each.problem,
                "module": each.module and str(each.module),
                "verified": each.record and each.record.model_dump(mode="json"),
                "warnings": each.warnings,
            }
            for each in exports
        ]
        typer.echo(json.dumps({"exports": rows}, indent=2))
    raise typer.Exit(int(any(each.module is None for each in exports)))


def _summary(export: "Export") -> str:
    from kettle.common.units import microseconds, ratio

    if export.record is None:
        return f"{export.problem}: not exported."
    if (speed := export.record.speed) is None:
        return f"{export.problem}: {export.module}"
    return (
        f"{export.problem}: {export.module}, speedup {ratio(speed.speedup)}, call time "
        f"{microseconds(speed.call_us)} against {microseconds(speed.original_call_us)}"
    )
