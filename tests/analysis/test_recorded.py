"""The parsers and the hints, on what the tools printed on an H200 for benchmarks/profiler.py."""

import gzip
import json
from pathlib import Path

import pytest
from support.building import cuda_request
from support.planted import FLAWS, planted_lines

from kettle.judge.tasks.binaries.machine_code import SolutionLines
from kettle.judge.tasks.profile import counters
from kettle.judge.tasks.profile.counters import parse_readings
from kettle.judge.tasks.profile.hints import hints_for
from kettle.judge.tasks.profile.kernel_hints import bound_of
from kettle.judge.tasks.sanitize.sanitizer import read_run
from kettle.records.analysis import Profile
from kettle.records.device import Machine
from kettle.tools.profile import describe_profile

FOLDER = Path(__file__).parents[1] / "fixtures" / "profiler"


def load(case):
    return json.loads(gzip.decompress((FOLDER / f"{case}.json.gz").read_bytes()))


def replay(recording):
    """A profile of one kernel, with all that came from ncu's output made anew."""
    gpu = Machine.model_validate(recording["machine"]).device.gpu
    profile = Profile.model_validate(recording["outcome"])
    reading = max(parse_readings(recording["probes"][0]["log"]), key=counters.duration_us)
    lines = {int(offset): line for offset, line in recording["lines"][reading.symbol].items()}
    quote = SolutionLines(recording["solution"]).quote
    counted = counters.read_counters(reading, gpu.capability, lines, quote)
    kernel = profile.kernels[0].model_copy(update={"counters": counted})
    bound = bound_of(kernel, profile.floor.ceilings.launch_floor_us)
    profile = profile.model_copy(update={"kernels": (kernel.model_copy(update={"bound": bound}),)})
    return profile.model_copy(update={"hints": hints_for(profile, gpu)})


@pytest.mark.parametrize(
    ("case", "flaw"), [*zip(FLAWS, FLAWS, strict=True), ("triton", "uncoalesced")]
)
def test_a_planted_flaw_is_the_first_hint(case, flaw):
    recording = load(case)
    profile = replay(recording)

    assert profile.hints[0].code == flaw
    for line in planted_lines(recording["solution"]):
        assert f"line {line}" in profile.hints[0].evidence
    assert len(describe_profile(profile)) < 2500


@pytest.mark.parametrize(("case", "line"), [("uncoalesced", 10), ("spills", 12), ("triton", 11)])
def test_the_hottest_line_is_where_the_warps_wait(case, line):
    assert replay(load(case)).kernels[0].counters.hot_lines[0].line == line


@pytest.mark.parametrize("case", ["tuned_logsumexp", "tuned_masked_sum"])
def test_a_tuned_kernel_is_accused_of_nothing(case):
    profile = replay(load(case))

    assert {hint.code for hint in profile.hints} <= {"at_roof"}
    assert profile.kernels[0].bound == "memory" and profile.kernels[0].counters.hot_lines


def test_a_masked_sum_of_80_floats_is_launch_bound():
    profile = replay(load("tuned_small"))

    assert [hint.code for hint in profile.hints] == ["at_launch_floor"]
    assert profile.floor.time_us / profile.time_us > 0.6


@pytest.mark.parametrize(
    ("case", "index", "check"), [("out_of_bounds", 0, "memcheck"), ("race", 1, "racecheck")]
)
def test_the_sanitizer_names_the_planted_lines(case, index, check):
    recording = load(case)
    solution = recording["solution"]
    sources = [SolutionLines(solution, cuda_request(solution.split('"""')[1]))]
    run = read_run(check, recording["probes"][index]["log"], None, sources)

    assert sorted(run.defects[0].lines) == planted_lines(solution)
