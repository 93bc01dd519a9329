import asyncio
import shutil
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
from support.dask_cluster import wait_for
from support.episodes import FIXED, PROBLEM, WRONG, FlakyExecutor, all_text
from support.model_server import KEY, Status
from support.model_wire import Say, call
from support.sweeps import (
    LINT,
    REFUSE,
    SUBMIT,
    TOKENS,
    SweepServer,
    Witness,
    endings,
    in_turn,
    whole_lines,
    write_sweep,
)

from kettle.runs.events_file import read_ends, read_events
from kettle.runs.folder import RunFolder
from kettle.runs.run_file import SweepRun
from kettle.search.models import RateLimiter

ROOT = Path(__file__).parents[2]
PRICES = {"input": 1000, "output": 0}  # a dollar for each scripted reply


def test_the_example_runs(kettle, tmp_path):
    done = kettle("sweep", ROOT / "examples" / "sweep.toml", "--out", tmp_path, "--no-timing")
    assert "2 of 2 finished; 2 correct" in done.out
    assert (tmp_path / "report" / "index.html").is_file()


def test_a_sweep_plays_each_cell_once_with_its_models_own_settings(kettle, tmp_path):
    def script(model, problem, turn):
        return LINT if turn == 1 else call("submit_kernel", FIXED if model == "east" else WRONG)

    with SweepServer(script) as server:
        good = server.entry("a", name="good", deployment="east", temperature=0.5, prices=PRICES)
        models = [good, server.entry("b", request_timeout_s=777)]
        config = write_sweep(tmp_path, models, settings={"timing": False})
        done = kettle("sweep", config, "--json")
        again = kettle("sweep", config, "--json")
    assert done.json["outcomes"] == {"correct": 1, "incorrect": 1}
    assert (done.json["tokens"], done.json["cost_usd"]) == (4 * TOKENS, 2)
    assert "1 of 2 finished" in done.err and " left" in done.err and "$2.00" in done.err
    assert again.json == done.json and len(server.asked) == 4
    sent = {(body["model"], body.get("temperature")) for body in server.requests}
    assert sent == {("east", 0.5), ("b", None)}
    starts = [read_events(log)[0] for log in RunFolder(tmp_path / "run").logs()]
    assert {(s.label, s.model, s.tool_set, s.budget.request_timeout_s) for s in starts} == {
        ("good", "chat/a", "popcorn", 600),
        ("chat/b", "chat/b", "popcorn", 777),
    }
    assert server.keys == {KEY} and KEY not in all_text(tmp_path / "run")


def test_a_wrong_key_stops_the_sweep_before_any_episode(kettle, tmp_path):
    def probe(model):
        return Status(401) if model == "b" else Say(text="OK")

    with SweepServer(in_turn(REFUSE), probe) as server:
        config = write_sweep(tmp_path, [server.entry("a"), server.entry("b")])
        message = kettle("sweep", config, status=2).err
    assert "models[2]: chat/b:" in message and "SWEEP_TEST_KEY" in message
    assert not server.asked and not (tmp_path / "run").exists()


def test_a_server_without_tools_stops_only_a_sweep_that_needs_them(kettle, tmp_path):
    class WithoutTools(SweepServer):
        def next_step(self, path, body):
            refusal = Status(400, "a does not support tools")
            return refusal if "tools" in body else super().next_step(path, body)

    with WithoutTools(in_turn(REFUSE)) as server:
        message = kettle("sweep", write_sweep(tmp_path, [server.entry("a")]), status=2).err
        assert 'tools = ["one_shot"]' in message and not (tmp_path / "run").exists()
        kettle("sweep", write_sweep(tmp_path, [server.entry("a")], tools=["one_shot"]))


def test_a_backend_that_cannot_run_here_is_refused_in_the_configs_terms(kettle, tmp_path):
    config = write_sweep(tmp_path, [{"model": "shipped"}], backends=["cuda"])
    assert 'Use backends = ["cpp"]' in kettle("sweep", config, status=2).err


def test_faults_of_the_provider_and_the_machine_are_retried_by_the_next_start(
    kettle, pool, tmp_path
):
    def failing(model, problem, turn):
        return Status(500) if (problem, turn) == (1, 2) else [LINT, SUBMIT][turn - 1]

    real = pool.executor
    with SweepServer(failing) as server:
        config = write_sweep(tmp_path, [server.entry("a")], 2, budget={"max_retries": 0})
        witness, pool.executor = Witness(tmp_path / "run", server), FlakyExecutor(real, 99)
        failed = kettle("sweep", config, "--json", status=3).json
        witness.check()
        server.script, pool.executor = in_turn(LINT, REFUSE), real
        done = kettle("sweep", config, "--json").json
        witness.check()
    assert (failed["finished"], failed["outcomes"]) == (
        0,
        {"provider_error": 1, "machine_error": 1},
    )
    assert done["outcomes"] == {"gave_up": 1, "compile_error": 1} and done["tokens"] == 4 * TOKENS
    assert len(endings(tmp_path / "run")) == 2


