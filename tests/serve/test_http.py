import asyncio
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright
from support import benchmarks, training
from support import small_problems as problems
from support.cases import kernels, solution
from support.dask_cluster import running, wait_for
from support.http_service import answer_of, serving

from kettle.cli.servers import serve_command
from kettle.common.errors import MachineError, UsageError
from kettle.executor.local_pool import LocalPool
from kettle.records.job import Placement, Settings
from kettle.serve.http import server as http_server
from kettle.serve.http.api import BODY_BYTES, UPLOAD_BYTES

EXAMPLE = Path(__file__).parents[2] / "examples" / "http_client.py"


def honest():
    def forward(x):
        return kernels.leaky(x, 0.1)


def asking(source, **more):
    return {"problem": problems.leaky.source, "solution": source, **more}


ENDLESS = asking("import time; time.sleep(600)")


@pytest.fixture(scope="module")
def service():
    with serving("--max-pending", "3", "--jobs", "1", "--timeout", "300") as service:
        yield service


def pending(service):
    return service.ask("GET", "/health")[1]["pending"]


def test_one_solution_gets_a_result_as_the_description_has_it(service):
    body = asking(f"Here:\r\n```python\r\n{solution(honest)}```", seed=7, timing=False)
    status, result = service.ask("POST", "/v1/evaluate", body)
    assert (status, result["verdict"], result["timing"]) == (200, "correct", None)
    assert result["environment"]["seed"] == 7

    _, description = service.ask("GET", "/openapi.json")
    route = description["paths"]["/v1/evaluate"]["post"]
    for value, part in ((body, route["requestBody"]), (result, route["responses"]["200"])):
        schema = part["content"]["application/json"]["schema"]
        jsonschema.validate(value, {**schema, "components": description["components"]})


def test_a_function_is_graded_at_each_size_with_its_gradients(service):
    body = {"problem": training.PROBLEM, "sizes": ["all"], "backward": True, "timing": False}
    _, result = service.ask("POST", "/v1/evaluate", body | {"solution": training.WRONG_WHEN_WIDE})
    assert [each["verdict"] for each in result["workloads"]] == ["correct", "incorrect"]
    assert result["message"].startswith("At size wide: the gradient of inputs[1] is wrong")


def test_a_batch_keeps_its_order_and_each_its_own_settings(service):
    batch = [
        {**ENDLESS, "timeout_s": 0.2},
        {"problem": "collectives/logsumexp", "solution": "def ("},
        {"problem": "raise ValueError\n", "solution": ""},
    ]
    _, answer = service.ask("POST", "/v1/batch", {"evaluations": batch})
    verdicts = [result["verdict"] for result in answer["results"]]
    assert verdicts == ["timeout", "compile_error", "problem_error"]
    assert service.ask("POST", "/v1/batch", {"evaluations": []}) == (200, {"results": []})


def test_another_benchmarks_files_come_as_one_text(service):
    source = f"{benchmarks.KERNEL}def run(b, a):\n    return gap(a, b)\n"
    problem = "".join(f"==> {name} <==\n{text}\n" for name, text in benchmarks.sol().items())
    body = {
        "problem": problem,
        "solution": benchmarks.manifest({"kernel.py": source}, destination_passing_style=False),
        "sizes": ["2"],
    }
    _, result = service.ask("POST", "/v1/evaluate", body)
    assert (result["verdict"], result["format_verdict"]["passed"]) == ("correct", True)


def test_the_example_client_grades_files(service, tmp_path):
    (tmp_path / "problem.py").write_text(problems.leaky.source)
    (tmp_path / "good.py").write_text(solution(honest))
    (tmp_path / "empty.py").touch()
    command = [sys.executable, EXAMPLE, service.url, "problem.py", "good.py", "empty.py"]
    env = {**os.environ, "no_proxy": "*"}
    printed = subprocess.check_output(command, cwd=tmp_path, env=env, text=True, timeout=300)
    assert printed.startswith("good.py: correct, ")
    assert "times as fast\nempty.py: compile_error" in printed


