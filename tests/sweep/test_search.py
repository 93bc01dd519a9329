"""`kettle run --samples N --rounds R`, with a scripted model and a judge that needs no compiler."""

import asyncio
import multiprocessing
import os
import random
import re
import shutil
import signal
import threading
from pathlib import Path

import pytest
from support.episodes import PROBLEM
from support.model_server import KEY, Status, Stream
from support.model_wire import Chat, Say, call
from support.paper_judge import PaperJudge, kernel
from support.sweeps import KEY_VARIABLE, TOKENS, SweepServer

import kettle as library
from kettle.agent.plan import make_plan
from kettle.common.errors import UsageError
from kettle.executor.opening import lending
from kettle.records.events import ModelReplied
from kettle.runs.folder import RunFolder
from kettle.search.options import Search
from kettle.search.run import run_problems, winners
from kettle.search.strategies.strategy import Next, Step
from kettle.search.strategies.table import STRATEGIES


class Improver(SweepServer):
    """Benchmarks a wrong kernel, then one `gain` times as fast as its start, and submits."""

    def __init__(self, gain=2):
        super().__init__(None)
        self.gain, self.tasks, self.before_reply = gain, [], lambda task, turn: None

    def next_step(self, path, body):
        task = body["messages"][1]["content"]
        turn = 1 + sum(message["role"] == "assistant" for message in body["messages"])
        start = re.search(r"TIMES_US = (\S+)", task)
        with self._lock:
            self.tasks.append(task)
            number = len(self.tasks)
        time_us = float(start[1]) / self.gain if start else 400
        step = (
            self.before_reply(task, turn)
            or [
                call("benchmark_kernel", kernel(0), text="Skip the mask."),
                call(
                    "benchmark_kernel",
                    f"{kernel(time_us)}# {number}",
                    text=f"Tiles for {time_us:g}.",
                ),
                Say(calls=(("submit_kernel", '{"kernel_id": "k2"}'),)),
            ][turn - 1]
        )
        return step if isinstance(step, Status) else Stream(Chat.stream(step, number))


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    with Improver() as server:
        yield server


def problems(count):
    return [PROBLEM.model_copy(update={"name": f"sum{n}"}) for n in range(count)]


def search(server, out, count=1, judge=None, plan=(), **options):
    plan = make_plan(server.entry("a") | dict(plan))
    judge = judge or PaperJudge()
    return asyncio.run(run_problems(judge, problems(count), plan, out, Search(**options)))


def times_us(endings):
    return [ended.best.result.timing.solution.median_us for ended in endings.values()]


def test_a_later_round_improves_on_an_earlier_one(server, command, tmp_path):
    (tmp_path / "sum.py").write_text(PROBLEM.source)
    run = ["run", tmp_path / "sum.py", "--model", "chat/a", "--base-url", server.url]
    run += ["--out", tmp_path / "run", "--samples", 2]
    with lending(PaperJudge()):
        done = command(*run, "--rounds", 2)
        episodes = command(*run, "--rounds", 3, "--json").json["episodes"]
        assert "--max-turns was 10 and is now 4" in command(*run, "--max-turns", 4, status=2).err
        options = {"samples": 2, "rounds": 3, "out": tmp_path / "run", **server.entry("a")}
        best = library.optimize(tmp_path / "sum.py", **options).best

    assert re.findall(r"Best so far: (\S+)×", done.err) == ["1.94", "3.88"]
    assert re.search(r"Best kernel \(3.88×\): \S+/sum.r2s1/best.py", done.out)
    found = [(e["round"], e["best"]["result"]["timing"]["solution"]["median_us"]) for e in episodes]
    assert found == [(1, 400), (1, 400), (2, 200), (2, 200), (3, 100), (3, 100)]
    assert len(server.tasks) == 6 * 3 and best.solution.startswith(kernel(100.0))
    notes = server.tasks[-1].partition("Earlier episodes")[2]
    assert re.search(
        r"200 .s, 3.88× over eager PyTorch \(the starting kernel\) \| Tiles for 200", notes
    )
    assert "incorrect: It is off by one. | Skip the mask." in notes
    logs = dict(RunFolder(tmp_path / "run").episodes())
    assert logs["sum.r3s2"].started.parent == "sum.r2s1"
    assert logs["sum.r3s2"].started.label == "chat/a, round 3"
    (page,) = (tmp_path / "run" / "report").glob("problems/*.html")
    shown = page.read_text()
    assert shown.count("led to the best") == 2
    assert "speedup against tokens" in shown and "speedup against time" in shown
    assert "not whole" not in (tmp_path / "run" / "report" / "index.html").read_text()


def test_notes_keep_a_speedup_hidden_and_a_failed_briefing_is_tried_once(server, tmp_path):
    judge = PaperJudge()
    search(server, tmp_path, judge=judge, plan={"hide_speedup": True}, samples=2, rounds=2)

    assert "- 400 " in server.tasks[-1] and "1.94" not in server.tasks[-1]
    assert judge.others == ["describe"] and "Measured" not in server.tasks[-1]