def test_a_model_that_runs_out_of_credit_stops_alone(kettle, tmp_path):
    with SweepServer(lambda model, *_: Status(402) if model == "poor" else REFUSE) as server:
        models = [server.entry("poor", concurrency=1), server.entry("rich")]
        done = kettle("sweep", write_sweep(tmp_path, models, 4), "--json", status=2)
    assert Counter(model for model, *_ in server.asked) == {"poor": 1, "rich": 4}
    assert done.json["finished"] == 4 and "Add credit" in done.err


@pytest.mark.parametrize(("key", "unit"), [("max_total_cost_usd", 1), ("max_total_tokens", TOKENS)])
def test_a_cap_holds_across_starts_and_can_be_raised(kettle, tmp_path, key, unit):
    with SweepServer(in_turn(LINT, REFUSE)) as server:

        def run(replies, problems=4):
            models = [server.entry("a", prices=PRICES)]
            config = write_sweep(tmp_path, models, problems, concurrency=1, **{key: replies * unit})
            return kettle("sweep", config, "--json")

        stopped = run(3)
        assert stopped.json["outcomes"] == {"gave_up": 1, "interrupted": 1} and key in stopped.err
        assert "2 of 4 planned episodes not started" in Path(stopped.json["report"]).read_text()
        assert kettle("scores", tmp_path / "run", "--json").json["scores"][0]["not_started"] == 2
        assert key in run(3).err and len(server.asked) == 3
        assert run(5).json["finished"] == 2 and len(server.asked) == 5
        assert run(8).json["finished"] == 4
        assert "1 of 5 planned episodes not" in Path(run(8, 5).json["report"]).read_text()
    assert len(server.asked) == len(set(server.asked)) == 8


def test_a_stuck_provider_takes_only_its_share_of_the_places(kettle, tmp_path):
    lock, now, most = threading.Lock(), Counter(), Counter()

    def script(model, problem, turn):
        with lock:
            now[model] += 1
            most[model], most["all"] = max(most[model], now[model]), max(most["all"], now.total())
        if model == "stuck":
            wait_for(lambda: sum(m == "quick" for m, *_ in server.asked) == 8, 60)
        with lock:
            now[model] -= 1
        return REFUSE

    with SweepServer(script) as server:
        models = [server.entry("stuck"), server.entry("quick", concurrency=1)]
        kettle("sweep", write_sweep(tmp_path, models, 8, concurrency=3, budget={"max_retries": 0}))
    assert most["quick"] == 1 and 2 <= most["stuck"] <= most["all"] <= 3


@pytest.mark.parametrize(
    "limit", [{"requests_per_minute": 300}, {"tokens_per_minute": 300 * TOKENS}], ids=str
)
def test_requests_keep_to_a_rate_limit(kettle, tmp_path, limit):
    probed = []
    with SweepServer(in_turn(REFUSE), lambda _: probed.append(time.monotonic()) or LINT) as server:
        kettle("sweep", write_sweep(tmp_path, [server.entry("a", **limit)], 5))
    assert len(server.times) == 5 and server.times[-1] - probed[0] >= 4 * 0.2


def test_the_limiter_charges_what_a_request_really_used():
    async def wait_after(estimate, used):
        limiter, began = RateLimiter(None, 60_000), time.monotonic()
        await limiter.admit(estimate, lambda: None)
        limiter.correct(used - estimate)
        await asyncio.wait_for(limiter.admit(1, lambda: None), 60)
        return time.monotonic() - began

    assert asyncio.run(wait_after(1, 200)) >= 0.199
    assert 0.1 <= asyncio.run(wait_after(10**6, 100)) < 60


