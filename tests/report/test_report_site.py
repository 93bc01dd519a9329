"""Run folders to pages: what is written, what is counted, and what bad input does."""

import json
import re
import subprocess
import sys
from typing import get_args

import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st
from support.event_logs import (
    FIRST,
    SECOND,
    Log,
    call,
    correct,
    failed,
    faster,
    sample,
    times,
    whole_episode,
)
from support.reports import index_words, words
from typer.testing import CliRunner

from kettle.cli.results import report_command
from kettle.common.errors import UsageError
from kettle.records.events import (
    Ending,
    EpisodeResumed,
    FeedbackSent,
    StartingPoint,
    Stop,
    ToolCall,
)
from kettle.records.job import Problem
from kettle.records.job_record import FailedVerdict, TimingMethod
from kettle.records.result import BaselineTiming, Classic, Energy
from kettle.report.parallel import SMALLEST_BATCH
from kettle.report.site import Site, write_report


def episode_words(run):
    (page,) = write_report([run], run / "report").parent.glob("episodes/*")
    return words(page)


def test_a_whole_episode_shows_its_facts_measurements_and_turns(tmp_path):
    whole_episode(tmp_path)
    page = episode_words(tmp_path)
    for expected in (
        "Correct, and 4.00× as fast as eager PyTorch.",
        "Speedup 4.00× interval 3.90–4.10× · faster",
        "Runtime 250 μs",
        "Reference runtime 1,000 μs",
        "Speed of light 80 % memory-bound",
        "Model openai/example Level 1 Problem id 7 Variant plain Turns 5 of 10 Tool calls 5 of 30",
        "Tokens 6,000 5.00k in · 1.00k out Truncated no Wall clock 33 s",
        "Backend cuda Precision fp32 Size large Device Example GPU 80GB",
        "Started 2026-03-01 12:00:00 UTC",
        "Max absolute error 4.80e-07",
        "Reference's max relative —",
        "Solution 128 MiB Reference 256 MiB",
        "twice_relu(float const*, float*, int) own 1 225 μs 90 %",
        "a call would take 200 μs",
        "Solution 3,200 GB/s",
        "Occupancy Achieved 60 % Possible, limited by registers 75 %",
        "Warp stalls share of all wait 40 %",
        "Load more at a time. 4 bytes each.",
        "Not measured: energy, which needs --energy.",
        "Model 22 s",
        "Queue 250 ms",
        "Build 6.2 s",
        "Device 500 ms",
        "submit_kernel ok 250 μs timed, 3.90–4.10×",
        "You write fast kernels.",
        "Turn 2 11 s model 6 s tools 5 s",
        "Provider error after 2 s · tried again after 1 s HTTP 503: overloaded",
        "Changes from attempt 1 +1 −1",
        "Feedback from kettle Six turns are left.",
    ):
        assert expected in page


@pytest.mark.parametrize(
    ("result", "sentence"),
    [
        (correct(timing=None), "Correct, and not timed."),
        (correct(timing=None, flags=("untimed_interpreter",)), "Correct in Triton's interpreter"),
        (correct(200, 100, (0.4, 0.6)), "Correct, but slower than eager PyTorch: 0.500× its"),
        (correct(3.36, 3.49, (0.97, 1.1)), "Correct, at a speed that the timing cannot tell"),
        (failed(), "Rejected: the kernel broke a rule (output reused)."),
    ],
)
def test_the_sentence_claims_no_more_than_was_measured(tmp_path, result, sentence):
    Log(tmp_path).submit(result)
    page = episode_words(tmp_path)
    assert sentence in page
    assert "as fast as" not in page
    assert ("μs" in page) == (result.timing is not None)


@pytest.mark.parametrize("verdict", get_args(FailedVerdict))
def test_every_failed_verdict_gives_its_reason(tmp_path, verdict):
    Log(tmp_path).submit(failed(verdict, "some_code", "What happened."))
    page = episode_words(tmp_path)
    assert "Reason: some_code What happened." in page
    is_blameless = verdict in ("problem_error", "harness_error")
    assert ("does not count against the model" in page) == is_blameless


@pytest.mark.parametrize("ending", get_args(Ending))
def test_every_ending_renders_without_a_result(tmp_path, ending):
    Log(tmp_path).end(ending, "What happened.")
    assert f"Reason: {ending} What happened." in episode_words(tmp_path)


@pytest.mark.parametrize("stop", get_args(Stop))
def test_only_a_cut_reply_counts_as_truncated(tmp_path, stop):
    Log(tmp_path).reply(stop=stop)
    assert ("Truncated yes" in episode_words(tmp_path)) == (stop in ("cut_off", "context_full"))


