"""Numbers, listings and charts."""

import html
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.event_logs import (
    FIRST,
    FLOOR,
    SECOND,
    Log,
    correct,
    failed,
    faster,
    times,
    whole_episode,
)

from kettle.common import units
from kettle.common.text import spreadsheet_text, visible
from kettle.records.analysis import Profile
from kettle.records.baselines import OTHER_BASELINES
from kettle.records.events import EpisodeResumed
from kettle.records.job_record import Build, Spent
from kettle.records.result import BaselineTiming
from kettle.report import code, episode_charts
from kettle.report.highlight import highlighted_lines
from kettle.report.plots import log_axis
from kettle.report.progress import progress
from kettle.report.timeline import timeline
from kettle.runs.episode_log import EpisodeLog

seeded = settings(derandomize=True, deadline=None)
fragments = ['"""', "'''", "#include <a>", "/*", "\n", "\\", "<b>", "&lt;", " ", "f'{", "x", "\x1b"]
fragments += ["def ", "@", "//", '"', "#", "1e-"]
sources = st.lists(st.sampled_from(fragments) | st.text("ab1(\t\u2028é"), max_size=25).map("".join)


def lines_of(listing):
    """The tag, number and HTML of each line."""
    return re.findall(r'<(span|ins|del) data-line="(\d*)">(.*)\n</\1>', str(listing.html))


def text_of(line):
    return html.unescape(re.sub(r'<span class="\w">|</span>', "", line))


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (units.microseconds(None), "—"),
        (units.microseconds(0.000252), "2.52e-04 μs"),
        (units.microseconds(3.36), "3.36 μs"),
        (units.microseconds(99.99), "100 μs"),
        (units.microseconds(2365.4), "2,365 μs"),
        (units.seconds(0.0004), "<1 ms"),
        (units.seconds(0.25), "250 ms"),
        (units.seconds(59.99), "1 min"),
        (units.seconds(7117), "1 h 58 min"),
        (units.size(3 * 2**19), "1.5 MiB"),
        (units.size(5 * 2**28), "1.25 GiB"),
        (units.size(100 * 2**10), "100 KiB"),
        (units.share(0.0002), "<0.1 %"),
        (units.whole_share(0.998), ">99 %"),
        (units.whole_share(0.002), "<1 %"),
        (units.dollars(0.00123), "$0.0012"),
        (units.dollars(9.4e-4), "$0.00094"),
        (units.dollars(0.05), "$0.05"),
        (units.dollars(0.0999), "$0.10"),
        (units.dollars(3e-9), "<$0.000001"),
        (units.compact(999_700), "1.00M"),
        (units.interval((0.963, 1.841)), "0.96–1.85×"),
        (units.interval((1.1, 1.1)), "1.10–1.10×"),
        (units.interval((7.049, 7.051)), "7.04–7.06×"),
        (" to ".join(units.axis_ends(23.68, 23.72)), "23.680 μs to 23.720 μs"),
    ],
)
def test_numbers_carry_their_units(shown, expected):
    assert shown.replace("\N{NO-BREAK SPACE}", " ") == expected


def test_codes_that_hide_text_are_spelled_out():
    assert visible("\x1b[2J\u202e\ud800\tμ\n") == "\\x1b[2J\\u202e\\ud800\tμ\n"
    assert visible("wrong\rright\r\n") == "wrong\\rright\r\n"


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        ("=1+1", "'=1+1"),
        ("+1", "'+1"),
        ("-1", "'-1"),
        ("@SUM(A1)", "'@SUM(A1)"),
        (" =1", "' =1"),
        ("a;=1", "a;'=1"),
        ("openai/gpt-4+x", "openai/gpt-4+x"),
    ],
)
def test_no_cell_is_a_formula(text, cell):
    assert spreadsheet_text(text) == cell