def test_a_torn_last_line_is_harmless(kettle, tmp_path):
    run = tmp_path / "run"
    with SweepServer(in_turn(LINT, REFUSE)) as server:
        config = write_sweep(tmp_path, [server.entry("a")], 11)
        kettle("sweep", config)
        *logs, finished = RunFolder(run).logs()
        for index, log in enumerate(logs):  # before each of the five events, and within it
            lines = log.read_bytes().splitlines(keepends=True)
            log.write_bytes(b"".join(lines[: index // 2]) + lines[index // 2][: index % 2 * 70])
        finished.write_bytes(finished.read_bytes() + b"\0\0{")
        witness = Witness(run, server)
        witness.check()
        done = kettle("sweep", config, "--json").json
        witness.check()
    assert (done["finished"], done["tokens"]) == (11, 22 * TOKENS)
    assert len(server.asked) == 22 + 4 * 2 + 4 * 1
    shutil.rmtree(finished.parent)
    assert len(endings(run)) == 10


@pytest.mark.parametrize("size", [0, 2**14 - 300, 2**14, 10**6])
def test_the_ends_of_a_log_are_found_whatever_their_size(tmp_path, size):
    (log,) = RunFolder(ROOT / "tests" / "fixtures" / "run_v1").logs()
    first, *_, last = read_events(log)
    last = last.model_copy(update={"message": "x" * size, "result": None, "solution": None})
    lines = [first.model_dump_json(), "never read", last.model_dump_json(), "{" * size]
    (tmp_path / "log").write_text("\n".join(lines))
    assert read_ends(tmp_path / "log") == (first, last)


class TestAChangedConfig:
    @pytest.fixture
    def again(self, kettle, tmp_path):
        with SweepServer(in_turn(REFUSE)) as server:

            def run(status=0, model=None, more=(), **keys):
                models = [server.entry("a", name="first") | (model or {}), *map(server.entry, more)]
                return kettle("sweep", write_sweep(tmp_path, models, **keys), status=status)

            run.server = server
            run()
            yield run

    def test_may_grow_and_shrink(self, again, tmp_path):
        free = {"concurrency": 2, "prices": PRICES, "request_timeout_s": 50}
        keys = {"samples": 2, "tools": ["popcorn", "single"], "budget": {"max_retries": 1}}
        grown = again(model=free, more=["b"], count=2, backends=["cpp"], **keys)
        assert "16 of 16 finished" in grown.out and "changed from 1 episodes" in grown.err
        assert len(again.server.asked) == 16
        assert "no longer names stay in the folder: 14" in again().err
        assert len(endings(tmp_path / "run")) == 16

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"settings": {"precision": "fp16"}}, 'settings.precision: This was "fp32" and is now'),
            ({"settings": {"limits": {"run_s": 5}}}, "settings.limits.run_s: This was 120"),
            ({"budget": {"max_turns": 3}}, "budget.max_turns: This was 10 and is now 3"),
            ({"fallback": False}, "fallback: This was true and is now false"),
            ({"model": {"model": "chat/z"}}, 'models[1].model: This was "chat/a" and is now'),
            ({"model": {"reasoning_effort": "low"}}, "models[1].reasoning_effort: This was unset"),
            ({"source": f"{PROBLEM.source}#"}, "The source of level1/1_Sum has changed"),
            ({"prompts": "words"}, "prompts: This has changed"),
        ],
    )
    def test_may_not_change_what_an_episode_meant(self, again, tmp_path, change, message):
        (tmp_path / "words").mkdir()
        (tmp_path / "words" / "system.md.jinja").write_text("Be quick.")
        before = whole_lines(tmp_path / "run"), (tmp_path / "run" / "run.json").read_bytes()
        assert message in again(status=2, **change).err
        assert before == (whole_lines(tmp_path / "run"), (tmp_path / "run/run.json").read_bytes())

    def test_remembers_a_model_that_it_left_out_for_a_while(self, again):
        again(model={"name": "second"})
        assert "models[1].top_p" in again(status=2, model={"top_p": 0.5}).err

    def test_may_mend_a_model_that_never_replied(self, again, tmp_path):
        again.server.script = lambda model, *_: Status(400) if model == "typo" else REFUSE
        again(status=3, model={"name": "second", "model": "chat/typo"})
        again(model={"name": "second", "model": "chat/b"})
        assert [read_events(log)[0].model for log in RunFolder(tmp_path / "run").logs()] == [
            "chat/a",
            "chat/b",
        ]

    def test_may_not_move_to_another_device(self, again, pool):
        pool.rename = "Another CPU"
        assert "The device has changed" in again(status=2, samples=2).err


def test_a_stored_sweep_resumes(kettle, pool, tmp_path):
    stored = shutil.copytree(ROOT / "tests" / "fixtures" / "sweep_v1", tmp_path / "copy")
    pool.rename = SweepRun.model_validate_json(
        (stored / "run" / "run.json").read_text()
    ).environment.device.name
    assert "1 are to run" in kettle("sweep", stored / "sweep.toml", "--dry-run").out
    before = whole_lines(stored / "run")
    assert kettle("sweep", stored / "sweep.toml", "--json").json["outcomes"] == {"correct": 2}
    assert all(log.read_bytes().startswith(lines) for log, lines in before.items())
    assert len(endings(stored / "run")) == 2


def test_another_kind_of_run_and_a_damaged_log_are_left_alone(kettle, tmp_path):
    other = shutil.copytree(ROOT / "tests" / "fixtures" / "run_v1", tmp_path / "other")
    with SweepServer(in_turn(REFUSE)) as server:
        config = write_sweep(tmp_path, [server.entry("a")])
        assert "is not a sweep" in kettle("sweep", config, "--out", other, status=2).err
        assert "Cannot use the run folder" in kettle("sweep", config, "--out", config, status=2).err
        kettle("sweep", config)
        (log,) = RunFolder(tmp_path / "run").logs()
        log.write_text("junk\n")
        assert f"{log} is not an event" in kettle("sweep", config, status=2).err
