"""kettle report, scores and trajectories: what runs hold, as pages, figures and training data."""

import sys
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from kettle.cli.options import JsonFlag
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
    from kettle.runs.folder import REPORT_FOLDER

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


class By(StrEnum):
    level = "level"
    suite = "suite"


def scores_command(
    runs: Runs,
    by: Annotated[By | None, typer.Option(help="Score each level or suite by itself.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="CSV on stdout.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Score each model: correct rate, fast_p, speedup, pass@k and cost, with intervals."""
    from rich.console import Console

    from kettle.scores import files as score_files
    from kettle.scores.boards import Breakdown, boards
    from kettle.scores.coverage import read_coverage
    from kettle.scores.reading import name_runs, read_summaries
    from kettle.scores.tables import print_scores

    if as_csv and as_json:
        raise UsageError("Choose one of --csv and --json.")
    named = name_runs(runs)
    episodes, unreadable = read_summaries(named)
    coverage = read_coverage(named, episodes)
    found = boards(episodes, coverage)
    breakdown: Breakdown | None = by.value if by else None
    if as_json:
        sys.stdout.write(score_files.as_json(found, breakdown, coverage.values(), unreadable))
    elif as_csv:
        sys.stdout.buffer.write(score_files.as_csv(found, breakdown).encode())
    else:
        print_scores(Console(), found, breakdown, coverage.values())


def trajectories_command(
    runs: Runs,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For chat.jsonl and atif/.")],
    only_correct: Annotated[
        bool, typer.Option("--only-correct", help="Only where the model's submission passed.")
    ] = False,
    arguments_as_text: Annotated[
        bool,
        typer.Option("--arguments-as-text", help="Write calls' arguments as OpenAI's API does."),
    ] = False,
) -> None:
    """Export episodes as chat-format JSONL and as ATIF."""
    from kettle.common.text import visible
    from kettle.rl.trajectories.export import export_trajectories

    count = export_trajectories(runs, out, only_correct, arguments_as_text)
    typer.echo(visible(f"Wrote {count} episode{'' if count == 1 else 's'} to {out}."))
