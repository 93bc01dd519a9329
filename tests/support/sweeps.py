"""Scripted sweeps: a model server for many episodes at once, and checks of a run folder."""

import os
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
import tomli_w
from support.dask_cluster import running, wait_for
from support.episodes import PROBLEM, UNFINISHED
from support.model_server import KEY, ModelServer, Status, Stream
from support.model_wire import Chat, Say, call

from kettle.records.events import RESUMABLE, EpisodeEnded, EpisodeStarted, ModelReplied
from kettle.runs.events_file import read_events
from kettle.runs.folder import RunFolder

KEY_VARIABLE = "SWEEP_TEST_KEY"
LINT = call("static_check", UNFINISHED)
SUBMIT = call("submit_kernel", UNFINISHED)
REFUSE = Say(text="No.", stop="refused")  # ends an episode with no job for a judge
TOKENS = 1050  # of each scripted reply


class SweepServer(ModelServer):
    """Answers by `script(model, problem, turn)`, so requests may come in any order, or again."""

    request_queue_size = 128

    def __init__(self, script, probe=lambda model: Say(text="OK")):
        super().__init__(Chat, ())
        self.script, self.probe = script, probe
        self.asked = []  # (model, problem, turn)
        self.times = []
        self._lock = threading.Lock()

    def next_step(self, path, body):
        if found := re.search(r"# problem (\d+)", body["messages"][1]["content"]):
            turn = 1 + sum(message["role"] == "assistant" for message in body["messages"])
            with self._lock:
                self.requests.append(body)
                self.asked.append(question := (body["model"], int(found[1]), turn))
                self.times.append(time.monotonic())
            step = self.script(*question)
        else:
            step = self.probe(body["model"])
        return step if isinstance(step, Status) else Stream(Chat.stream(step, len(self.asked)))

    def handle_error(self, *_):
        """A client that is killed leaves half a request."""

    def entry(self, model, **more):
        return {
            "model": f"chat/{model}",
            "base_url": self.url,
            "key_variable": KEY_VARIABLE,
            **more,
        }


def in_turn(*steps):
    return lambda model, problem, turn: steps[turn - 1]


def write_problems(folder, count, source=PROBLEM.source):
    (folder / "level1").mkdir(parents=True, exist_ok=True)
    for number in range(1, count + 1):
        (folder / "level1" / f"{number}_Sum.py").write_text(f"# problem {number}\n{source}")


def write_sweep(folder, models, count=1, source=PROBLEM.source, **keys):
    """Its run folder is `folder`/run."""
    write_problems(folder / "problems", count, source)
    config = {"out": "run", "device": "cpu", "problems": [{"path": "problems"}], "models": models}
    config["tools"] = ["popcorn"]  # with these, nothing is measured for the prompt
    (folder / "sweep.toml").write_text(tomli_w.dumps(config | keys))
    return folder / "sweep.toml"


def start_kettle(*arguments, through=(), **options):
    """In a process group of its own, as a shell's job is."""
    command = [*through, sys.executable, "-m", "kettle", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    env = os.environ | {KEY_VARIABLE: KEY}
    return psutil.Popen(command, env=env, start_new_session=True, **pipes | options)


def stop(process, how):
    """Signal it, and wait until it and all that it started are gone. Returns how many that was."""
    family = []
    with suppress(psutil.NoSuchProcess, ProcessLookupError):
        family = process.children(recursive=True)
        os.killpg(process.pid, how)
    process.wait(120)
    wait_for(lambda: not any(map(running, family)), 120)
    return len(family)


def on_small_disk(folder, kibibytes):
    """The start of a command for which `folder` is a disk of that size. Its content is kept."""
    script = (
        'size=$1 kept=$2; shift 2; cp -a "$kept" "$kept.old" && '
        'mount -t tmpfs -o "size=${size}k" none "$kept" && cp -a "$kept.old/." "$kept" && '
        '{ "$@"; status=$?; cp -a "$kept/." "$kept.old"; umount "$kept"; '
        'cp -a "$kept.old/." "$kept"; rm -r "$kept.old"; exit $status; }'
    )
    folder.mkdir(exist_ok=True)
    return ["unshare", "-Urm", "sh", "-c", script, "sh", str(kibibytes), str(folder)]


def whole_lines(run):
    return {log: log.read_bytes().rpartition(b"\n")[0] for log in RunFolder(run).logs()}


def recorded_replies(run):
    """As the server names its questions."""
    return [
        (events[0].model.partition("/")[2], events[0].problem.number, event.turn)
        for events in map(read_events, RunFolder(run).logs())
        for event in events
        if isinstance(event, ModelReplied)
    ]


def endings(run):
    """Of a finished run, by episode id. Each episode began once and came to one end."""
    found, cells = {}, set()
    for log in RunFolder(run).logs():
        first, *events = read_events(log)
        assert log.read_bytes().endswith(b"\n")
        assert not any(isinstance(event, EpisodeStarted) for event in events)
        final = [e for e in events if isinstance(e, EpisodeEnded) and e.ending not in RESUMABLE]
        assert final == events[-1:] != [], f"{log} has not come to exactly one end: {events[-1:]}"
        turns = [event.turn for event in events if isinstance(event, ModelReplied)]
        assert turns == list(range(1, len(turns) + 1))
        cells.add((first.label, first.problem.name, first.backend, first.tool_set, first.sample))
        found[log.parent.name] = final[0]
    assert len(cells) == len(found)
    return found


class Witness:
    """Holds a sweep to its promise: nothing logged is lost, and no logged reply is asked for."""

    def __init__(self, run, server):
        self._run, self._server = run, server
        self._lines, self._replies, self._asked = {}, set(), 0

    def check(self):
        """Call it whenever the sweep has stopped."""
        again = self._replies.intersection(self._server.asked[self._asked :])
        assert not again, f"asked for again: {again}"
        lines = whole_lines(self._run)
        assert all(lines[log].startswith(old) for log, old in self._lines.items())
        self._lines, self._asked = lines, len(self._server.asked)
        self._replies = set(recorded_replies(self._run))
