"""kettle mcp and kettle serve: the tools for a coding agent, and grading over HTTP."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kettle.backends.table import BACKENDS, BackendName
from kettle.cli.options import LocalPlacement

if TYPE_CHECKING:
    from kettle.records.job import Placement, Settings


def mcp_command(
    settings: "Settings",
    placement: LocalPlacement,
    backend: Annotated[
        BackendName | None,
        typer.Option(metavar="|".join(BACKENDS), help="What to write, unless the agent chooses."),
    ] = None,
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
    from kettle.executor.local import LocalExecutor

    require_extra("mcp", "kettle mcp")
    # The judge starts first, and imports torch while the rest of this is imported.
    with LocalExecutor(placement.device, readable=placement.readable) as executor:
        import asyncio

        from kettle.runs.folder import default_run_folder
        from kettle.serve.mcp.server import serve
        from kettle.serve.mcp.session import McpSession

        folder = (out or default_run_folder()).absolute()
        asyncio.run(serve(McpSession(executor, settings, backend, tools, folder)))


def serve_command(
    settings: "Settings",
    placement: "Placement",
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Off loopback, KETTLE_TOKEN must be set.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")
    ] = 8421,
    max_pending: Annotated[
        int, typer.Option(min=1, metavar="N", help="Evaluations that may run or wait.")
    ] = 256,
    allow_unconfined: Annotated[
        bool, typer.Option("--allow-unconfined", help="Start without file and network confinement.")
    ] = False,
) -> None:
    """Grade solutions that are sent over HTTP. Prints its URL once it is ready.

    The grading options are the defaults for requests; --timeout and --limit also bound them.
    """
    import asyncio

    from kettle.common.extras import require_extra

    require_extra("serve", "kettle serve")
    from kettle.common.text import visible
    from kettle.executor.opening import open_executor
    from kettle.executor.warming import warm
    from kettle.serve.http import server as http_server

    token = http_server.read_token()
    with http_server.bind(host, port, token) as listener, open_executor(**dict(placement)) as pool:
        for name, count in asyncio.run(http_server.check_devices(pool, allow_unconfined)).items():
            typer.echo(f"{visible(name)}: {count} at a time", err=True)
        warm(pool)
        server = http_server.Server(pool, settings, max_pending, token)
        typer.echo(http_server.url_of(listener))
        server.run([listener])
