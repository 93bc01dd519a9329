"""The suite's benchmark calls a target met only on figures that meet it."""

from pathlib import Path
from xml.etree import ElementTree

import pytest
from support.shipped import import_file

report = import_file(Path(__file__).parents[2] / "benchmarks" / "suite_report.py")


def row(problem, step="large", backend="cuda", outcome="correct", **figures):
    place = {"device": "cuda", "machine": "a GPU", "problem": problem, "backend": backend}
    return report.Row(**place, step=step, outcome=outcome, **figures)


def streaming(problem, time_us):
    return row(problem, time_us=time_us, eager_us=900, least_bytes=4 * 10**8, copy_gb_s=4000)


def result(target, *rows):
    (line,) = (line for line in report.section(list(rows)).splitlines() if target in line)
    return line.strip("| ").split(" | ")[1:]


def test_a_target_is_met_missed_or_not_measured():
    fast = [streaming(problem, 100) for problem in report.MEMORY_BOUND]
    assert result("92 %", *fast) == ["8 of 8", "100.0%", "met"]
    assert result("92 %", *fast[1:]) == ["7 of 8", "100.0%", "met where measured"]
    missed = "**missed**: mean at `large`"
    assert result("92 %", *fast, streaming("mean", 110)) == ["8 of 8", "90.9% to 100.0%", missed]
    assert result("92 %", *fast, row("mean", outcome="incorrect/wrong_output"))[-1] == missed
    assert result("× `torch.compile`", *fast) == ["0 of 30", "", "not measured"]


def test_a_small_call_is_held_against_the_copy_of_its_own_input():
    ours = row("mean", "small", time_us=1.4)
    copies = {name: row(name, "small", "copy", time_us=1.0) for name in ("mean", "argmax")}
    assert result("1.3 ×", ours, copies["argmax"])[-1] == "not measured"
    assert result("1.3 ×", ours, copies["mean"])[1:] == ["1.40", "**missed**: mean at `small`"]


@pytest.mark.parametrize(
    ("outcome", "state"),
    [("clean", "met where"), ("defects", "**missed**"), ("unfinished", "not measured")],
)
def test_a_sanitizer_that_did_not_finish_proves_nothing(outcome, state):
    assert result("sanitizers", row("mean", "sanitize", outcome=outcome))[-1].startswith(state)


def test_a_new_measurement_replaces_the_old_one_and_only_that_part_of_the_page(tmp_path):
    results, page = tmp_path / "results.jsonl", tmp_path / "page.md"
    page.write_text(f"before\n{report.BEGIN}\n{report.END}\nafter\n")
    for time_us in (125, 200):
        report.add_row(results, streaming("mean", time_us))
        report.write_page(page, report.read_rows(results))
    text = page.read_text()
    assert text.startswith("before\n") and text.endswith(f"{report.END}\nafter\n")
    assert "| 200 |" in text and "| 125 |" not in text
    assert "50% CUDA" in "".join(
        ElementTree.parse(tmp_path / "suite_cuda.svg").getroot().itertext()
    )


def test_a_run_keeps_the_baselines_that_it_left_out_and_other_machines_times(tmp_path):
    results = tmp_path / "results.jsonl"
    first = row("mean", time_us=274, eager_us=305, compile_us=633)
    second = row("mean", time_us=275, eager_us=305, autotune_us=272)
    report.add_row(results, first, ["autotune"])
    assert "| 274 | 305 | 633 | – |" in report.section(report.read_rows(results))
    report.add_row(results, second, ["compile"])
    elsewhere = second.model_copy(update={"machine": "another GPU", "time_us": 350})
    report.add_row(results, elsewhere, ["compile"])
    ours, theirs = report.section(report.read_rows(results)).split("**another GPU.**")
    assert "| 275 | 305 | 633 | 272 |" in ours and "| 350 | 305 | – | 272 |" in theirs
    assert result("× autotuned", *report.read_rows(results))[0] == "1 of 10"