@pytest.mark.parametrize("method", get_args(TimingMethod))
def test_optional_measurements_show_where_they_were_taken(tmp_path, method):
    compiled = BaselineTiming(times=times(500), speedup=2, speedup_ci=(1.9, 2.1))
    extras = {"method": method, "sol": 0.86, "compiled": compiled, "start": compiled}
    timing = correct().timing.model_copy(update=extras)
    classic = Classic(passed=True, speedup=3.5)
    energy, flags = Energy(solution_mj=80, reference_mj=320), ("degenerate_problem",)
    Log(tmp_path).submit(correct(timing=timing, classic=classic, flags=flags, energy=energy))
    page = episode_words(tmp_path)
    assert "Against torch.compile: 2.00× , interval 1.90–2.10× · faster" in page
    assert "Against the starting kernel: 2.00×" in page
    assert "Speed of light 86 %" in page
    assert "Solution 80.0 mJ Reference 320 mJ Ratio 0.250×" in page
    assert "Not measured: occupancy and stalls, as no kernel was profiled." in page
    assert "Passed yes Solution, mean — Reference, mean — Speedup 3.50×" in page
    assert "Flags: degenerate_problem" in page


def test_a_log_cut_at_any_event_renders_as_unfinished(tmp_path):
    log = whole_episode(tmp_path).path
    lines = log.read_bytes().splitlines(keepends=True)
    for kept in range(1, len(lines)):
        log.write_bytes(b"".join(lines[:kept]) + lines[kept][:25])
        assert "Unfinished: the episode is still running" in episode_words(tmp_path)


def test_calls_that_share_an_id_get_their_own_results(tmp_path):
    log = Log(tmp_path)
    log.reply(call("static_check", FIRST), call("compile_kernel", FIRST), call("third", FIRST))
    log.finish("static_check", "first answer")
    log.finish("compile_kernel", "second answer", ok=False)
    turns = episode_words(tmp_path).partition("Turn 1 6 s")[2]
    assert re.search("static_check ✓ ok.*first answer compile_kernel ✕ failed.*second ans", turns)
    assert "third … no result" in turns


@pytest.mark.parametrize("arguments", ['{"kernel_code": "imp', "[1]", "[" * 5000])
def test_bad_arguments_are_shown_as_written(tmp_path, arguments):
    Log(tmp_path).reply(ToolCall(id="call", name="compile_kernel", arguments=arguments))
    assert arguments in episode_words(tmp_path)


def test_a_profile_of_another_attempt_says_so(tmp_path):
    log = whole_episode(tmp_path)
    assert "not the final kernel" not in episode_words(tmp_path)
    log.path.write_bytes(b"".join(log.path.read_bytes().splitlines(keepends=True)[:-1]))
    log.submit(correct(), SECOND + "# changed\n")
    assert "attempt 2, not the final kernel" in episode_words(tmp_path)


def test_missing_usage_and_a_restart_are_stated(tmp_path):
    log = Log(tmp_path)
    log.reply(usage=None)
    assert "Tokens — not reported" in episode_words(tmp_path)
    log.add(FeedbackSent, turn=1, text="Start again.", restart=True)
    log.reply()
    page = episode_words(tmp_path)
    assert "Tokens at least 1,200" in page
    assert "the model sees no earlier turn" in page


@pytest.mark.parametrize("model", ["shipped", "files"])
def test_what_is_no_language_model_is_labelled_on_every_page(tmp_path, model):
    Log(tmp_path, model=model).submit(correct())
    pages = list(write_report([tmp_path], tmp_path / "report").parent.rglob("*.html"))
    assert len(pages) == 4
    assert all("no language model" in words(page) for page in pages)


def test_an_edit_is_a_diff_against_the_starting_kernel(tmp_path):
    log = Log(tmp_path, start=StartingPoint(source=FIRST, gpu="Older GPU"))
    log.reply(ToolCall(id="call", name="compile_kernel", arguments='{"kernel_id": "start"}'))
    log.finish("compile_kernel", "It builds.", kernel_id="k1", solution=SECOND)
    page = episode_words(tmp_path)
    assert "Starting kernel, written for Older GPU" in page
    assert "Attempt 1 k1 · turn 1" in page
    assert "Changes from the starting kernel +1 −1" in page


def test_only_the_last_event_ends_an_episode(tmp_path):
    log = Log(tmp_path)
    log.reply()
    log.end("provider_error", result=correct(), solution=SECOND, fallback=True)
    assert "No verdict: the model's provider failed." in episode_words(tmp_path)
    log.add(EpisodeResumed)
    assert "Unfinished: the episode is still running" in episode_words(tmp_path)
    log.end("out_of_turns", result=correct(), solution=SECOND, fallback=True)
    page = episode_words(tmp_path)
    assert "Correct, and 4.00×" in page
    assert "kettle graded the best kernel that had passed a check" in page
    assert "The episode stopped here" in page


