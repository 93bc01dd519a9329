"""The real tools on a real GPU, where counters are permitted."""

import asyncio

import pytest
from support.planted import FLAWS, planted_job, planted_lines, triton_job, tuned_job

from kettle.records.job import Inspection
from kettle.tools.profile import describe_profile

pytestmark = pytest.mark.gpu


def is_lacking(message):
    """The host lacks a tool or the right to use it. A tool that starts and fails is a failure."""
    lacks = ("was not found; install", "the driver refuses them", "host without user namespaces")
    return any(lack in message for lack in lacks)


@pytest.fixture
def run(gpu_executor):
    def run_job(job, **wanted):
        outcome = asyncio.run(
            gpu_executor.submit(job.model_copy(update={"inspection": Inspection(**wanted)}))
        )
        if outcome.failure and is_lacking(outcome.failure.message):
            pytest.skip(outcome.failure.message)
        assert outcome.failure is None
        missing = getattr(outcome, "counters_missing", None)
        if missing and is_lacking(missing):
            pytest.skip(missing)
        assert missing is None
        return outcome

    return run_job


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_planted_flaw_is_the_first_hint(run, flaw):
    job = planted_job(flaw, "profile")
    profile = run(job)

    assert profile.hints[0].code == flaw
    for line in planted_lines(job.solution):
        assert f"line {line}" in profile.hints[0].evidence
    assert len(describe_profile(profile)) < 2500


def test_triton_is_profiled_down_to_its_lines(run):
    job = triton_job("profile")
    profile = run(job)

    counters = profile.kernels[0].counters
    assert profile.hints[0].code == "uncoalesced"
    assert [counters.global_loads.line, counters.global_stores.line] == planted_lines(job.solution)


@pytest.mark.parametrize("name", ["logsumexp", "masked_sum"])
def test_a_tuned_kernel_is_accused_of_nothing(run, name):
    profile = run(tuned_job(name, "large"))

    assert {hint.code for hint in profile.hints} <= {"at_roof"}
    assert profile.kernels[0].bound == "memory"


def test_a_masked_sum_of_80_floats_is_launch_bound(run):
    profile = run(tuned_job("masked_sum", "small"))

    assert [hint.code for hint in profile.hints] == ["at_launch_floor"]
    assert profile.kernels[0].bound == "launch"
    assert profile.floor.time_us / profile.time_us > 0.6


def test_the_reference_is_profiled_too(run):
    profile = run(tuned_job("masked_sum", "small"), of_reference=True)

    assert profile.hints[0].code == "many_launches"
    assert profile.kernels[0].counters and not any(kernel.own for kernel in profile.kernels)


@pytest.mark.parametrize(("bug", "check"), [("out_of_bounds", "memcheck"), ("race", "racecheck")])
def test_the_sanitizer_names_the_planted_lines(run, bug, check):
    job = planted_job(bug, "sanitize")
    (found,) = run(job, checks=(check,)).runs

    assert sorted(found.defects[0].lines) == planted_lines(job.solution)


def test_the_sanitizer_finds_nothing_in_a_tuned_kernel(run):
    runs = run(tuned_job("masked_sum", "small", "sanitize")).runs

    assert [(each.defects, each.unfinished) for each in runs] == [((), None)] * 4


def test_only_the_template_instance_that_ran_is_disassembled(run):
    (kernel,) = run(tuned_job("logsumexp", "large", "disassemble")).kernels

    assert list(kernel.load_widths) == [16] and kernel.local_bytes == 0
