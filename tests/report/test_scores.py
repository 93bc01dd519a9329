"""The scores, against known values, brute force, and examples worked out in the comments."""

import csv
import io
import itertools
import json
import math
import statistics
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.event_logs import MACHINE, Log, correct, failed, faster, sample, times
from support.reports import rows, scores, values

from kettle.common.errors import UsageError
from kettle.records.device import Device
from kettle.records.job import Problem, Settings
from kettle.records.result import BaselineTiming, Classic
from kettle.scores import estimators
from kettle.scores.boards import boards
from kettle.scores.figures import fast_curve
from kettle.scores.reading import read_summaries

CPU = Device(kind="cpu", name="Example CPU", memory_bytes=1)
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(
    ("hits", "count", "interval"),
    [
        (81, 263, (0.2553, 0.3662)),
        (15, 148, (0.0624, 0.1605)),
        (0, 20, (0, 0.1611)),
        (1, 29, (0.0061, 0.1718)),
    ],
)
def test_wilsons_interval_has_its_known_values(hits, count, interval):
    figure = estimators.rate([1] * hits + [0] * (count - hits))
    assert figure.interval == pytest.approx(interval, abs=1e-4)


@pytest.mark.parametrize("freedom", [5, 6, 10, 30, 250])
def test_students_quantile_leaves_its_tail_under_the_density(freedom):
    gammas = math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)
    height = math.exp(gammas) / math.sqrt(freedom * math.pi)
    step = estimators.t_quantile(freedom) / 2000
    curve = ((1 + ((i + 0.5) * step) ** 2 / freedom) ** (-(freedom + 1) / 2) for i in range(2000))
    assert 0.5 + height * step * sum(curve) == pytest.approx(0.975, abs=2e-5)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 2.5, 7]), min_size=1, max_size=8), st.data())
def test_best_of_k_is_the_mean_over_every_choice_of_k(samples, data):
    k = data.draw(st.integers(1, len(samples)))
    expected = statistics.mean(map(max, itertools.combinations(samples, k)))
    assert estimators.best_of(k, samples) == pytest.approx(expected)


def test_pass_at_k_holds_where_the_binomials_overflow_a_float():
    # With one pass among n samples, a choice of k holds it with chance k / n.
    assert estimators.best_of(1024, [1] + [0] * 2047) == pytest.approx(0.5)


@pytest.fixture(scope="module")
def worked(tmp_path_factory):
    run = tmp_path_factory.mktemp("worked")
    problems = {
        "a": (faster(2), faster(8), failed(), "out_of_turns"),
        "b": (faster(0.5), "provider_error", failed("harness_error", "disk_full")),
        "c": (failed(), failed(), None),
        "degenerate": (faster(1000, flags=("degenerate_problem",)), faster(1000)),
        "broken": (failed("problem_error", "reference_raised"),),
    }
    for name, outcomes in problems.items():
        for outcome in outcomes:
            sample(run, name, outcome, cost_usd=3 if name == "a" else 1)
    return run


def test_each_problem_weighs_the_same_and_faults_are_apart(worked):
    (row,) = rows(worked)
    assert (row["problems"], row["episodes"], row["degenerate_problems"]) == (4, 9, 1)
    parties = ("problem", "provider", "machine", "unfinished")
    assert [row[f"apart_{party}"] for party in parties] == [1, 1, 1, 1]
    # Shares of a, b, c and degenerate. A speedup of exactly 2 is not more than 2.
    assert values(row, "correct", "fast_0") == [(1 / 2 + 1 + 0 + 1) / 4] * 2
    assert values(row, "fast_1", "fast_1.5") == [(1 / 2 + 0 + 0 + 1) / 4] * 2
    assert values(row, "fast_2") == [(1 / 4 + 0 + 0 + 1) / 4]
    assert values(row, "tokens", "cost_usd", "wall_clock_s") == [1200, (3 + 1 + 1 + 1) / 4, 4]
    assert row["total_cost_usd"] == 4 * 3 + 9


def test_speedups_leave_out_failures_and_degenerate_problems(worked):
    (row,) = rows(worked)
    # a gives √(2 · 8) = 4 and b gives 1/2.
    expected = {"value": 2**0.5, "low": None, "high": None, "problems": 2}
    assert row["figures"]["speedup_eager"] == pytest.approx(expected)
    # The floor is a fifth of eager's time: a reaches 0.4 and 1.6 of it, and b 0.1.
    assert values(row, "sol") == pytest.approx([(1 + 0.1) / 2])