def test_the_index_counts_faults_and_unfinished_episodes_apart(tmp_path):
    broken = failed("problem_error", "reference_raised")
    outcomes = (faster(4), failed(), "out_of_turns", "provider_error", broken, None)
    for number, outcome in enumerate(outcomes):
        sample(tmp_path, f"problem_{number}", outcome)
    index = index_words(tmp_path)
    assert "1 of 3 correct, and an overall speedup of 1.59×." in index
    assert "Counted apart: 1 problem fault, 1 provider fault, 1 unfinished." in index
    assert "problem_0 4.00× 250 μs 1,000 μs problem_1 ✕ Rejected — —" in index
    assert "✕ Rejected output reused 1" in index


def test_a_problem_page_ranks_its_episodes_and_shows_the_best_kernel(tmp_path):
    outcomes = (failed(), faster(2), faster(9, "cuda_events"), faster(3))
    for number, outcome in enumerate(outcomes):
        sample(tmp_path, "softmax", outcome, model=f"model-{number}")
    (page,) = write_report([tmp_path], tmp_path / "report").parent.glob("problems/*")
    page = words(page)
    assert "Best speedup 9.00×† by model-2" in page
    assert "Correct 3 of 4" in page
    assert re.search("1 model-2 sample 1 · † timed by.* 2 model-3.* 3 model-1.* model-0", page)
    assert re.findall(r"# episode \d", page) == ["# episode 2"]
    assert "return (2 * x).relu()" in page


def test_two_problems_of_one_name_get_a_page_each(tmp_path):
    for source in ("a = 1", "a = 2"):
        sample(tmp_path, Problem(name="softmax", source=source), faster(2))
    assert len(list(write_report([tmp_path], tmp_path).parent.glob("problems/*"))) == 2


def test_each_page_has_its_own_title(tmp_path):
    runs = [tmp_path / "one", tmp_path / "two"]
    for run in runs:
        for source in ("a = 1", "a = 1", "a = 2"):
            sample(run, Problem(name="softmax", source=source), faster(2))
    pages = list(write_report(runs, tmp_path / "out").parent.rglob("*.html"))
    titles = {re.search("<title>(.*)</title>", page.read_text("utf-8"))[1] for page in pages}
    assert len(titles) == len(pages) == 10


def test_an_episode_with_no_submission_opens_with_its_last_failure(tmp_path):
    log = Log(tmp_path)
    log.use("compile_kernel", FIRST, "An early error.", ok=False)
    log.use("run_correctness", SECOND, "Element 3 is wrong.", ok=False)
    log.provider_failed("HTTP 503", retry_in_s=1)
    log.use("static_check", SECOND, "No findings.")
    log.end("out_of_turns")
    top = episode_words(tmp_path).partition("Model openai/example")[0]
    assert "Not submitted: the model used all of its turns." in top
    assert top.endswith("Last failure: run_correctness, in turn 2 Element 3 is wrong. ")


def test_only_pages_that_would_change_are_written_again(tmp_path):
    def written():
        before = {page: page.stat().st_ino for page in out.rglob("*.html")}
        write_report([tmp_path], out)
        new = (page for page in out.rglob("*.html") if page.stat().st_ino != before.get(page))
        return sorted(re.sub(r"(-\w{12})?\.html", "", page.name) for page in new)

    out = tmp_path / "report"
    sample(tmp_path, "done", faster(2))
    running = sample(tmp_path, "running", None)
    everything = written()
    assert everything == ["done", "episode-0", "episode-1", "episodes", "index", "running"]
    assert written() == []
    running.end("gave_up")
    assert written() == ["episode-1", "episodes", "index", "running"]
    assert "1 of 2 correct" in words(out / "index.html")
    next(out.glob("episodes/episode-0*")).unlink()
    assert written() == ["episode-0"]
    ledger = out / ".ledger.json"
    for part, spoilt in (('"code":"', '"code":"older'), ('"problems/', '"../'), ("}}", "")):
        ledger.write_text(ledger.read_text().replace(part, spoilt))
        assert written() == everything