@pytest.mark.parametrize(
    ("gain", "floor_us", "expected"),
    [(2, 195, [400, 200]), (1.005, 1, [400, 400 / 1.005]), (0.5, 1, [400, 800])],
    ids=["near the floor", "within the noise", "slower"],
)
def test_it_stops_early(server, tmp_path, gain, floor_us, expected):
    server.gain = gain
    endings = search(server, tmp_path, judge=PaperJudge(floor_us), rounds=5)

    assert times_us(endings) == expected and times_us(winners(endings)) == [min(expected)]


@pytest.mark.parametrize(
    "cap", [{"max_total_tokens": 5 * TOKENS}, {"max_total_cost_usd": 4.5 * TOKENS}]
)
def test_a_cap_stops_the_whole_run_and_a_higher_one_lets_it_go_on(server, tmp_path, cap):
    plan = {"prices": "input=1e6,output=1e6"}
    for _ in range(2):
        endings = search(server, tmp_path, plan=plan, rounds=3, **cap)
        assert [end.ending for end in endings.values()] == ["submitted", "interrupted"]
        assert times_us(endings) == [400, 200] and len(server.tasks) == 5

    assert times_us(search(server, tmp_path, plan=plan, rounds=3)) == [400, 200, 100]
    assert len(server.tasks) == 9


def test_a_cap_on_cost_needs_prices(server, tmp_path):
    with pytest.raises(UsageError, match="needs the prices"):
        search(server, tmp_path, max_total_cost_usd=1)


def test_one_problems_rounds_do_not_wait_for_another_problem(server, tmp_path):
    went_on, waits = threading.Event(), []

    def hold(task, turn):
        if "sum1" in task and "Earlier episodes" in task:
            went_on.set()
        elif "sum0" in task:
            waits.append(went_on.wait(30))

    server.before_reply = hold
    assert times_us(search(server, tmp_path, count=2, rounds=2)) == [400, 200] * 2 and all(waits)


def test_changed_terms_are_refused_by_name_once_there_is_work(server, tmp_path):
    server.before_reply = lambda task, turn: Status(404)
    with pytest.raises(UsageError):
        search(server, tmp_path, plan={"model": "chat/misspelt"})
    server.before_reply = lambda task, turn: None
    search(server, tmp_path)

    for name, value in {
        "model": "chat/b",
        "tools": "popcorn",
        "precision": "bf16",
        "timeout": 5,
        "top_p": 0.5,
        "extra_body": {"top_k": 1},
        "hide_speedup": True,
        "start_from": kernel(9),
    }.items():
        with pytest.raises(UsageError, match=f"^{name} (was|has changed)"):
            search(server, tmp_path, plan={name: value})
    with pytest.raises(UsageError, match=r"^samples was 1 and is now 2"):
        search(server, tmp_path, samples=2)
    assert len(search(server, tmp_path, count=2, plan={"max_retries": 1})) == 2


def test_a_new_strategy_is_one_row(server, tmp_path, monkeypatch):
    def chain(search, logs):
        return Next([Step(len(logs) + 1, 1, logs[0].best if logs else None)][: 3 - len(logs)])

    monkeypatch.setitem(STRATEGIES, "chain", chain)
    assert times_us(search(server, tmp_path, strategy="chain")) == [400, 200, 200]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_search_killed_at_random_moments_asks_for_no_logged_reply_twice(server, tmp_path):
    chance, options = random.Random(23), {"count": 2, "samples": 2, "rounds": 3}
    search(server, tmp_path / "warm")  # so that each fork has little left to import
    folder, kills = RunFolder(tmp_path / "run"), 0

    def replies():
        logs = folder.episodes()
        return [
            (id_, e.turn, e.at)
            for id_, log in logs
            for e in log.events
            if isinstance(e, ModelReplied)
        ]

    for _ in range(8):
        before, due = replies(), len(server.tasks) + chance.randint(1, 5)
        reached = threading.Event()
        server.before_reply = lambda *_, due=due, reached=reached: (
            reached.set() if len(server.tasks) >= due else None
        )
        child = multiprocessing.get_context("fork").Process(
            target=search, args=(server, folder.path), kwargs=options
        )
        child.start()
        while child.is_alive() and not reached.wait(0.05):
            pass
        child.join(chance.uniform(0, 0.02))
        if child.is_alive():
            os.kill(child.pid, signal.SIGKILL)
            kills += 1
        child.join(30)
        assert set(before) <= set(replies())

    with Improver() as last:  # it hears no late request of a killed process
        logged = len(replies())
        endings = search(last, folder.path, **options)

    assert kills >= 3 and logged > 0 and len(last.tasks) == 12 * 3 - logged
    assert times_us(endings) == [400, 400, 200, 200, 100, 100] * 2
    assert sorted(reply[:2] for reply in replies()) == [
        (id_, n) for id_ in sorted(endings) for n in (1, 2, 3)
    ]


def test_a_stored_search_goes_on_where_its_cap_stopped_it(server, tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "search_v1", tmp_path / "run")

    assert times_us(search(server, stored, rounds=3)) == [400, 200, 100]
    assert len(server.tasks) == 1 + 3
