"""A model server on loopback that follows a script, one entry for each request."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.model_wire import Say

from kettle.agent.model import ModelConfig

KEY = "dummy-key-0123456789"


@dataclass(frozen=True)
class Status:
    code: int
    body: str = '{"error": {"message": "Scripted failure"}}'
    headers: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Stream:
    """These very lines; then a clean end, a broken connection, or one line for ever."""

    lines: tuple | list = ()
    then: str = "end"  # or "break", "trickle"
    trickled: str = ": still here\n\n"
    headers: dict = field(default_factory=dict)


def refusal(status, message, **fields):
    return Status(status, json.dumps({"error": {"message": message, **fields}}))


class Silence:
    """No answer at all."""


class ModelServer(ThreadingHTTPServer):
    def __init__(self, wire, script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.wire = wire
        self.script = list(script)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.spec = f"{wire.prefix}/scripted"
        self.requests = []
        self.keys = set()
        self.path = wire.path  # the only one that it serves, query included
        self.pages = {}  # what a GET finds, by path
        self.headers = None  # of the latest request
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def config(self, **more):
        return ModelConfig(**{"spec": self.spec, "base_url": self.url, **more})

    def told(self, request=-1):
        """The user messages and tool results in a request."""
        return [text for kind, _, text in self.wire.read(self.requests[request]) if kind != "call"]

    def next_step(self, path, body):
        """Refuses a malformed history, as the providers do."""
        self.requests.append(body)
        try:
            assert path == self.path and body["stream"] is True
            unanswered = []
            for kind, call_id, text in self.wire.read(body):
                if kind == "call":
                    assert isinstance(json.loads(text), dict)
                    unanswered.append(call_id)
                elif kind == "result":
                    unanswered.remove(call_id)
                else:
                    assert not unanswered
            assert not unanswered
            step = self.script.pop(0)
        except (AssertionError, ValueError, LookupError) as error:
            return Status(422, f"A malformed or unexpected request: {error!r}")
        return Stream(self.wire.stream(step, len(self.requests))) if isinstance(step, Say) else step


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.keys.add(self.headers["X-Api-Key"] or self.headers["Authorization"].split()[1])
        self.server.headers = self.headers
        step = self.server.next_step(self.path, body)
        self.close_connection = True
        with suppress(ConnectionError):
            if isinstance(step, Status):
                headers = {"Content-Type": "application/json", **step.headers}
                self._respond(step.code, headers, Stream([step.body]))
            elif isinstance(step, Stream):
                self._respond(200, {"Content-Type": "text/event-stream", **step.headers}, step)
            else:
                self.server.closing.wait(300)

    def do_GET(self):
        page = self.server.pages.get(self.path)
        self.close_connection = True
        headers = {"Content-Type": "application/json"}
        self._respond(200 if page else 404, headers, Stream([json.dumps(page)]))

    def _respond(self, code, headers, stream):
        self.send_response(code)
        for header in {**headers, "Transfer-Encoding": "chunked", "Connection": "close"}.items():
            self.send_header(*header)
        self.end_headers()
        for line in stream.lines:
            self._chunk(line if isinstance(line, bytes) else line.encode())
        while stream.then == "trickle" and not self.server.closing.wait(0.05):
            self._chunk(stream.trickled.encode())
        if stream.then == "end":
            self._chunk(b"")

    def _chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass
