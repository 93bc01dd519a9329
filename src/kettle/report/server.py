"""Serves a report while its runs grow. Only the report's own pages have an address."""

import hashlib
import ipaddress
import logging
import socket
import threading
import time
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from urllib.parse import urlsplit

from kettle.common.errors import KettleError, UsageError
from kettle.common.text import visible
from kettle.report.pages import following
from kettle.report.site import INDEX, Site

_log = logging.getLogger(__name__)
# A sweep needs the cores more than its report does.
_REST_OVER_WORK = 4
_LEAST_REST_S = 0.5


class ReportServer(ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = 64

    def __init__(self, site: Site, host: str, port: int) -> None:
        self.site = site
        self._refreshing = threading.Lock()
        self._rest_until = 0.0
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except (OSError, TypeError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise UsageError(f"Cannot serve on {host}, port {port}: {cause}.") from error
        address, port = self.socket.getsockname()[:2]
        self.is_private = ipaddress.ip_address(address).is_loopback
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{port}/"

    def page(self, name: str) -> bytes | None:
        self._refresh()
        if name in self.site.pages:
            with suppress(OSError):
                return (self.site.out / name).read_bytes()
        return None

    def _refresh(self) -> None:
        """Others get the pages as they are, rather than wait."""
        if time.monotonic() < self._rest_until or not self._refreshing.acquire(blocking=False):
            return
        began = time.monotonic()
        try:
            self.site.refresh()
        except KettleError as error:
            _log.warning("The report was not brought up to date: %s", visible(str(error)))
        finally:
            ended = time.monotonic()
            self._rest_until = ended + max(_LEAST_REST_S, _REST_OVER_WORK * (ended - began))
            self._refreshing.release()


class _Handler(BaseHTTPRequestHandler):
    server: ReportServer
    timeout = 30

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        if self.server.is_private and not _is_local(self.headers.get("Host", "")):
            # Else a web page could point a name of its own at this port, and read the report.
            self.send_error(HTTPStatus.FORBIDDEN, "Open the report at localhost")
            return
        page = self.server.page(self.path.partition("?")[0].removeprefix("/") or INDEX)
        if page is None:
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        version = hashlib.sha256(page).hexdigest()[:16]
        unchanged = self.headers.get("If-None-Match") == f'"{version}"'
        self.send_response(HTTPStatus.NOT_MODIFIED if unchanged else HTTPStatus.OK)
        self.send_header("ETag", f'"{version}"')
        self.send_header("Cache-Control", "no-cache")
        if unchanged:
            self.end_headers()
            return
        body = following(page, version)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_: object, **__: object) -> None:
        """An open page asks every few seconds, which would flood the terminal."""


def _is_local(host_header: str) -> bool:
    try:
        name = urlsplit(f"//{host_header}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
