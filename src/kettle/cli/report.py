"""kettle report: the pages of one or more runs."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from kettle.common.errors import UsageError

Runs = Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.")]
_LOOPBACK, _PORT = "127.0.0.1", 8321


def report_command(
    runs: Runs,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Where the pages go.", show_default="the first run's report/"
        ),
    ] = None,
    serve: Annotated[
        bool, typer.Option("--serve", help="Serve the pages, and follow the runs as they grow.")
    ] = False,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to serve.")] = _LOOPBACK,
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free port.")
    ] = _PORT,
) -> None:
    """Write the leaderboard, problem and episode pages. Prints where they are."""
    from kettle.common.text import visible
    from kettle.report.site import Site, write_report
    from kettle.runs.layout import REPORT_FOLDER

    out = out or runs[0] / REPORT_FOLDER
    if not serve:
        if (host, port) != (_LOOPBACK, _PORT):
            raise UsageError("--host and --port need --serve.")
        typer.echo(visible(str(write_report(runs, out))))
        return

    from kettle.report.server import ReportServer

    site = Site(runs, out)
    # An empty host, as from an unset shell variable, would mean every address.
    with ReportServer(site, host or _LOOPBACK, port) as server, suppress(KeyboardInterrupt):
        site.refresh()
        if not server.is_private:
            typer.echo("warning: anyone who can reach this port can read the report.", err=True)
        typer.echo(server.url)
        server.serve_forever()
