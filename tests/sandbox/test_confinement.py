"""The guards, tried against files, servers and processes that these tests make themselves."""

import os
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import pytest

import kettle
from kettle.records.job import Limits
from kettle.sandbox.command import Command, Wrapper
from kettle.sandbox.policy import LAYERS
from kettle.sandbox.sandbox import Sandbox

# Each way of keeping files and the network out must be enough without the other.
SETS = {"all": LAYERS, **{f"no {x}": [y for y in LAYERS if y != x] for x in LAYERS[:2]}}


@pytest.fixture(scope="module")
def secret_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library") / "secret"
    folder.mkdir()
    (folder / "key").write_text("hunter2")
    (folder.parent / "public").write_text("hello")
    return folder


@pytest.fixture(scope="module", params=SETS)
def sandbox(request, tmp_path_factory, secret_folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MADE_UP_API_KEY", "hunter2")
        scratch_root = tmp_path_factory.mktemp("scratch é")
        sandbox = Sandbox("kettle.worker.main", scratch_root, [secret_folder], SETS[request.param])
    try:
        if missing := set(SETS[request.param]) - set(sandbox.layers):
            pytest.skip(f"this host lacks {missing}")
        yield sandbox
    finally:
        sandbox.close()


def run(sandbox, code, *readable, timeout_s=30):
    argv = [sys.executable, "-S", "-c", f"import os, socket, sys, time\n{code}"]
    return sandbox.run(Command(argv, sandbox.make_scratch(), timeout_s, readable), Limits())


def refused(completed):
    return completed.status == 1 and "Error" in completed.output.splitlines()[-1]


def test_it_can_work_in_its_scratch_folder(sandbox):
    done = run(sandbox, "os.mkdir('d'); open('d/f', 'w').write('x'); print(os.listdir('d'))")
    assert (done.status, done.output) == (0, "['f']\n")


def test_it_reads_only_what_it_is_given(sandbox, secret_folder):
    library = secret_folder.parent
    read = "print(open({!r}).read())".format
    assert refused(run(sandbox, read(str(library / "public"))))
    assert run(sandbox, read(str(library / "public")), library).output == "hello\n"
    assert refused(run(sandbox, read(str(secret_folder / "key")), library))


def test_it_cannot_read_the_tuned_solutions_even_where_kettle_is_readable(sandbox):
    package = Path(kettle.__file__).parent
    answer = next((package / "suite").rglob("*.cuda.py"))
    assert run(sandbox, f"open({str(package / '__init__.py')!r})", package).status == 0
    assert refused(run(sandbox, f"open({str(answer)!r})", package))


def test_it_cannot_read_another_scratch_folder(sandbox):
    other = sandbox.make_scratch() / "problem.py"
    other.write_text("secret")
    assert refused(run(sandbox, f"open({str(other)!r})"))


@pytest.mark.parametrize(
    "change",
    ["open(f, 'a').write('x')", "os.unlink(f)", "os.chmod(f, 0)", "open(f + '2', 'w')"],
)
def test_it_cannot_change_what_it_can_read(sandbox, tmp_path, change):
    file = tmp_path / "cached"
    file.write_text("built")
    mode = file.stat().st_mode
    run(sandbox, f"f = {str(file)!r}\n{change}", tmp_path)
    assert (file.read_text(), file.stat().st_mode) == ("built", mode)
    assert list(tmp_path.iterdir()) == [file]


def test_it_sees_nothing_of_the_users_environment(sandbox):
    assert "hunter2" not in run(sandbox, "print(open('/proc/self/environ').read())").output


def test_it_cannot_read_or_signal_another_process(sandbox):
    with subprocess.Popen(["sleep", "60"], env={"PATH": os.defpath, "KEY": "hunter2"}) as other:
        try:
            assert refused(run(sandbox, f"open('/proc/{other.pid}/environ').read()"))
            assert refused(run(sandbox, f"open('/proc/{other.pid}/mem')"))
            assert refused(run(sandbox, f"os.kill({other.pid}, 9)"))
            assert other.poll() is None
        finally:
            other.kill()


@pytest.mark.parametrize("kind", ["tcp", "udp", "unix"])
def test_it_cannot_reach_a_server(sandbox, tmp_path, kind):
    family = socket.AF_UNIX if kind == "unix" else socket.AF_INET
    style = socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM
    with socket.socket(family, style) as server:
        server.bind(str(tmp_path / "s") if kind == "unix" else ("127.0.0.1", 0))
        if kind != "udp":
            server.listen()
        verb = "sendto(b'x', " if kind == "udp" else "connect("
        client = f"socket.socket({int(family)}, {int(style)}).{verb}{server.getsockname()!r})"
        assert refused(run(sandbox, client))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.recv(1) if kind == "udp" else server.accept()


@pytest.mark.parametrize("ending", ["", "time.sleep(60)"], ids=["exits", "times out"])
def test_nothing_outlives_it(sandbox, ending):
    mark = uuid.uuid4().hex
    daemon = f"os.setsid(); os.fork() and os._exit(0); os.execlp('sleep', {mark!r}, '60')"
    code = f"if os.fork() == 0: {daemon}\ntime.sleep(0.3)\n{ending}"
    assert run(sandbox, code, timeout_s=2).limit == ("time" if ending else None)
    deadline = time.monotonic() + 10
    while survivors := [p for p in Path("/proc").glob("*/cmdline") if _starts_with(p, mark)]:
        assert time.monotonic() < deadline, survivors


def _starts_with(path, mark):
    try:
        return path.read_bytes().startswith(mark.encode())
    except OSError:
        return False


def test_a_signal_is_reported_as_such(sandbox):
    assert run(sandbox, "os.abort()").status == -6


def test_long_output_keeps_both_ends(sandbox):
    output = run(sandbox, "print('first', 'x' * 10**6, 'last')").output
    assert output.startswith("first") and output.endswith("last\n") and len(output) < 300_000


def test_a_wrapped_worker_can_name_its_childrens_threads_and_write_no_more_of_proc(sandbox):
    """The CUDA driver needs the first, in a profiler's child as in a rank."""
    script = """
        (echo named > /proc/$BASHPID/task/$BASHPID/comm) && echo "child: yes"
        for file in $(find /proc -path '/proc/[0-9]*' -prune -o -type f -perm /222 -print); do
            (: >> $file) && echo "writable: $file"
        done 2> /dev/null
        echo end
    """
    if "namespaces" not in sandbox.layers:
        pytest.skip("only a private /proc is opened up")
    wrapper = Wrapper(["bash", "-c", script])
    worker = sandbox.start_worker(
        sandbox.make_scratch(), Limits(), gpu=True, env={}, wrapper=wrapper
    )
    lines = worker.wait(60).output.splitlines()
    assert [line for line in lines if not line.startswith("find:")] == ["child: yes", "end"]