@pytest.mark.parametrize(
    ("body", "status", "says"),
    [
        (b"", 400, "Invalid JSON"),
        (b"[" * 1000, 400, "Invalid JSON"),
        (b"[" * 100_000, 413, "far more values"),
        (asking("", sizes=[0] * 100_000), 413, "far more values"),
        (asking("", **{f"k{n}": 0 for n in range(100_000)}), 413, "far more values"),
        (asking("", sizes=["x" * 201]), 400, "at most 200 characters"),
        (asking('",[{\\' * 100_000, seed=-1), 400, "seed"),
        (b'{"problem": "\\ud800", "solution": ""}', 400, "Invalid JSON"),
        (b'\xef\xbb\xbf{"problem": "x"}', 400, "`solution` is missing"),
        (asking("", precision="fp8"), 400, "precision"),
        (asking("", limits={}), 400, "`limits` is not a known name"),
        (asking("", readable=["/"]), 400, "`readable` is not a known name"),
        (asking("", require_sandbox=False), 400, "`require_sandbox` is not a known name"),
        (asking("", timeout_s=301), 400, "at most 300"),
        ({"problem": __file__, "solution": ""}, 400, "neither a problem's text nor a name"),
        (asking("", problem=f"\ufeffFILES = {{'w.pt': '{'0' * 64}'}}\r\n"), 400, "server's files"),
        (asking("", problem="A.from_pretrained('us/private')\n"), 400, "us/private would read"),
        (asking("", problem="==> task.yml <==\nfiles: 1\n"), 400, "task.yml: `files` should"),
        (asking("é" * (2**19 + 1)), 413, "A solution is at most 1,048,576 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_its_fault(service, body, status, says):
    answer = service.ask("POST", "/v1/evaluate", body)
    assert answer[0] == status
    assert says in answer[1]["error"]


@settings(max_examples=40)
@given(
    st.dictionaries(
        st.sampled_from(["problem", "solution", "seed", "sizes", "timeout_s", "evaluations"]),
        st.recursive(st.none() | st.floats() | st.integers() | st.text("ab\0é"), st.lists),
    )
)
def test_junk_is_refused(service, body):
    assert service.ask("POST", "/v1/evaluate", body)[0] == 400


@pytest.mark.parametrize("entries", [4, 1_200_000])
def test_a_batch_is_counted_before_it_is_validated(service, entries):
    before = service.process.memory_info().rss
    answer = service.ask("POST", "/v1/batch", {"evaluations": [{}] * entries})
    assert answer == (413, {"error": "A batch holds at most 3 evaluations."})
    assert service.process.memory_info().rss - before < 100 * 2**20


@pytest.mark.parametrize("sent", [b"", b"Content-Length: 9\r\n\r\n{"], ids=["headers", "body"])
def test_idle_connections_make_room_for_new_ones(service, sent):
    start = b"POST /v1/batch HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with contextlib.ExitStack() as stack:
        waiting = stack.enter_context(
            contextlib.closing(service.send("POST", "/v1/evaluate", ENDLESS))
        )
        wait_for(lambda: pending(service) == 1)
        idle = []
        for _ in range(530):
            idle.append(
                stack.enter_context(socket.create_connection((waiting.host, waiting.port), 20))
            )
            idle[-1].sendall(start + sent)
        assert pending(service) == 1  # the oldest of all, which waits for its answer, was kept
        with contextlib.suppress(ConnectionResetError):
            assert idle[0].recv(1) == b""
    wait_for(lambda: pending(service) == 0)


def test_uploads_share_one_bound_on_memory_and_give_it_back(service):
    head = (
        "POST /v1/batch HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Content-Length: {BODY_BYTES}\r\n\r\n"
    )
    host, port = service.url.removeprefix("http://").rsplit(":", 1)

    def status():
        return service.ask("POST", "/v1/batch", {"evaluations": []})[0]

    with contextlib.ExitStack() as uploads:
        for _ in range(UPLOAD_BYTES // BODY_BYTES):
            assert status() == 200
            upload = uploads.enter_context(socket.create_connection((host, int(port)), 30))
            upload.sendall(head.encode() + b" " * (BODY_BYTES - 1))
        wait_for(lambda: status() == 429)
    wait_for(lambda: status() == 200)


def test_too_much_is_refused_even_to_a_client_that_is_still_sending(service):
    spaces = b" " * (BODY_BYTES + 1)
    for body in (spaces, iter([spaces, spaces])):  # the second has no Content-Length
        assert service.ask("POST", "/v1/batch", body, {"Connection": "close"})[0] == 413
    assert service.ask("POST", "/v1/batch", {"evaluations": [ENDLESS] * 4})[0] == 413
    assert service.ask("GET", "/v1/batch")[0] == 405
    assert service.ask("GET", "/")[0] == 404


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "127.0.0.1.rebound.test"}, 403),
        ({"Host": "localhost:1@rebound.test"}, 403),
        ({"Content-Type": "text/plain; application/json"}, 415),
        ({"Host": "LOCALHOST:9000"}, 200),  # through a tunnel
        ({"Host": "[::1]:9000", "Content-Type": "Application/JSON; charset=utf-8"}, 200),
    ],
)
def test_what_only_a_page_would_send_is_refused(service, headers, status):
    assert service.ask("POST", "/v1/batch", {"evaluations": []}, headers)[0] == status


