"""The readers of the tools' output, on text in the tools' formats and on damaged text."""

import contextlib
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.building import cuda_request

from kettle.judge.tasks.binaries import listings
from kettle.judge.tasks.binaries.machine_code import SolutionLines
from kettle.judge.tasks.nvidia_tools import Unavailable, find_program, read_left_file
from kettle.judge.tasks.profile import counters
from kettle.judge.tasks.profile.counters import parse_readings
from kettle.judge.tasks.profile.ncu import readings_of
from kettle.judge.tasks.sanitize.sanitizer import read_run
from kettle.judge.tasks.specimen import Probed
from kettle.records.job_record import Failure

CELLS = {
    "ID": "0",
    "Kernel Name": "_Z4mine",
    "gpu__time_duration.sum": "2,000",
    "dram__bytes_read.sum": "6000",
    "dram__bytes_write.sum": "2000",
    "lts__t_sector_hit_rate.pct": "103.5",
    "l1tex__t_sector_hit_rate.pct": "n/a",
    "sm__pipe_fma_cycles_active.avg.pct_of_peak_sustained_elapsed": "40",
    "sm__issue_active.avg.pct_of_peak_sustained_elapsed": "25",
    "smsp__sass_thread_inst_executed_op_ffma_pred_on.sum": "1000",
    "sm__ops_path_tensor_src_fp16.sum": "14000",
    # A function that it calls lies before it.
    "inst_executed": "4 (0x80: 1; 0x100: 1; 0x110: 1; 0x120: 1)",
    "memory_access_type": "0 (0x100: 2; 0x110: 2; 0x120: 4)",
    "memory_l2_theoretical_sectors_global": "37 (0x100: 1; 0x110: 32; 0x120: 4)",
    "memory_l2_theoretical_sectors_global_ideal": "12 (0x100: 4; 0x110: 4; 0x120: 4)",
    "smsp__pcsamp_sample_count": "100 (128: 10; 256: 20; 272: 30; 288: 40)",
    "smsp__pcsamp_warps_issue_stalled_selected": "20",
    "smsp__pcsamp_warps_issue_stalled_long_scoreboard": "60 (0x120: 60)",
    "smsp__pcsamp_warps_issue_stalled_long_scoreboard_not_issued": "55",
    "smsp__pcsamp_warps_issue_stalled_not_selected": "20",
}
CELLS = CELLS | {metric: "0" for metric in counters.metrics_for((9, 0)) if metric not in CELLS}
NCU_LOG = "==PROF== Connected to process 7\n" + "".join(
    '"' + '","'.join(row) + '"\n' for row in (CELLS, [""] * len(CELLS), CELLS.values())
)

KERNELS = "void one() {\n  a[i] = 1;\n  b = a[j];\n}", "void other() {\n  y[n] = 0;\n}"
SOLUTION = "".join(f'S = """\n{text}\n"""\n' for text in KERNELS)
SOURCES = [SolutionLines(SOLUTION, cuda_request(text)) for text in KERNELS]
BAD_WRITE = """Invalid __global__ write of size 4 bytes
    at store(float *)+0x30 in sm_32_intrinsics.hpp:5
    by thread ({},0,0) in block (3,0,0)
    Address 0x7f0000000fa0 is out of bounds
    and is 1 bytes after the nearest allocation at 0x7f0000000000 of size 4,000 bytes
        Device Frame: void other<float>(T1 *)+0x90 in /scratch/build-1/cuda.cu:5

"""
RACE = """Error: Race reported between Write access at one()+0x90 in cuda.cu:5
    and Read access at one()+0x100 in cuda.cu:6 [1024 hazards]

RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)
"""
CRASH = Failure(verdict="runtime_error", reason="device_fault", message="launch failure")


def sanitizer_log(text):
    return "".join(f"========= {line}\n" for line in f"COMPUTE-SANITIZER\n{text}".split("\n"))


def read_all_counters(log):
    lines = {0: 11, 16: 11, 32: 12}
    return [counters.read_counters(each, (9, 0), lines, str) for each in parse_readings(log)]


def test_counters_become_rates_shares_and_lines():
    (read,) = read_all_counters(NCU_LOG)

    assert (read.dram_read_gb_s, read.dram_write_gb_s, read.dram_bytes) == (3, 1, 8000)
    assert (read.l1_hit_rate, read.l2_hit_rate, read.compute_utilisation) == (None, 1, 0.4)
    assert (read.arithmetic_intensity, read.tflops) == (2, 0.008)
    assert (read.global_loads.ratio, read.global_loads.line) == (33 / 5, 11)
    assert (read.global_stores.ratio, read.global_stores.line) == (1, None)
    assert read.shared_accesses is None
    stalls = {stall.reason: stall.share for stall in read.stalls}
    assert stalls == {"long_scoreboard": 0.75, "not_selected": 0.25}
    assert [(hot.line, hot.share) for hot in read.hot_lines] == [(11, 0.5), (12, 0.4)]


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("==ERROR== ERR_NVGPUCTRPERM - The user does not have permission", "RestrictProfiling"),
        ("==ERROR== Failed to initialize the profiler: LibraryNotLoaded", "LibraryNotLoaded"),
        ("==WARNING== No kernels were profiled.", "saw no kernel"),
    ],
)
def test_without_counters_the_cause_is_given(tmp_path, log, words):
    (tmp_path / "ncu.csv").write_text(log)

    with pytest.raises(Unavailable, match=words):
        readings_of(Probed(1, "", tmp_path, None))


