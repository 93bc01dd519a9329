"""Who may call the HTTP service, and how a request is refused."""

import asyncio
import contextlib
import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kettle.common.errors import MachineError
from kettle.serve.http.api import Error

_LINGER_S = 5
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:]+))(?::[0-9]+)?")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def guarded(app: ASGIApp, token: str | None) -> ASGIApp:
    """Checks each request, and answers the `HTTPException` of any route with an `Error`."""

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        unread = True

        async def watched() -> Message:
            nonlocal unread
            message = await receive()
            unread = message.get("more_body", False)
            return message

        try:
            _check(Headers(scope=scope), token)
            # With an app in the scope, a router raises its 404 and 405 instead of sending them.
            await app({**scope, "app": app}, watched, send)
        except ClientDisconnect:
            return
        except (HTTPException, MachineError) as error:
            refusal = error if isinstance(error, HTTPException) else HTTPException(503, str(error))
            body = Error(error=refusal.detail).model_dump_json().encode()
            headers = Response(body, headers=refusal.headers, media_type="application/json")
            start = {"status": refusal.status_code, "headers": headers.raw_headers}
            await send({"type": "http.response.start", **start})
            await send({"type": "http.response.body", "body": body, "more_body": True})
            # A client that is still sending would see a reset connection instead of the answer.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_S):
                    while unread:
                        await watched()
            await send({"type": "http.response.body"})

    return guard


def _check(headers: Headers, token: str | None) -> None:
    # Browsers set these, and a page cannot change them. "none" is an address typed by the user.
    if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
        raise HTTPException(403, "Web pages may not call this service.")
    if token is None:
        # A page whose own name was pointed at this machine counts as the same origin.
        host = _HOST.fullmatch(headers.get("host", "").lower())
        if not host or not is_loopback(host[1] or host[2]):
            raise HTTPException(403, "Without a token, the Host must be localhost or 127.0.0.1.")
        return
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(
        given.strip().encode(), token.encode()
    ):
        message = "Send the server's token as `Authorization: Bearer TOKEN`."
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