def test_figures_at_k_take_the_problems_with_k_samples(worked):
    (row,) = rows(worked)
    # Of a's six pairs, one holds no pass; three hold the 8×, and two more the 2×.
    assert values(row, "pass_at_2", "pass_at_4") == pytest.approx([(5 / 6 + 0 + 1) / 3, 1])
    powers = [((1 + 3) / 4 + 0 + 0) / 3, ((3 * 3 + 2 * 1) / 6 + 0) / 2, 3]
    names = ("best_of_1", "best_of_2", "best_of_4")
    assert values(row, *names) == pytest.approx([2**power for power in powers])
    assert [row["figures"][name]["problems"] for name in ("pass_at_2", *names)] == [3, 3, 2, 1]
    assert row["figures"]["speedup_overall"] == row["figures"]["best_of_1"]


def test_the_curve_steps_down_at_each_speedup(worked):
    (board,) = boards(read_summaries({"worked": worked})[0], {})
    curve = dict(fast_curve(board.scores[0].problems))
    assert curve == {0: 10 / 16, 0.5: 6 / 16, 2: 5 / 16, 8: 4 / 16, 1000: 0}


def test_timing_methods_share_the_failures_and_never_a_mean(tmp_path):
    outcomes = (faster(2), faster(8), faster(100, "cupti_unheld"), failed())
    for number, outcome in enumerate(outcomes):
        sample(tmp_path, f"p{number}", outcome)
    held, unheld = rows(tmp_path)
    assert (held["method"], unheld["method"]) == ("cupti_held", "cupti_unheld")
    names = ("correct", "fast_1", "speedup_eager")
    assert values(held, *names) == pytest.approx([3 / 4, 2 / 4, 4])
    assert values(unheld, *names) == pytest.approx([3 / 4, 1 / 4, 100])


@pytest.mark.parametrize(
    "other",
    [
        {"machine": MACHINE.model_copy(update={"device": CPU})},
        {"settings": Settings(sizes=("large",), precision="bf16")},
        {"settings": Settings(sizes=("small",))},
        {"settings": Settings(sizes=("large",), world_size=2)},
        {"settings": Settings(sizes=("large",), backward=True)},
        {"label": "the same, thinking harder"},
        {"tool_set": "one_shot"},
        {"backend": "triton"},
    ],
    ids=lambda other: next(iter(other)),
)
def test_unlike_episodes_are_never_pooled(tmp_path, other):
    sample(tmp_path, "p", faster(2))
    sample(tmp_path, "p", faster(8, environment=None), **other)
    speedups = sorted(values(row, "speedup_eager")[0] for row in rows(tmp_path))
    assert speedups == pytest.approx([2, 8])


def test_runs_of_one_name_stand_side_by_side(tmp_path):
    runs = [tmp_path / "old" / "run", tmp_path / "new" / "run"]
    sample(runs[0], "p", failed())
    sample(runs[1], "p", faster(2))
    scored = [(row["run"], *values(row, "fast_1")) for row in rows(*runs, runs[0])]
    assert scored == [("new/run", 1), ("old/run", 0)]


def test_rows_over_different_problems_are_pointed_out(tmp_path):
    for model in ("one", "other"):
        sample(tmp_path, "p", faster(2), model=model)
        sample(tmp_path, "broken", "problem_error", model=model)
    assert "different problems" not in scores(tmp_path)
    sample(tmp_path, "q", failed(), model="one")
    assert "different problems" in scores(tmp_path)


def test_what_was_not_timed_has_no_figure_of_speed(tmp_path):
    sample(tmp_path, "p", correct(timing=None, classic_pass=None))
    (row,) = rows(tmp_path)
    assert (row["method"], set(row["figures"])) == (None, {"correct", "tokens", "wall_clock_s"})


