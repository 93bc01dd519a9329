"""The Model Context Protocol over stdio, in front of a `McpSession`."""

import asyncio
import itertools
import signal
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from kettle.common.errors import KettleError
from kettle.executor.base import Progress
from kettle.sandbox.policy import left_exposed
from kettle.sandbox.sandbox import Sandbox
from kettle.serve.mcp.session import LIST, McpSession
from kettle.tools.workbench import ToolResult

HEARTBEAT_S = 5  # some clients give up only on a call that stays silent
INSTRUCTIONS = (
    "kettle checks and times kernels that replace a PyTorch module. Call open_problem first: it "
    "gives the task, the rules and an example. Write the solution to a file, try it with the other "
    "tools, and call submit_kernel for its speedup as often as you like. The first build "
    "can take minutes. If a call times out, repeat it unchanged: its work has gone on."
)

RequestContext = ServerRequestContext[Any]


async def serve(session: McpSession) -> None:
    """Until the client hangs up."""

    async def list_tools(_: RequestContext, __: object) -> types.ListToolsResult:
        layers = await asyncio.to_thread(_sandbox_layers)
        tools = [
            types.Tool(
                name=spec.name,
                description=spec.description,
                input_schema=spec.parameters,
                annotations=annotations(spec.name, layers),
            )
            for spec in session.specs()
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(
        context: RequestContext, call: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if client := context.session.client_params:
            session.client = client.client_info.name
        try:
            with _progress(context, call.name) as progress:
                result = await session.call(call.name, call.arguments or {}, progress)
        except KettleError as error:
            result = ToolResult(False, str(error))
        content = types.TextContent(type="text", text=result.text)
        return types.CallToolResult(content=[content], is_error=not result.ok)

    server = Server(
        "kettle",
        version=metadata.version("kettle"),
        instructions=INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
    if sys.platform != "win32":
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, _stop, session, number)
    try:
        async with stdio_server() as (reader, writer):
            await server.run(reader, writer, server.create_initialization_options())
    except* BrokenPipeError:
        pass  # the client died before an answer
    finally:
        session.close()


def annotations(tool: str, layers: Collection[str]) -> types.ToolAnnotations:
    """Clients skip asking the user on the strength of these, so they follow the host's sandbox."""
    # All but the list add to the run folder, and most run the agent's code.
    is_unconfined = tool != LIST and bool(left_exposed(layers))
    return types.ToolAnnotations(
        read_only_hint=tool == LIST,
        destructive_hint=is_unconfined,
        open_world_hint=is_unconfined,
    )


def _sandbox_layers() -> Collection[str]:
    """The judge knows too, but only after importing torch, for which a client may not wait."""
    with (
        suppress(KettleError, OSError),  # the first call will say what is wrong
        tempfile.TemporaryDirectory(prefix="kettle-") as root,
        closing(Sandbox(None, Path(root))) as sandbox,
    ):
        return sandbox.layers
    return ()


def _stop(session: McpSession, number: int) -> None:
    """Cancelling would wait for the thread that reads stdin. The judges exit with this process."""
    try:
        session.close()
    finally:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


@contextmanager
def _progress(context: RequestContext, line: str) -> Iterator[Progress]:
    """Sends each line that a job reports, from any thread, and repeats it while nothing is new."""
    loop = asyncio.get_running_loop()
    lines: asyncio.Queue[str] = asyncio.Queue()

    async def send(line: str) -> None:
        for count in itertools.count(1):
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_S):
                    line = await lines.get()
            await context.session.report_progress(count, message=line)

    def report(line: str) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lines.put_nowait, line)

    sender = asyncio.create_task(send(line))
    try:
        yield report
    finally:
        sender.cancel()
