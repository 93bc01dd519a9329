"""A leaderboard must say who is better, and show all that it leaves out."""

import csv
import io
import json
import random
import re
import shutil
import statistics
from pathlib import Path

import pytest
from support.event_logs import MACHINE, SECOND, Log, correct, failed, faster, sample
from support.reports import index_words, rows, scores, values, words

from kettle.records.job import Settings
from kettle.report.site import write_report
from kettle.runs.folder import RunFolder
from kettle.runs.run_file import RegradeRun, Row, plan_fields
from kettle.scores import estimators
from kettle.sweep.submissions import of_run

FIXTURES = Path(__file__).parents[1] / "fixtures"


def play(run, model, speedups, first=0):
    """None is a failure."""
    for number, speedup in enumerate(speedups, first):
        sample(run, f"p{number}", faster(speedup) if speedup else failed(), model=model)


def both_views(run):
    return " ".join(scores(run).split()), index_words(run)


def test_a_model_that_solves_only_the_easy_wins_ranks_lower_everywhere(tmp_path):
    play(tmp_path, "a-weak", [16, 4, None, None])
    play(tmp_path, "z-strong", [16, 4, 2, 2])
    names = ("speedup_overall", "correct", "fast_1", "speedup_eager")
    # Over what it solved, the weak one is twice as fast.
    expected = {"z-strong": [4, 1, 1, 4], "a-weak": [8**0.5, 0.5, 0.5, 8]}

    from_json = [(row["model"], values(row, *names)) for row in rows(tmp_path)]
    lines = csv.DictReader(io.StringIO(scores(tmp_path, "--csv")))
    from_csv = [(line["model"], [float(line[name]) for name in names]) for line in lines]
    assert from_json == from_csv == [(m, pytest.approx(v)) for m, v in expected.items()]
    for view in both_views(tmp_path):
        assert re.search(r"Overall Correct fast_1 .*?solved only", view)
        assert re.search(r"z-strong 4.00× 100 % 100 % .*? a-weak 2.83× 50 % 50 % ", view)
        assert re.search(r"a-weak 2.83×.* 8.00× (\d+ % )?2 solved", view)
        assert "cannot be told apart: they share 4 problems, and it takes 5." in view


@pytest.mark.parametrize(
    ("other", "sentence"),
    [
        # The problems differ far more than the models, so only a paired comparison sees this.
        ([1, 2, 4, 8, 16, 40], "one is ahead of other: on the 6 problems that they share"),
        ([3, 3, 9, 12, 40, 30], "one and other cannot be told apart: on the 6 problems"),
        ([2, 4, 8, 16, 32, 64], "one is 1.00× as fast (1.00–1.00×)"),
        ([3, 6, 12, 24, 50, 100, *[None] * 9], "other is ahead of one: on the 6 problems"),
    ],
)
def test_the_top_rows_are_compared_on_the_problems_that_they_share(tmp_path, other, sentence):
    play(tmp_path, "one", [2, 4, 8, 16, 32, 64])
    play(tmp_path, "other", other)
    assert rows(tmp_path)[0]["model"] == "one"
    for view in both_views(tmp_path):
        assert sentence in view
        assert ("different problems" in view) == (len(other) > 6)


def gain(solved):
    return lambda draw: max(0, draw.gauss(0.8, 0.9)) * (draw.random() < solved)


SHAPES = {
    "speedups, 70 % solved": gain(0.7),
    "speedups, 30 % solved": gain(0.3),
    "SOL": lambda draw: draw.betavariate(1, 2),
    "cost": lambda draw: draw.lognormvariate(0, 0.8),
}


def coverage(shape, problems, trials):
    """The share of the intervals shown that hold the true mean."""
    draw, held = random.Random(0), []
    truth = statistics.fmean(shape(draw) for _ in range(20 * trials))
    for _ in range(trials):
        observed = [shape(draw) for _ in range(problems)]
        if interval := estimators.mean(observed).interval:
            assert min(observed) <= interval[0] < interval[1] <= max(observed)
            held.append(interval[0] <= truth <= interval[1])
    return statistics.fmean(held)


def false_alarms(problems, trials):
    """How often two equal models are told apart."""
    draw, shape = random.Random(0), gain(0.7)
    trials = ([shape(draw) - shape(draw) for _ in range(problems)] for _ in range(trials))
    return statistics.fmean(low > 0 or high < 0 for low, high in map(estimators.bounds, trials))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("problems", "least"), [(5, 0.83), (10, 0.89), (30, 0.93)])
def test_intervals_stay_within_what_was_observed_and_cover_the_truth(shape, problems, least):
    """Five problems often all lie on one side of the mean, and no such interval then holds it."""
    assert least <= coverage(SHAPES[shape], problems, 1000) <= 0.99


@pytest.mark.parametrize("problems", [5, 10, 30])
def test_equal_models_are_seldom_told_apart(problems):
    assert false_alarms(problems, 1000) <= 0.05


def test_there_is_no_interval_below_five_problems_or_without_spread(tmp_path):
    play(tmp_path, "one", [1.1, 2, 40, 300])
    assert {figure["low"] for figure in rows(tmp_path)[0]["figures"].values()} == {None}
    play(tmp_path, "one", [3], first=4)
    figures = rows(tmp_path)[0]["figures"]
    assert 1.1 <= figures["speedup_overall"]["low"] < figures["speedup_overall"]["high"] <= 300
    assert figures["correct"]["low"] == pytest.approx(0.5655, abs=1e-4)
    assert figures["tokens"]["low"] is None