def test_many_episodes_are_shared_out_with_the_same_pages_and_errors(tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    for number in range(2 * SMALLEST_BATCH):
        sample(run, "softmax", faster(1 + number))
    (run / "episodes" / "episode-7" / "events.jsonl").write_text("torn\n")
    index = words(write_report([run], out))
    assert "99 of 99 correct" in index
    assert "run/episodes/episode-7/events.jsonl, line 1" in index
    (page,) = out.glob("episodes/episode-42-*")
    shared_out = page.read_bytes()
    page.unlink()
    write_report([run], out)
    assert page.read_bytes() == shared_out

    (out / ".ledger.json").unlink()
    site = Site([run], out)
    page.write_text("mine")
    with pytest.raises(UsageError, match=r"\AThe report would replace .*episode-42"):
        site.refresh()
    assert page.read_text() == "mine"


@pytest.mark.parametrize(
    "spoil",
    [
        lambda lines: b"",
        lambda lines: b"\xff\x00 not JSON\n",
        lambda lines: b"".join(lines[1:]),
        lambda lines: lines[0].replace(b'"format_version":1', b'"format_version":2'),
        lambda lines: lines[0].replace(b"2026-03-01T12:00:00Z", b"0001-01-01T00:00:00+10:00"),
    ],
)
def test_an_unreadable_log_is_named_and_stops_nothing(tmp_path, caplog, spoil):
    broken = whole_episode(tmp_path, "broken").path
    broken.write_bytes(spoil(broken.read_bytes().splitlines(keepends=True)))
    whole_episode(tmp_path, "sound")
    index = index_words(tmp_path)
    assert "1 episode ." in index and "1 log could not be read" in index
    assert str(broken.relative_to(tmp_path.parent)) in index
    assert str(tmp_path) not in index
    assert str(broken) in caplog.text
    assert "Correct, and 4.00×" in episode_words(tmp_path)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(data=st.data())
def test_no_number_in_a_log_stops_the_report(tmp_path_factory, data):
    run = tmp_path_factory.mktemp("run")
    log = whole_episode(run).path
    odd = st.sampled_from([0.0, -1.0, 5e-324, 1e-9, 1e12, 1.7e308, -1.7e308])
    numbers = data.draw(st.lists(odd, min_size=1, max_size=4))
    chance = data.draw(st.randoms(use_true_random=True))
    share = data.draw(st.sampled_from([0.05, 0.5, 1]))

    def swap(text):
        return chance.choice(numbers) if chance.random() < share else float(text)

    start, *rest = log.read_text(encoding="utf-8").splitlines()
    lines = [start, *(json.dumps(json.loads(line, parse_float=swap)) for line in rest)]
    log.write_text("\n".join(lines) + "\n", encoding="utf-8")
    assert "twice_relu" in index_words(run)  # as a problem, or as a log that is left out


def test_pages_get_safe_and_distinct_names(tmp_path):
    names = ["con", "a b", "a#b", "..html", "μ", "x" * 200]
    runs = [tmp_path / "one", tmp_path / "two"]
    for run in runs:
        for number, name in enumerate(names):
            Log(run, name, episode_id=f"../../escape{number}")
    write_report([*runs, runs[0]], tmp_path / "out")
    pages = [page.name for page in (tmp_path / "out" / "episodes").iterdir()]
    assert len(pages) == 2 * len(names)
    assert all(re.fullmatch(r"[a-z0-9_-]{1,60}-[0-9a-f]{12}\.html", page) for page in pages)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["one", "out", "two"]


def test_a_run_without_episodes_gets_an_index(tmp_path):
    (tmp_path / "episodes").mkdir()
    assert "There is no episode to show." in index_words(tmp_path)


def test_bad_folders_are_usage_errors(tmp_path):
    with pytest.raises(UsageError, match="There is no run at"):
        write_report([tmp_path / "absent"], tmp_path / "absent" / "report")
    with pytest.raises(UsageError, match="is not a run folder"):
        write_report([tmp_path], tmp_path / "report")
    assert not list(tmp_path.iterdir())
    with pytest.raises(UsageError, match="Cannot make the report in"):
        write_report([tmp_path], Log(tmp_path).path)


def test_the_command_writes_into_the_first_run_unless_told(tmp_path):
    app = typer.Typer()
    app.command()(report_command)
    runs = [tmp_path / "one", tmp_path / "two"]
    for run in runs:
        Log(run)
    for options, out in (([], runs[0] / "report"), (["--out", tmp_path / "x"], tmp_path / "x")):
        done = CliRunner().invoke(app, [str(word) for word in (*runs, *options)])
        assert (done.exit_code, done.stdout) == (0, f"{out / 'index.html'}\n")
        assert "2 episodes" in words(out / "index.html")


def test_reports_need_nothing_of_linux_and_no_torch(tmp_path):
    whole_episode(tmp_path)
    script = (
        "import sys; from pathlib import Path\n"
        "sys.modules.update(dict.fromkeys(['torch', 'fcntl', 'resource', 'pwd', 'termios']))\n"
        "from kettle.report.site import write_report\n"
        "write_report([Path()], Path('out'))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=60)
    assert "1 of 1 correct, and an overall speedup of 4" in words(tmp_path / "out" / "index.html")
