"""Against Nsight Compute itself, where it is installed: its metrics, reports and calculator."""

import importlib
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.profiles import H200, profile_of

from kettle.judge.tasks.nvidia_tools import find_program
from kettle.judge.tasks.profile import counters
from kettle.judge.tasks.profile.counters import parse_readings
from kettle.judge.tasks.profile.hints import hints_for
from kettle.judge.tasks.profile.kernel_hints import occupancy_of
from kettle.records.analysis import Launch

NCU = find_program("ncu")
pytestmark = pytest.mark.skipif(NCU is None, reason="needs ncu")


@pytest.fixture
def ncu(tmp_path):
    def run(*arguments):
        env = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
        return subprocess.check_output([NCU, *arguments], env=env, text=True, timeout=300)

    return run


def extra(path):
    if not (NCU.parent / "extras" / path).exists():
        pytest.skip(f"this ncu comes without {path}")
    return NCU.parent / "extras" / path


@pytest.mark.parametrize(
    ("chip", "capability"),
    [
        ("tu104", (7, 5)),
        ("ga100", (8, 0)),
        ("ad102", (8, 9)),
        ("gh100", (9, 0)),
        ("gb100", (10, 0)),
        ("gb202", (12, 0)),
        ("ga10b", (8, 7)),
        ("gb10b", (11, 0)),
        ("gb20b", (12, 1)),
    ],
)
def test_each_metric_exists_on_the_chip(ncu, chip, capability):
    metrics = counters.metrics_for(capability)
    bases = ",".join(metric.partition(".")[0] for metric in metrics)
    known = ncu("--query-metrics-mode", "suffix", "--chips", chip, "--metrics", bases).split()

    assert set(metrics) - set(known) == set()


@pytest.mark.parametrize(
    ("report", "hint", "loads", "shared"),
    [
        ("uncoalescedGlobalAccesses/addConstDouble3", "uncoalesced", 3, None),
        ("uncoalescedGlobalAccesses/addConstDouble", None, 1, None),
        ("sharedBankConflicts/transposeCoalesced", "bank_conflicts", 1, 16.5),
        ("sharedBankConflicts/transposeNoBankConflicts", None, 1, 1),
        ("instructionMix/sobelDouble", "busy_pipe", pytest.approx(5.3, 0.01), None),
    ],
)
def test_nvidias_own_examples_get_the_hint_that_they_teach(ncu, report, hint, loads, shared):
    options = ["--csv", "--page", "raw", "--print-metric-instances", "details"]
    text = ncu("--import", extra(f"samples/{report}.ncu-rep"), *options, "--print-units", "base")
    (reading,) = parse_readings(text)
    counted = counters.read_counters(reading, (8, 6), {}, str)
    hints = hints_for(profile_of(counters.duration_us(reading), counters=counted), H200)

    assert next((each.code for each in hints), None) == hint
    assert counted.global_loads.ratio == loads
    assert (counted.shared_accesses and counted.shared_accesses.ratio) == shared


def test_occupancy_is_what_nvidias_calculator_gives(monkeypatch):
    monkeypatch.syspath_prepend(extra("python/ncu_occupancy.py").parent)
    nvidia = importlib.import_module("ncu_occupancy")
    calculator = nvidia.OccupancyCalculator(9, 0)

    @given(st.integers(1, 1024), st.integers(8, 255), st.integers(0, 2**17))
    def agrees(threads, registers, shared):
        launch = Launch(
            grid=(1, 1, 1),
            block=(threads, 1, 1),
            registers=registers,
            shared_bytes=shared,
            local_bytes=0,
        )
        theirs = nvidia.OccupancyParameters(
            threads_per_block=threads,
            registers_per_thread=registers,
            shared_mem_per_block=shared,
            shared_mem_size=H200.shared_bytes_per_multiprocessor,
        )
        assert occupancy_of(launch, H200).theoretical == calculator.get_sm_occupancy(theirs) / 100

    agrees()
