"""`kettle report --serve`, as a real process on a loopback port."""

import http.client
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from urllib.parse import urlsplit

import pytest
from support.event_logs import faster, sample

from kettle.cli.results import report_command
from kettle.common.errors import UsageError


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The pages go into the run itself, beside files that must stay unserved."""
    run = tmp_path_factory.mktemp("served")
    sample(run, "first", faster(2))
    (run / "notes.html").write_text("private")
    command = [sys.executable, "-m", "kettle", "report", run, "--out", run, "--serve", "--port=0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell starts its background jobs with Ctrl-C ignored, and children inherit that.
    heed = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, preexec_fn=heed, **pipes) as process:
        try:
            yield run, urlsplit(process.stdout.readline().strip())
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=60), process.returncode) == (("", ""), 0)
        finally:
            process.kill()


def ask(url, path, method="GET", **headers):
    with closing(http.client.HTTPConnection(url.hostname, url.port, timeout=60)) as connection:
        connection.request(method, path, headers=headers)
        answer = connection.getresponse()
        return answer.status, answer.read().decode(), answer.getheader("ETag")


def test_it_listens_on_loopback_and_follows_the_run(served):
    run, url = served
    assert url.hostname == "127.0.0.1"
    status, page, version = ask(url, "/")
    assert (status, "1 of 1 correct" in page) == (200, True)
    assert ask(url, "/index.html", **{"If-None-Match": version})[0] == 304
    sample(run, "second", "gave_up")
    deadline = time.monotonic() + 60
    while "1 of 2 correct" not in ask(url, "/", **{"If-None-Match": version})[1]:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    (newest,) = run.glob("episodes/episode-1-*.html")
    assert "Not submitted" in ask(url, f"/episodes/{newest.name}")[1]


@pytest.mark.parametrize(
    "path",
    [
        "/notes.html",
        "/.ledger.json",
        "/episodes/",
        "/episodes/episode-0/events.jsonl",
        "/problems/../notes.html",
        "/problems/%2e%2e/notes.html",
    ],
)
def test_it_serves_nothing_but_the_pages(served, path):
    assert ask(served[1], path)[0] == 404


def test_it_answers_only_reads_under_a_local_name(served):
    _, url = served
    assert ask(url, "/", Host=f"localhost:{url.port}")[0] == 200
    assert ask(url, "/", Host="rebound.invalid")[0] == 403
    assert ask(url, "/", "HEAD")[:2] == (200, "")
    assert ask(url, "/", "POST")[0] == 501


def test_a_port_in_use_and_a_port_without_a_server_are_usage_errors(tmp_path):
    sample(tmp_path, "p", None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UsageError, match=f"port {port}: Address already in use"):
            report_command([tmp_path], serve=True, port=port)
    with pytest.raises(UsageError, match="need --serve"):
        report_command([tmp_path], port=port)
