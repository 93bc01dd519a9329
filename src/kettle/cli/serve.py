"""kettle serve: grading over HTTP."""

from typing import Annotated

import typer

from kettle.cli.options import Grading, with_grading
from kettle.cli.sweep_options import Jobs, Scheduler


@with_grading
def serve_command(
    grading: Grading,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Off loopback, KETTLE_TOKEN must be set.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")
    ] = 8421,
    scheduler: Scheduler = None,
    jobs: Jobs = None,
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
    from kettle.serve.http import server as http_server

    settings, token = grading.settings(), http_server.read_token()
    with (
        http_server.bind(host, port, token) as listener,
        open_executor(
            grading.device, scheduler=scheduler, jobs=jobs, readable=grading.readable or ()
        ) as pool,
    ):
        for name, count in asyncio.run(http_server.check_devices(pool, allow_unconfined)).items():
            typer.echo(f"{visible(name)}: {count} at a time", err=True)
        server = http_server.Server(pool, settings, max_pending, token)
        typer.echo(http_server.url_of(listener))
        server.run([listener])
