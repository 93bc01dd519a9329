"""When a build waits for a precompiled header, and when that is made in the background."""

import asyncio
import threading
import time
from functools import partial

import pytest
from support.building import CPP_FLAGS, build_fast, cpp_request, load

from kettle.backends.example_job import WARMING
from kettle.common.cache import Cache
from kettle.common.errors import MachineError
from kettle.compiler.builder import Builder
from kettle.compiler.cxx.includes import CONTEXT, TYPES
from kettle.compiler.fast.backlog import Backlog
from kettle.compiler.fast.shared import SharedParts
from kettle.compiler.steps import BuildStep, StepRunner
from kettle.compiler.toolchain import find_toolchain
from kettle.executor.pool import Pool
from kettle.executor.warming import warm

QUICK = BuildStep([["touch", "made"]], ["made"])


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def refuse(_):
    raise MachineError("It would precompile.")


def steps_in(folder, run):
    return StepRunner(Cache(folder), folder, run, find_toolchain())


def parts(steps, waits=False):
    return SharedParts(steps, print, set(), None if waits else Backlog(steps))


@pytest.mark.parametrize(
    ("flags", "waits", "goes_without"),
    [(["-O2"], False, True), (["-O2"], True, False), (CPP_FLAGS, False, False)],
)
def test_a_build_waits_only_for_a_usual_header_or_to_warm(tmp_path, flags, waits, goes_without):
    shared = parts(steps_in(tmp_path, refuse), waits)
    if goes_without:
        assert shared.header([TYPES], flags) is None and len(shared.missed) == 1
    else:
        with pytest.raises(MachineError, match="would precompile"):
            shared.header([TYPES], list(flags))


@pytest.mark.skipif(not find_toolchain().cuda_home, reason="needs the CUDA toolkit")
def test_the_smaller_header_stands_in_for_the_one_with_cudas_context(tmp_path):
    shared = parts(steps_in(tmp_path, refuse))
    shared.header([TYPES], ["-O2"])
    (stand_in := tmp_path / "precompiled.h").write_text("")
    entry = shared.steps.cache.publish(shared.steps.key(shared.missed[0]), [stand_in])
    assert shared.header([TYPES, CONTEXT], ["-O2"]) == entry
    assert CONTEXT in shared.missed[1].texts["precompiled.h"]


def test_a_header_that_was_never_finished_is_waited_for_the_next_time(tmp_path):
    running, may_end = threading.Event(), threading.Event()

    def cut_short(command):
        running.set()
        may_end.wait(30)
        refuse(command)

    first, later = parts(steps_in(tmp_path, cut_short)), parts(steps_in(tmp_path, refuse))
    first.header([TYPES], ["-O2"])
    first.backlog.add(first.missed)
    first.backlog.start()
    assert running.wait(30) and later.header([TYPES], ["-O2"]) is None
    may_end.set()
    until(partial(later.backlog.was_cut_short, first.missed[0]))
    with pytest.raises(MachineError, match="would precompile"):
        later.header([TYPES], ["-O2"])


@pytest.mark.parametrize("missed_again", [False, True])
def test_it_is_made_after_the_job_or_when_a_second_build_misses_it(tmp_path, runner, missed_again):
    steps = steps_in(tmp_path, runner)
    backlog = Backlog(steps)
    backlog.add([QUICK, QUICK])
    assert not steps.cache.size_bytes()
    backlog.add([QUICK]) if missed_again else backlog.start()
    until(partial(steps.find, QUICK))


def test_a_run_warms_its_backend_once(executor):
    class Noting(Pool):
        close = None

        def __init__(self):
            self.outcomes = []

        async def capacity(self):
            return {"cpu": 1}

        async def describe(self, kind):
            return await executor.machine()

        async def run(self, kind, job, progress):
            self.outcomes.append((job, await executor.submit(job)))

    noting = Noting()
    warm(noting)
    warm(asyncio.run(noting.pinned()))
    until(lambda: noting.outcomes, 500)
    ((job, outcome),) = noting.outcomes
    assert WARMING in job.solution and outcome.failure is None


@pytest.mark.slow
def test_new_flags_cost_no_wait_and_later_builds_get_their_header(tmp_path, runner):
    commands = []
    builder = Builder(tmp_path, tmp_path, lambda c: commands.append(c) or runner(c), None, runner)

    def build(number):
        commands.clear()
        request = cpp_request(f"int f() {{ return {number}; }}", "f", extra_cflags=["-O2"])
        built = build_fast(builder, request)
        assert load(built).f() == number
        assert not any("c++-header" in command.argv[-1] for command in commands)
        return built.path, any("/precompiled.h" in command.argv[-1] for command in commands)

    assert build(1) == ("fast", False)
    builder.catch_up()
    until(lambda: any(tmp_path.glob("build/entries/[0-9a-f]" + "?" * 31 + "/*.gch")), 500)
    assert [build(1), build(2)] == [("cached", False), ("fast", True)]
    Cache(tmp_path).clear()
