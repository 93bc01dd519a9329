"""kettle trajectories: episodes in the formats that trainers and viewers read."""

from pathlib import Path
from typing import Annotated

import typer


def trajectories_command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For chat.jsonl and atif/.")],
    only_correct: Annotated[
        bool, typer.Option("--only-correct", help="Only where the model's submission passed.")
    ] = False,
) -> None:
    """Export episodes as chat-format JSONL and as ATIF."""
    from kettle.common.text import visible
    from kettle.rl.trajectories.export import export_trajectories

    count = export_trajectories(runs, out, only_correct)
    typer.echo(visible(f"Wrote {count} episode{'' if count == 1 else 's'} to {out}."))
