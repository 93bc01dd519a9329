import shutil
from pathlib import Path

import pytest
from support.episodes import FIXED, PROBLEM, UNFINISHED, WRONG, FlakyExecutor
from support.model_server import Status
from support.model_wire import call
from support.sweeps import REFUSE, SweepServer, endings, in_turn, write_problems, write_sweep

from kettle.common.errors import UsageError
from kettle.records.job import Problem
from kettle.runs.events_file import read_events
from kettle.runs.folder import RunFolder
from kettle.sweep.solution_files import match_solutions

FIXTURES = Path(__file__).parents[1] / "fixtures"


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_is_graded_again_beside_its_originals(kettle, tmp_path):
    steps = {1: call("submit_kernel", FIXED), 2: REFUSE, 3: Status(400)}
    run, out = tmp_path / "run", tmp_path / "half"
    with SweepServer(lambda model, problem, turn: steps[problem]) as server:
        settings = {"timing": False, "precision": "tf32", "seed": 5}
        config = write_sweep(tmp_path, [server.entry("a", name="mine")], 3, settings=settings)
        assert kettle("sweep", config, "--json", status=3).json["outcomes"]["correct"] == 1
    before = files_of(run)

    done = kettle("regrade", run, "--out", out, "--precision", "fp16", "--json")

    # The kernel reads floats only. The episode with no kernel still counts against the model.
    assert done.json["outcomes"] == {"runtime_error": 1, "gave_up": 1}
    assert "Left out, as they are not finished: 1" in done.err
    assert files_of(run) == before
    started = read_events(log := RunFolder(out).logs()[0])[0]
    assert (started.label, started.regraded_from) == ("mine", f"run/{log.parent.name}")
    assert (started.settings.precision, started.settings.seed) == ("fp16", 5)
    assert log.with_name("solution.py").read_text() == FIXED
    assert "mine" in Path(done.json["report"]).read_text()
    assert "mine" in kettle("scores", out).out
    refused = kettle("regrade", run, "--out", out, "--precision", "fp32", status=2)
    assert "graded with another settings.precision" in refused.err
    assert "leaves the originals" in kettle("regrade", run, "--out", run, status=2).err
    assert "is not a regrade" in kettle("regrade", out, "--out", run, status=2).err
    assert "has no size 'xl'" in kettle("regrade", run, "--out", out, "--size", "xl", status=2).err
    assert files_of(run) == before


def test_a_folder_of_solutions_is_graded_and_resumes(kettle, pool, tmp_path):
    write_problems(tmp_path / "problems", 3)
    (tmp_path / "theirs").mkdir()
    for name, text in {
        "level_1_problem_1_sample_0_kernel.py": f"Here it is:\n```python\n{FIXED}```\n",
        "level_1_problem_1_sample_4_kernel.py": WRONG,
        "2_Sum.py": UNFINISHED,
        "2_Sum.cuda.py": "import torch.utils.cpp_extension\nCODE = '__global__ void k() {}'",
        "notes.py": "",
    }.items():
        (tmp_path / "theirs" / name).write_text(text)
    arguments = ["regrade", tmp_path / "theirs", "--problems", tmp_path / "problems"]
    arguments += ["--out", tmp_path / "out", "--no-timing", "--json"]
    real, pool.executor = pool.executor, FlakyExecutor(pool.executor, 99)
    assert kettle(*arguments, status=3).json["outcomes"] == {"machine_error": 3}
    pool.executor = real

    done = kettle(*arguments)

    assert done.json["outcomes"] == {"correct": 1, "incorrect": 1, "compile_error": 1}
    assert "notes.py" in done.err and "3_Sum" in done.err and "cuda solutions do not" in done.err
    (row,) = kettle("scores", tmp_path / "out", "--json").json["scores"]
    assert [row[f"left_out_{why}"] for why in ("backend", "no_file", "no_problem")] == [1, 1, 1]
    assert row["not_started"] == 0
    starts = [read_events(log)[0] for log in RunFolder(tmp_path / "out").logs()]
    assert [(s.problem.number, s.sample) for s in starts] == [(2, 1), (1, 1), (1, 5)]
    assert {(s.model, s.label) for s in starts} == {("files", "theirs")}
    assert not any(start.backend_required for start in starts)
    graded = endings(tmp_path / "out")
    assert kettle(*arguments).json == done.json and endings(tmp_path / "out") == graded
    (tmp_path / "theirs" / "2_Sum.py").write_text(FIXED)
    assert "graded with another solution" in kettle(*arguments, status=2).err
    assert "--problems" in kettle("regrade", tmp_path / "theirs", status=2).err


def test_a_broken_file_counts_against_the_backend_of_the_others(kettle, tmp_path):
    pytest.importorskip("triton")
    write_problems(tmp_path / "problems", 2)
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "1_Sum.py").write_text("import triton\n")
    (tmp_path / "theirs" / "2_Sum.py").write_text(f"import triton\n{UNFINISHED}")
    out = tmp_path / "out"
    kettle("regrade", tmp_path / "theirs", "--problems", tmp_path / "problems", "--out", out)

    (row,) = kettle("scores", out, "--json").json["scores"]
    assert row["backend"] == "triton"


def test_triton_solutions_wait_until_triton_is_installed(kettle, pool, tmp_path):
    async def describe(kind):
        return (await pool.executor.machine()).model_copy(update={"versions": {}})

    pool.describe = describe
    write_problems(tmp_path / "problems", 1)
    (tmp_path / "1_Sum.py").write_text("import triton\n")
    arguments = ["--problems", tmp_path / "problems", "--out", tmp_path / "out"]
    assert "needs Triton" in kettle("regrade", tmp_path, *arguments, status=2).err
    assert not (tmp_path / "out").exists()


def test_an_episode_with_no_kernel_moves_to_the_new_devices_scores(kettle, pool, tmp_path):
    with SweepServer(in_turn(call("run_correctness", FIXED))) as server:
        kettle("sweep", write_sweep(tmp_path, [server.entry("a")], 1, f"{PROBLEM.source}\nbroken"))
    pool.rename = "Another CPU"
    kettle("regrade", tmp_path / "run", "--out", tmp_path / "out")

    (row,) = kettle("scores", tmp_path / "out", "--json").json["scores"]
    assert (row["device"], row["apart_problem"]) == ("Another CPU", 1)


def test_a_stored_regrade_opens(kettle, pool, tmp_path):
    out = shutil.copytree(FIXTURES / "regrade_v1", tmp_path / "out")
    before = endings(out)
    pool.rename = read_events(RunFolder(out).logs()[0])[0].machine.device.name
    done = kettle("regrade", FIXTURES / "sweep_v1" / "run", "--out", out, "--json")
    assert done.json["outcomes"] == {"correct": 1} and endings(out) == before


def test_namesakes_are_told_apart_by_folder_or_refused(tmp_path):
    problems = [
        Problem(name=f"level1/{variant}/1_Sum", source=PROBLEM.source, level=1, number=1)
        for variant in ("original", "popcorn")
    ]
    (tmp_path / "popcorn").mkdir()
    (tmp_path / "popcorn" / "1_Sum.v2.py").touch()
    assert list(match_solutions(tmp_path, problems).values()) == problems[1:]
    (tmp_path / "level_1_problem_1_sample_0_kernel.py").touch()
    with pytest.raises(UsageError, match="fits both level1/original/1_Sum and level1/popcorn"):
        match_solutions(tmp_path, problems)