def test_a_browser_cannot_call_it_from_another_origin_or_a_rebound_name(service):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    names = "--host-resolver-rules=MAP rebound.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    post = """([url, mode]) => fetch(url + "/v1/batch", {
        method: "POST", mode, body: '{"evaluations": []}',
        headers: {"Content-Type": "application/json"}})"""
    rebound = service.url.replace("127.0.0.1", "rebound.test")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=[names, "--no-proxy-server"]
        )
        page = browser.new_page()
        assert page.goto(f"{service.url}/health").status == 200  # typed by the user
        assert page.goto(f"{rebound}/health").status == 403
        for target in ([rebound, "same-origin"], [service.url, "no-cors"]):
            with page.expect_response("**/v1/batch") as seen:
                page.evaluate(f"target => {{ ({post})(target).catch(() => null) }}", target)
            assert seen.value.status == 403


def test_a_full_queue_answers_429_and_a_client_that_leaves_frees_its_places(service):
    first = service.send("POST", "/v1/batch", {"evaluations": [ENDLESS] * 2})
    wait_for(lambda: pending(service) == 2)
    refused = service.send("POST", "/v1/batch", {"evaluations": [ENDLESS] * 2}).getresponse()
    assert (refused.status, refused.headers["Retry-After"]) == (429, "5")
    assert "2 of the queue's 3" in json.load(refused)["error"]
    second = service.send("POST", "/v1/evaluate", asking("def ("))
    wait_for(lambda: pending(service) == 3)
    first.close()
    assert answer_of(second)[1]["verdict"] == "compile_error"
    assert pending(service) == 0


def test_stopping_answers_those_who_wait_and_leaves_no_process():
    with serving() as service:
        waiting = service.send("POST", "/v1/evaluate", ENDLESS)
        wait_for(lambda: pending(service) == 1)
        judges = service.process.children(recursive=True)
        service.process.send_signal(signal.SIGTERM)
        assert answer_of(waiting)[0] == 503
        assert judges
        wait_for(lambda: not any(map(running, judges)), 60)


def test_an_address_off_loopback_needs_a_good_token(monkeypatch):
    monkeypatch.setattr(http_server.socket, "create_server", lambda *_, **__: pytest.fail("bound"))
    for host in ("0.0.0.0", "::", "", "localhost.test"):
        with pytest.raises(UsageError, match="needs a token"):
            http_server.bind(host, 0, None)
    monkeypatch.setenv("KETTLE_TOKEN", "secret")
    with pytest.raises(UsageError, match="16 or more"):
        http_server.read_token()


@pytest.mark.parametrize(
    ("layers", "allowed", "refusal"),
    [
        (("landlock",), False, "kept from your files and the network,"),
        (("seccomp", "rlimits"), False, "kept from your files,"),
        (("landlock", "seccomp"), False, None),
        ((), True, None),
    ],
)
def test_it_starts_only_with_confinement_unless_told(
    executor, monkeypatch, layers, allowed, refusal
):
    class Host:
        async def machine(self):
            return (await executor.machine()).model_copy(update={"sandbox": layers})

    started = []
    monkeypatch.setattr(LocalPool, "_executor", lambda *_: Host())
    monkeypatch.setattr(http_server.Server, "run", lambda *_: started.append(True))
    monkeypatch.delenv("KETTLE_TOKEN", raising=False)
    arguments = {"port": 0, "allow_unconfined": allowed}
    if refusal:
        with pytest.raises(MachineError, match=f"{refusal}.*--allow-unconfined"):
            serve_command(Settings(), Placement(device="cpu"), **arguments)
    else:
        serve_command(Settings(), Placement(device="cpu"), **arguments)
    assert bool(started) != bool(refusal)


def test_only_a_connection_whose_headers_never_end_is_closed(monkeypatch):
    monkeypatch.setattr(http_server, "_HEADERS_TIMEOUT_S", 0.5)
    unfinished = b"POST /v1/evaluate HTTP/1.1\r\nHost: localhost\r\n"
    headers = unfinished + b"Content-Type: application/json\r\nContent-Length: 2\r\n\r\n"

    async def hear(address, *pieces):
        reader, writer = await asyncio.open_connection(*address)
        for piece in pieces:
            writer.write(piece)
            await asyncio.sleep(1)
        heard = await asyncio.wait_for(reader.read(), 60)
        writer.close()
        return heard[:12]

    async def talk(listener):
        server = http_server.Server(LocalPool("cpu"), Settings(), 1, None)
        serving_task = asyncio.create_task(server.serve([listener]))
        clients = [(), (unfinished,), (headers, b"{}" + unfinished)]
        heard = await asyncio.gather(*(hear(listener.getsockname(), *c) for c in clients))
        server.should_exit = True
        await serving_task
        return heard

    with http_server.bind("127.0.0.1", 0, None) as listener:
        assert asyncio.run(talk(listener)) == [b"", b"", b"HTTP/1.1 400"]
