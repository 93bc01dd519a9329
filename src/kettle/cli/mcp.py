"""kettle mcp: the tools over the Model Context Protocol."""

from pathlib import Path
from typing import Annotated

import typer

from kettle.cli.options import Grading, with_grading
from kettle.cli.run_options import BackendOption


@with_grading
def mcp_command(
    grading: Grading,
    backend: BackendOption = None,
    tools: Annotated[
        str, typer.Option(metavar="NAME[,NAME]", help="single, default, all, or tools.")
    ] = "all",
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run folder to add to.", show_default="runs/TIME"),
    ] = None,
) -> None:
    """Serve the tools to a coding agent, over stdin and stdout."""
    from kettle.common.extras import require_extra

    require_extra("mcp", "kettle mcp")
    settings = grading.settings()
    # The judge starts first, and imports torch while the rest of this is imported.
    with grading.executor() as executor:
        import asyncio

        from kettle.agent.folder import default_run_folder
        from kettle.serve.mcp.server import serve
        from kettle.serve.mcp.session import Session

        folder = (out or default_run_folder()).absolute()
        asyncio.run(serve(Session(executor, settings, backend, tools, folder)))
