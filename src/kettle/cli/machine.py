"""kettle doctor and kettle clear-cache: looking after this machine."""

from typing import TYPE_CHECKING, Annotated

import typer

from kettle.cli.options import JsonFlag, Offers
from kettle.common.errors import MachineError

if TYPE_CHECKING:
    from kettle.doctor.examination import Findings
    from kettle.records.job import Placement

_COLOURS = {"ok": "green", "absent": None, "warning": "yellow", "failed": "red"}


def doctor_command(
    placement: Annotated["Placement", Offers(("device",))], as_json: JsonFlag = False
) -> None:
    """Check what this machine has and lacks, and show the device's specs and ceilings."""
    from kettle.cli.progress import status_line
    from kettle.doctor.examination import examine

    with status_line() as status:
        status("Trying torch, the compilers and the judge")
        findings = examine(placement.device)
    failed = [check.name for check in findings.checks if check.status == "failed"]
    if as_json:
        typer.echo(findings.model_dump_json(indent=2, ensure_ascii=True))
    else:
        _print(findings)
        typer.echo(f"\nFailed: {', '.join(failed)}." if failed else "\nkettle can grade here.")
    raise typer.Exit(MachineError.exit_status if failed else 0)


def _print(findings: "Findings") -> None:
    from kettle.common.text import visible
    from kettle.tools.device import describe_machine

    width = max(len(check.name) for check in findings.checks)
    for check in findings.checks:
        status = typer.style(f"{check.status:7}", _COLOURS[check.status])
        typer.echo(f"{status}  {check.name:{width}}  {visible(check.found)}")
        if check.remedy:
            typer.echo(f"{'':{width + 9}}  Remedy: {visible(check.remedy)}")
    if findings.machine:
        typer.echo(f"\n{visible(describe_machine(findings.machine))}")


def clear_cache_command() -> None:
    """Remove the cached builds and precompiled headers."""
    from kettle.common.cache import Cache, default_cache_dir
    from kettle.common.text import visible
    from kettle.executor.host import require_supported_system

    require_supported_system()
    Cache(default_cache_dir()).clear()
    typer.echo(f"Cleared {visible(str(default_cache_dir()))}")