@seeded
@given(sources)
def test_a_listing_holds_the_source_and_none_of_its_markup(source):
    lines = [line for _, _, line in lines_of(code.listing(source))]
    assert list(map(text_of, lines)) == visible(source).removesuffix("\n").split("\n")
    assert all(re.fullmatch(r'([^<]|<span class="\w">[^<]*</span>)*', line) for line in lines)
    assert not any(re.search(r"&(?!amp;|lt;|gt;)", line) for line in lines)


@seeded
@given(sources, sources)
def test_a_diff_numbers_the_new_lines_and_counts_the_change(before, after):
    diff, old, new = code.diff(before, after), code.listing(before), code.listing(after)
    assert diff.added - diff.removed == new.lines - old.lines
    tags = [tag for tag, _, _ in lines_of(diff)]
    assert (tags.count("ins"), tags.count("del")) == (diff.added, diff.removed)
    for tag, number, line in lines_of(diff):
        assert tag == "del" or line == lines_of(new)[int(number) - 1][2]


def test_cuda_inside_a_python_string_is_highlighted_as_cuda():
    lines = highlighted_lines(FIRST)
    assert lines[6] == '<span class="c">// One thread for each element.</span>'
    assert lines[7].startswith('<span class="k">__global__</span> <span class="t">void</span> tw')
    assert lines[21].startswith('<span class="k">class</span> <span class="f">ModelNew</span>')


def test_line_ends_are_no_change():
    assert code.diff(SECOND, "\ufeff" + SECOND.replace("\n", "\r\n")).lines == 0


def test_a_huge_source_is_shown_whole_but_not_compared():
    huge = "if a < 1:\n" * 20_000
    assert code.listing(huge).lines == 20_000
    assert code.diff(FIRST, huge) is None


@seeded
@given(st.lists(st.floats(0.5, 1e7), min_size=2, max_size=50))
def test_a_histogram_accounts_for_every_sample(samples):
    histogram = episode_charts.histogram(times(1).model_copy(update={"samples_us": samples}))
    assert sum(histogram.counts) + histogram.beyond == len(samples)
    assert histogram.beyond == sum(sample > histogram.high_us for sample in samples)


def test_a_stray_sample_does_not_squeeze_the_histogram():
    samples = (10.0, 10.1, 10.2, 10.3, 10.4, 900.0)
    histogram = episode_charts.histogram(times(10).model_copy(update={"samples_us": samples}))
    assert (histogram.low_us, histogram.high_us, histogram.beyond) == (10.0, 10.4, 1)


def test_the_timeline_places_each_phase_where_it_ran(tmp_path):
    lanes = timeline(EpisodeLog.read(whole_episode(tmp_path).path)).lanes
    # Of 33 s: 4 for the first reply, then a failed call of 2 with a build of 1.5. The profile
    # begins at 26, waits for 0.25 and holds the device for 0.5.
    expected = {"model": (0, 4), "build": (4, 1.5), "other": (5.5, 0.5), "queue": (26, 0.25)}
    for lane, seconds in (expected | {"device": (26.25, 0.5)}).items():
        drawn = lanes[lane][0].x, lanes[lane][0].width
        assert drawn == pytest.approx([100 * s / 33 for s in seconds], abs=0.01)
    assert [span.failed for span in lanes["model"]] == [False, True, False, False, False, False]


@pytest.mark.parametrize(
    ("verdict", "lane"), [("compile_error", "build"), ("incorrect", "device"), (None, "other")]
)
def test_a_failed_call_is_marked_in_the_lane_where_it_failed(tmp_path, verdict, lane):
    phases = {"build": Build(path="fast", seconds=1), "spent": Spent(queue_s=1, device_s=1)}
    outcome = verdict and failed(verdict).model_copy(update=phases)
    log = Log(tmp_path)
    log.use("run_correctness", FIRST, "No.", ok=False, outcome=outcome, seconds=4)
    lanes = timeline(EpisodeLog.read(log.path)).lanes
    assert [name for name, spans in lanes.items() if any(s.failed for s in spans)] == [lane]