def test_a_kernel_timed_by_another_method_counts_on_the_one_line(tmp_path):
    for number, outcome in enumerate((faster(2), faster(8), faster(16, "cupti_unheld"), failed())):
        sample(tmp_path, f"p{number}", outcome)
    assert [values(row, "speedup_overall") for row in rows(tmp_path)] == [[pytest.approx(4)]] * 2
    for view in both_views(tmp_path):
        assert "4.00×† 75 % 75 % 75 % 50 %" in view
        assert "† 1 timed by another method" in view
        assert "cupti_unheld" not in view


def test_a_disturbed_timing_is_correct_and_left_out_of_speed_alone(tmp_path):
    disturbed = correct(timing=None, flags=("timing_disturbed",))
    for name, outcome in (("a", disturbed), ("a", failed()), ("b", failed())):
        sample(tmp_path, name, outcome)
    assert values(*rows(tmp_path), "correct", "speedup_overall", "fast_1") == [1 / 4, 1, 0]
    for outcome in (faster(9), disturbed):
        sample(tmp_path, "c", outcome)
    (row,) = rows(tmp_path)
    assert values(row, "correct", "speedup_overall", "fast_1") == pytest.approx([0.5, 3, 0.5])
    assert (row["untimed"], row["timing_disturbed"], row["untimed_problems"]) == (2, 2, 1)
    for view in both_views(tmp_path):
        assert "2 correct but untimed (2 disturbed)" in view
        assert "2 of 3" in view


def test_kernels_that_were_never_timed_rank_above_failures(tmp_path):
    sample(tmp_path, "p", failed(), model="a-wrong")
    sample(tmp_path, "p", correct(timing=None), model="z-right")
    assert [row["model"] for row in rows(tmp_path)] == ["z-right", "a-wrong"]


def test_fallbacks_are_counted(tmp_path):
    Log(tmp_path, "rescued").end("out_of_turns", result=correct(), solution=SECOND, fallback=True)
    Log(tmp_path, "apart").end("provider_error", result=correct(), solution=SECOND, fallback=True)
    sample(tmp_path, "submitted", faster(2))
    assert rows(tmp_path)[0]["fallbacks"] == 1
    assert all("1 fallback" in view for view in both_views(tmp_path))


def regrade_record(run, episodes, stored=(), **fields):
    planned = {f"episode-{n}": Row(model, "cuda", "") for n, model in enumerate(episodes)}
    plan = plan_fields(planned, stored)
    RunFolder(run).write(RegradeRun(origin="old", environment=MACHINE, **plan, **fields))


def test_a_run_that_stopped_early_does_not_look_whole(tmp_path):
    play(tmp_path, "one", [2, 2])
    play(tmp_path, "other", [2])
    assert "not started" not in index_words(tmp_path)
    Log(tmp_path, "stray", model="other").submit(faster(2))
    planned = ["one", "one", "other", "other", "other", "third"]
    regrade_record(tmp_path, planned, ["stray"], left_out={"backend": 2, "no_file": 1})
    document = json.loads(scores(tmp_path, "--json"))
    counts = [(row["not_started"], row["not_started_in_run"]) for row in document["scores"]]
    assert counts == [(0, 3), (2, 3)]
    assert document["runs"][0]["planned"] == 6
    line, _ = csv.DictReader(io.StringIO(scores(tmp_path, "--csv")))
    assert (line["left_out_backend"], line["left_out_no_file"]) == ("2", "1")
    for view in both_views(tmp_path):
        assert "3 of 6 planned episodes not started. None was started for third." in view
        assert "2 not started" in view
        assert "2 solutions for a backend that the device lacks; 1 problem with no file" in view
    assert of_run(tmp_path).left_out == {"unfinished": 3, "backend": 2, "no_file": 1}


@pytest.mark.parametrize(
    ("fixture", "changes", "in_row", "in_run"),
    [
        ("sweep_v1/run", {}, 0, 0),
        ("sweep_v1/run", {"planned": 5}, 3, 3),
        ("sweep_v1/run", {"planned": 6, "more": True}, 1, 4),
        ("sweep_v1/run", {"planned": 3, "more": True}, None, 1),  # a model has left the config
        ("regrade_v1", {}, 0, 0),
        ("regrade_v1", {"planned": 3}, 2, 2),
        ("run_v1", {}, None, None),
    ],
)
def test_runs_of_the_last_release_tell_what_was_not_started(
    tmp_path, fixture, changes, in_row, in_run
):
    run = shutil.copytree(FIXTURES / fixture, tmp_path / "run")
    record = json.loads((run / "run.json").read_text()) | changes
    if record.pop("more", False):
        record["models"]["second"] = record["models"]["recorded"]
    (run / "run.json").write_text(json.dumps(record))
    (row,) = rows(run)
    assert (row["not_started"], row["not_started_in_run"]) == (in_row, in_run)


def test_an_unreadable_run_file_is_named(tmp_path):
    play(tmp_path, "one", [2])
    (tmp_path / "run.json").write_text("{")
    assert all("run.json cannot be read" in view for view in both_views(tmp_path))


def test_the_classic_table_needs_the_option(tmp_path):
    sample(tmp_path, "p", faster(2))
    assert not any("Classic" in view for view in both_views(tmp_path))
    sample(tmp_path, "q", faster(2), settings=Settings(classic=True, sizes=("large",)))
    assert all("Classic" in view for view in both_views(tmp_path))


def test_no_page_counts_none_of_none(tmp_path):
    sample(tmp_path, "p", "provider_error")
    pages = write_report([tmp_path], tmp_path / "report").parent.rglob("*.html")
    assert not any("0 of 0" in words(page) for page in pages)


if __name__ == "__main__":  # the figures of docs/reports.md
    for count in (5, 10, 30, 100):
        covered = {name: round(coverage(each, count, 20_000), 3) for name, each in SHAPES.items()}
        print(count, covered, "false alarms:", false_alarms(count, 20_000))
