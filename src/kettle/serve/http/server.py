"""Starts and stops the HTTP service."""

import asyncio
import os
import re
import socket

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from kettle.common.errors import MachineError, UsageError
from kettle.executor.pool import Pool, require_confinement
from kettle.records.job import Settings
from kettle.serve.http.guard import guarded, is_loopback
from kettle.serve.http.routes import Routes

TOKEN_VARIABLE = "KETTLE_TOKEN"  # not an option, which every user of the machine could read

_STOP_TIMEOUT_S = 10
_HEADERS_TIMEOUT_S = 30
_SPARE_CONNECTIONS = 512  # beside one for each place in the queue


def read_token() -> str | None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if token and not re.fullmatch(r"[!-~]{16,}", token):
        raise UsageError(f"{TOKEN_VARIABLE} needs 16 or more ASCII characters, and no spaces.")
    return token or None


def bind(host: str, port: int, token: str | None) -> socket.socket:
    if token is None and not is_loopback(host):
        raise UsageError(
            f"Others could reach {host!r}, so it needs a token: "
            f"export {TOKEN_VARIABLE}=$(openssl rand -hex 24)"
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # the second is for a name that cannot be encoded
        raise MachineError(f"Cannot listen on {host!r}, port {port}: {error}") from error


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def check_devices(pool: Pool, allow_unconfined: bool) -> dict[str, int]:
    capacity = await pool.capacity()
    for kind in () if allow_unconfined else capacity:
        require_confinement(await pool.describe(kind))
    return capacity


class _Connection(H11Protocol):
    """uvicorn alone would wait for ever for a request's headers, on any number of connections."""

    most: int

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request()
        if len(self.connections) > self.most:
            # Refusing the newest instead would let idle clients keep all others out.
            idle = [c for c in self.connections if isinstance(c, _Connection) and c._is_idle()]
            oldest = min(idle, key=lambda connection: connection._since)
            self.connections.discard(oldest)
            oldest.transport.abort()

    def _is_idle(self) -> bool:
        """Whether it is the client that has yet to send, or to read."""
        cycle = self.cycle
        return not cycle or cycle.response_complete or cycle.more_body or self.flow.write_paused

    def on_response_complete(self) -> None:
        self._expect_request()
        super().on_response_complete()

    def _expect_request(self) -> None:
        answered, self._since = self.cycle, self.loop.time()

        def close_if_none_came() -> None:
            if self.cycle is answered:
                self.transport.close()

        self.loop.call_later(_HEADERS_TIMEOUT_S, close_if_none_came)


class Server(uvicorn.Server):
    def __init__(self, pool: Pool, settings: Settings, max_pending: int, token: str | None):
        class Connection(_Connection):
            most = max_pending + _SPARE_CONNECTIONS

        self._routes = Routes(pool, settings, max_pending, needs_token=token is not None)
        config = uvicorn.Config(
            guarded(self._routes.router, token),
            http=Connection,
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_graceful_shutdown=_STOP_TIMEOUT_S,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._routes.stopping.set()  # waiting clients get an answer, and not a cut connection
        await super().shutdown(sockets)