@pytest.mark.parametrize("best", OTHER_BASELINES, ids=lambda row: row.name)
def test_the_best_speedup_never_falls_and_stands_against_the_best_baseline(tmp_path, best):
    def profile(source, time_us):
        outcome = Profile(method="cupti_held", time_us=time_us)
        log.use("profile_kernel", source, "", outcome=outcome)

    def against(speedup):
        return BaselineTiming(times=times(1), speedup=speedup, speedup_ci=(speedup, speedup))

    log = Log(tmp_path)
    log.use("run_correctness", "half", "", outcome=correct(timing=None))
    profile("half", 500)
    profile("unchecked", 1)
    log.use("benchmark_kernel", "cheat", "", outcome=faster(50))
    log.use("run_correctness", "cheat", "", outcome=failed())
    log.use("benchmark_kernel", "slower", "", outcome=faster(1.5))
    others = {row.field: against(1.6 if row is best else 2) for row in OTHER_BASELINES}
    log.submit(faster(4, timing=others))
    plot = progress(EpisodeLog.read(log.path))
    assert [(mark.x, mark.y) for mark in plot.marks] == [(1, 2), (6, 1.5), (7, 4)]
    baseline, floor, curve = plot.lines
    assert dict(curve.points) == {1: 2, 6: 2, 7: 4, 7.5: 4}
    assert baseline.label == f"Best baseline: {best.label}, 2.50×"
    assert (baseline.points[0][1], floor.points[0][1]) == (2.5, 5)


def test_the_timeline_skips_a_pause_and_shows_grading_outside_a_call(tmp_path):
    log = Log(tmp_path)
    log.reply(seconds=6)
    log.now = log.now.replace(day=20)
    log.add(EpisodeResumed)
    log.now = log.now.replace(second=10)
    build, spent = Build(path="fast", seconds=3), Spent(device_s=1)
    log.end("submitted", result=correct(seconds=4, build=build, spent=spent))
    lanes = timeline(EpisodeLog.read(log.path)).lanes
    drawn = {lane: (span.x, span.width) for lane, (span,) in lanes.items()}
    assert drawn == {"model": (0, 60), "build": (60, 30), "device": (90, 10)}


def test_a_problem_without_arithmetic_gets_a_roofline_of_bandwidth():
    plot = episode_charts.roofline(FLOOR, correct().timing, None)
    # 800 MB in 250 and 1,000 μs; 4,000 GB/s moves 4 MB within the launch floor of 1 μs.
    assert [(mark.x, mark.y) for mark in plot.marks] == [(8e8, 3200), (8e8, 800)]
    assert plot.lines[-1].points[1] == (4e6, 4000)


def test_a_problem_with_arithmetic_gets_the_usual_roofline():
    floor = FLOOR.model_copy(update={"operations": 4_000_000_000})
    plot = episode_charts.roofline(floor, correct().timing, None)
    # 4 GFLOP on 800 MB in 250 and 1,000 μs; 50 TFLOP/s over 4 TB/s is 12.5 operations a byte.
    assert [(mark.x, mark.y) for mark in plot.marks] == [(5, 16), (5, 4)]
    assert plot.lines[-1].points[1] == (12.5, 50)


@seeded
@given(st.lists(st.floats(1e-12, 1e15), min_size=1, max_size=4), st.sampled_from([2, 10]))
def test_an_axis_holds_its_values_and_has_a_few_ticks(values, base):
    axis = log_axis("", values, str, base)
    assert axis.low < min(values) <= max(values) < axis.high
    assert 2 <= len(axis.ticks) <= 7


def test_sources_that_repeat_themselves_too_much_are_not_compared():
    before, after = ("".join(f"x = {n * step % 101}\n" for n in range(3000)) for step in (1, 7))
    assert code.diff(before, after) is None
    assert code.diff(before[:500], after[:500]).added