def test_reports_of_one_place_are_merged_at_the_line_in_the_right_extension():
    log = sanitizer_log(BAD_WRITE.format(1) + BAD_WRITE.format(2) + "ERROR SUMMARY: 2 errors")
    run = read_run("memcheck", log, CRASH, SOURCES)

    (defect,) = run.defects
    assert (defect.kernel, defect.lines, defect.quotes) == ("other", (9,), ("y[n] = 0;",))
    assert defect.reports == 2 and run.unfinished == "launch failure"
    assert "thread (1,0,0)" in defect.detail and "0x" not in defect.detail


def test_a_race_has_both_of_its_lines():
    run = read_run("racecheck", sanitizer_log(RACE), None, SOURCES)

    assert run.unfinished is None
    assert [(defect.lines, defect.reports) for defect in run.defects] == [((3, 4), 1024)]
    assert run.defects[0].message.endswith("between a write and a read")


def test_only_a_run_that_saw_the_whole_call_is_clean():
    def unfinished(text):
        return read_run("memcheck", sanitizer_log(text), None, SOURCES).unfinished

    assert unfinished("ERROR SUMMARY: 0 errors") is None
    assert "no summary" in unfinished("")
    assert "launch" in unfinished(
        "Internal Sanitizer Error: lost a launch\nERROR SUMMARY: 0 errors"
    )
    with pytest.raises(Unavailable, match="not supported"):
        unfinished("Error: Device not supported. Please refer to the documentation")


@st.composite
def damaged(draw, text):
    junk = st.sampled_from(["", "\n", '"', "nan", "-1", "1e-320", "9" * 5000, "0x", ": ", "(", "²"])
    for _ in range(draw(st.integers(1, 6))):
        start = draw(st.integers(0, len(text)))
        text = (
            text[:start]
            + draw(junk | st.text(max_size=5))
            + text[start + draw(st.integers(0, 9)) :]
        )
    return text


@given(st.dictionaries(st.sampled_from(list(CELLS)), damaged("1 (0x100: 2; 272: 0.5)"), max_size=4))
def test_any_values_give_counters_that_can_be_stored(changes):
    rows = (CELLS, (CELLS | changes).values())
    for read in read_all_counters("\n".join('"' + '","'.join(row) + '"' for row in rows)):
        assert read.model_validate_json(read.model_dump_json()) == read


@given(damaged(sanitizer_log(BAD_WRITE + RACE)))
def test_a_damaged_log_names_only_lines_of_the_solution(log):
    with contextlib.suppress(Unavailable):
        for defect in read_run("memcheck", log, None, SOURCES).defects:
            assert all(1 <= line <= SOLUTION.count("\n") for line in defect.lines)


@given(
    damaged(
        '.section .text.k,"ax"\n//## File "cuda.cu", line 4\n.L_x_1:\n/*0010*/ @P0 LDG.E R1 ;\n'
        '.entry k(\n.loc 1 4 0\n@%p1 bra $L__BB0_1;\n.file 1 "cuda.cu"\n'
        " Function k:\n  REG:8 STACK:0 SHARED:0 LOCAL:0\n"
    )
)
def test_a_damaged_listing_gives_instructions_with_an_opcode(text):
    listings.parse_resources(text)
    for functions in (listings.parse_sass(text), listings.parse_ptx(text)):
        assert all(each.mnemonic for code in functions.values() for each in code)


def test_a_link_or_a_pipe_in_a_logs_place_reads_as_nothing(tmp_path):
    (tmp_path / "plain").write_text("text")
    (tmp_path / "link").symlink_to(tmp_path / "plain")
    os.mkfifo(tmp_path / "pipe")

    read = [read_left_file(tmp_path / name) for name in ("plain", "link", "pipe", "none", ".")]
    assert read == ["text", "", "", "", ""]


def test_a_tool_is_found_in_its_own_folder_behind_a_wrapper(tmp_path, monkeypatch):
    real, wrapper = tmp_path / "nsight" / "ncu", tmp_path / "bin" / "ncu"
    (real.parent / "target").mkdir(parents=True)
    wrapper.parent.mkdir()
    for program in (real, wrapper):
        program.write_text(f'#!/bin/sh\nexec "{real}" "$@"\n')
        program.chmod(0o755)
    monkeypatch.setenv("PATH", str(wrapper.parent))

    assert find_program("ncu") == real