def test_each_baseline_and_the_classic_figures_have_their_own_means(tmp_path):
    def against(speedup):
        return BaselineTiming(times=times(1), speedup=speedup, speedup_ci=(speedup, speedup))

    cheat = failed().model_copy(update={"classic": Classic(passed=True, speedup=27)})
    baselines = {"compiled": against(1.5), "start": against(1.1)}
    honest = faster(4, timing=baselines, classic=Classic(passed=True, speedup=1 / 3))
    for number, outcome in enumerate((cheat, honest, "gave_up")):
        sample(tmp_path, f"p{number}", outcome, settings=Settings(classic=True))
    (row,) = rows(tmp_path)
    ours = values(row, "correct", "speedup_eager", "speedup_compile", "speedup_start")
    assert ours == pytest.approx([1 / 3, 4, 1.5, 1.1])
    classic = values(row, "classic_correct", "classic_fast_2", "classic_speedup")
    assert classic == pytest.approx([2 / 3, 1 / 3, 3])


def test_levels_and_suites_are_scored_by_themselves(tmp_path):
    for name, place, outcome in (
        ("level10/a", {"level": 10}, failed()),
        ("level2/popcorn/b", {"level": 2, "variant": "popcorn"}, faster(2)),
        ("level2/c", {"level": 2}, failed()),
        ("collectives/d", {}, faster(2)),
    ):
        sample(tmp_path, Problem(name=name, source="", **place), outcome)
    for by, expected in (
        ("level", [(2, 0.5), (10, 0), (None, 1)]),
        ("suite", [("collectives", 1), ("popcorn", 1), (None, 0)]),
    ):
        assert [
            (row[by], *values(row, "correct")) for row in rows(tmp_path, "--by", by)
        ] == expected


def test_the_table_and_the_csv_give_the_figures_of_the_json(worked):
    (row,) = rows(worked)
    (line,) = csv.DictReader(io.StringIO(scores(worked, "--csv")))
    for name, figure in row["figures"].items():
        cells = [line[name + end] for end in ("", "_low", "_high", "_problems")]
        assert [float(cell) if cell else None for cell in cells] == list(figure.values())
    table = " ".join(scores(worked).split())
    assert "openai/example 1.26× 62 % 38 % 38 % 31 %" in table
    assert "9 episodes on 4 problems; 1 degenerate problem; apart: 1 machine fault" in table


def test_hostile_names_stay_text(tmp_path):
    name = '=HYPERLINK("x")\x1b[2J[/bold][red]\u202e:smile:\n,@x'
    sample(tmp_path, Problem(name="p", source="", variant=name), faster(2), model=name)
    (line,) = csv.DictReader(io.StringIO(scores(tmp_path, "--csv", "--by", "suite")))
    assert (
        line["model"]
        == line["suite"]
        == "'" + name.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")
    )
    table = scores(tmp_path, "--by", "suite")
    assert "\\x1b[2J[/bold][red]\\u202e:smile:" in table
    assert rows(tmp_path)[0]["model"] == name
    assert not {"\x1b", "\u202e"} & set(table + scores(tmp_path, "--json"))


def test_an_unreadable_log_is_named_beside_the_scores(tmp_path, caplog):
    sample(tmp_path, "p", faster(2))
    Log(tmp_path, "empty").path.write_text("")
    document = json.loads(scores(tmp_path, "--json"))
    assert document["unreadable"] == [
        f"{tmp_path.name}/episodes/empty/events.jsonl holds no event."
    ]
    assert len(document["scores"]) == 1
    assert "holds no event" in caplog.text


def test_an_empty_run_and_two_formats_at_once(tmp_path):
    (tmp_path / "episodes").mkdir()
    assert (scores(tmp_path), rows(tmp_path)) == ("There is no episode to score.\n", [])
    with pytest.raises(UsageError, match="one of --csv and --json"):
        scores(tmp_path, "--csv", "--json")


def test_the_stored_formats_keep_every_field():
    """Fields may be added. Never regenerate the samples to make this pass."""
    (old,) = json.loads((FIXTURES / "scores_v1.json").read_text())["scores"]
    (new,) = rows(FIXTURES / "run_v1")
    for name, figure in old.pop("figures").items():
        # One problem no longer gets an interval.
        assert new["figures"][name] == pytest.approx(figure | {"low": None, "high": None})
    assert old.items() <= new.items()
    texts = (FIXTURES / "scores_v1.csv").read_text(), scores(FIXTURES / "run_v1", "--csv")
    old_names, new_names = (set(next(csv.reader(io.StringIO(text)))) for text in texts)
    assert old_names <= new_names
