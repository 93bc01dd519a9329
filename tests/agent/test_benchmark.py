"""`benchmark_kernel`, and the sets that have it and lack it."""

import json

import pytest
from support.episodes import play
from support.model_wire import Chat, call
from support.paper_judge import STORED, PaperJudge, kernel

from kettle.records.events import EpisodeStarted, StartingPoint, ToolFinished
from kettle.tools.table import select_tools


def told(folder, *times_us, **plan):
    script = [call("benchmark_kernel", kernel(each)) for each in times_us]
    played = play(
        PaperJudge(),
        folder,
        Chat,
        script,
        budget={"max_turns": len(script)},
        tools="default",
        **plan,
    )
    return [each.text for each in played.of(ToolFinished)], played.ended


def test_each_time_is_compared_with_the_best_so_far_and_the_fastest_is_the_fallback(tmp_path):
    texts, ended = told(
        tmp_path, 100, 50, 0, 200, 50.1, 300, start=StartingPoint(source=kernel(80))
    )

    assert "7.77×" in texts[0] and "No other kernel" in texts[0]
    assert "The baseline to beat is the starting kernel, and this is 0.80" in texts[0]
    assert "k1 at 100 " in texts[1] and "2.00× as fast, a new best" in texts[1]
    assert texts[2].startswith("incorrect") and "best" not in texts[2]
    assert "k2 at 50.0 " in texts[3] and "slower" in texts[3]
    assert "within the noise" in texts[4]
    assert ended.fallback and ended.solution == kernel(50)


def test_a_hidden_speedup_stays_hidden(tmp_path):
    start = StartingPoint(source=kernel(80))
    texts, _ = told(tmp_path, 100, 50, hide_speedup=True, start=start)

    assert "2.00× as fast" in texts[1]
    for secret in ("777", "7.77", "15.5", "80.0", "1.60", "baseline", "eager"):
        assert secret not in "".join(texts)


@pytest.mark.parametrize(
    ("stored", "read"),
    [("default", "popcorn"), ("all", "popcorn_all"), ("default, roofline", "popcorn, roofline")],
)
def test_an_old_log_names_the_tools_that_it_had(stored, read):
    fields = STORED.started.model_dump(mode="json") | {"tool_set": stored}
    assert EpisodeStarted.model_validate_json(json.dumps(fields)).tool_set == stored
    del fields["tool_sets_edition"]
    assert EpisodeStarted.model_validate_json(json.dumps(fields)).tool_set == read
    assert set(select_tools(stored)) - set(select_tools(read)) >= {"benchmark_kernel"}
