"""kettle scores: the leaderboard in the terminal, or as a file."""

import sys
from enum import StrEnum
from typing import Annotated

import typer

from kettle.cli.options import Json
from kettle.cli.report import Runs
from kettle.common.errors import UsageError


class By(StrEnum):
    level = "level"
    suite = "suite"


def scores_command(
    runs: Runs,
    by: Annotated[By | None, typer.Option(help="Score each level or suite by itself.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="CSV on stdout.")] = False,
    as_json: Json = False,
) -> None:
    """Score each model: correct rate, fast_p, speedup, pass@k and cost, with intervals."""
    from rich.console import Console

    from kettle.scores import files as score_files
    from kettle.scores.boards import Breakdown, boards
    from kettle.scores.reading import read_summaries
    from kettle.scores.tables import print_scores

    if as_csv and as_json:
        raise UsageError("Choose one of --csv and --json.")
    episodes, unreadable = read_summaries(runs)
    found = boards(episodes)
    breakdown: Breakdown | None = by.value if by else None
    if as_json:
        sys.stdout.write(score_files.as_json(found, breakdown, unreadable))
    elif as_csv:
        sys.stdout.buffer.write(score_files.as_csv(found, breakdown).encode())
    else:
        print_scores(Console(), found, breakdown)
