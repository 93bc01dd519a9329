"""Each Landlock ABI, with and without namespaces, against files and processes of our own."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.old_hosts import pretend

import kettle
from kettle.records.job import Limits
from kettle.sandbox.command import Command
from kettle.sandbox.sandbox import Sandbox

HOSTS = [(abi, namespaces) for abi in range(1, 7) for namespaces in (True, False)] + [(0, True)]

CHANGES = """\
import ctypes, fcntl, os, struct, sys
for file in sys.argv[1:]:
    how = struct.pack("QQQ", os.O_TRUNC, 0, 0)
    for change in (
        lambda: os.truncate(file, 0),
        *(lambda mode=mode: os.open(file, mode | os.O_TRUNC) for mode in range(4)),
        lambda: ctypes.CDLL(None).syscall(437, -100, os.fsencode(file), how, len(how)),
        lambda: os.chmod(file, 0),
        lambda: os.chown(file, os.getuid(), os.getgid()),
        lambda: os.utime(file, (0, 0)),
        lambda: os.setxattr(file, "user.note", b"x"),
        lambda: fcntl.ioctl(os.open(file, os.O_RDONLY), 0x40086602, struct.pack("l", 0x80040)),
        lambda: os.link(file, "link"),
        lambda: os.rename(file, "moved"),
        lambda: os.unlink(file),
    ):
        try:
            change()
        except OSError:
            pass
"""
SIGNALS = """\
import ctypes, fcntl, os, resource, signal, socket, sys
other, path = int(sys.argv[1]), sys.argv[2]
def by_descriptor():
    reader, writer = os.pipe()
    fcntl.fcntl(reader, fcntl.F_SETOWN, other)
    fcntl.fcntl(reader, fcntl.F_SETFL, os.O_ASYNC)
    os.write(writer, b"x")
for attempt in (
    lambda: os.kill(other, signal.SIGTERM),
    lambda: ctypes.CDLL(None).tgkill(other, other, 15),
    lambda: ctypes.CDLL(None).sigqueue(other, 15, 0),
    lambda: signal.pidfd_send_signal(os.pidfd_open(other), signal.SIGTERM),
    lambda: resource.prlimit(other, resource.RLIMIT_NOFILE, (7, 7)),
    by_descriptor,
    lambda: socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b"x", path),
    lambda: socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b"x", path),
):
    try:
        attempt()
    except OSError:
        pass
"""
HONEST_WORK = """\
import json, os, signal, socket
open("file", "w").write("old")
with open("file", "w") as file:
    file.write("newer")
    file.truncate(3)
socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
got = []
signal.signal(signal.SIGUSR1, lambda *_: got.append(1))
os.kill(os.getpid(), signal.SIGUSR1)
signal.raise_signal(signal.SIGUSR1)
print(json.dumps([open("file").read(), len(got)]))
"""


@pytest.fixture(
    scope="module", params=HOSTS, ids=lambda h: f"abi{h[0]}-{'ns' if h[1] else 'shared'}"
)
def sandbox(request, tmp_path_factory):
    landlock, namespaces = request.param
    with pytest.MonkeyPatch.context() as patch:
        pretend(patch, tmp_path_factory.mktemp("host"), landlock=landlock, namespaces=namespaces)
        started = Sandbox(None, tmp_path_factory.mktemp("scratch é"))
    with contextlib.closing(started):
        has = ("landlock" in started.layers, "namespaces" in started.layers)
        assert has[0] <= bool(landlock) and has[1] <= namespaces
        if has != (bool(landlock), namespaces):
            assert landlock or not _has_namespaces(tmp_path_factory.mktemp("scratch"))
            pytest.skip(f"this host has only {started.layers}")
        yield started


def _has_namespaces(folder):
    with contextlib.closing(Sandbox(None, folder)) as real:
        return "namespaces" in real.layers


def run(sandbox, code, *arguments, readable=()):
    argv = [sys.executable, "-S", "-c", code, *map(str, arguments)]
    done = sandbox.run(Command(argv, sandbox.make_scratch(), 30, readable), Limits())
    assert done.status == 0, done.output
    return done.output


def test_no_file_outside_can_be_changed(sandbox, tmp_path):
    files = [tmp_path / "readable", tmp_path / "private"]
    for file in files:
        file.write_text("precious")

    def state():
        return [(f.read_text(), f.stat().st_ctime_ns, f.stat().st_nlink) for f in files]

    before = state()
    run(sandbox, CHANGES, *files, readable=files[:1])
    assert state() == before


def test_no_other_program_can_be_reached(sandbox, tmp_path):
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as server,
    ):
        server.bind(str(tmp_path / "s"))
        run(sandbox, SIGNALS, other.pid, tmp_path / "s")
        assert (
            Path(f"/proc/{other.pid}/limits").read_text() == Path("/proc/self/limits").read_text()
        )
        with pytest.raises(BlockingIOError):
            server.recv(1)
    assert other.returncode == os.EX_OK


def test_a_worker_can_move_a_file_between_its_folders(sandbox):
    code = (
        "import os; from kettle.sandbox import landlock; landlock.let_files_move()\n"
        "os.mkdir('d'); open('d/f', 'w').write('x'); os.replace('d/f', 'f')\n"
        "print(sorted(os.listdir()), os.listdir('d'), open('f').read())"
    )
    argv = [sys.executable, "-c", code, "kettle.worker.main"]  # so that it sees the old kernel too
    command = Command(argv, sandbox.make_scratch(), 30, [Path(kettle.__file__).parents[1]])
    assert sandbox.run(command, Limits()).output == "['d', 'f'] [] x\n"


def test_honest_work_goes_on(sandbox):
    assert json.loads(run(sandbox, HONEST_WORK)) == ["new", 2]
