"""A format is one file and one row: a copy of the package gets those, and nothing else."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import kettle
from kettle.records.job import Problem

FORMAT = """
from kettle.problems.formats.format import Format, Parts, ProblemFile, files_in
from kettle.records.job import Problem, Workload

def find(place):
    paths = files_in(place, ".task") if place.is_dir() else [place]
    return [ProblemFile("tiny", path, path.stem) for path in paths if path.suffix == ".task"]

TINY = Format(
    name="tiny",
    find=find,
    read=lambda file: Problem(name=file.name, source=file.path.read_text(), format="tiny"),
    workloads=lambda p: {n: Workload(name=n, source=p.source, sizes_key=n) for n in ("7", "64")},
    definitions=("Task", "data"),
    parts=lambda module, key: Parts(module.Task, list, lambda: [module.data(int(key or 1))]),
    entry_name="Answer",
)
"""
TASK = """
import torch

class Task(torch.nn.Module):
    def forward(self, x):
        return x * 2

def data(n):
    return torch.randn(n)
"""
USE = """
import json, kettle
from kettle.problems.catalog import find_problems
from kettle.problems.workloads import named_workloads

listed = {problem.name: list(named_workloads(problem)) for problem in find_problems("tasks")}
task = open("tasks/double.task").read()
answer = task.replace("Task", "Answer")
reply = f"Here:\\n```\\n{answer}```\\n```\\n{task}#\\n#\\n```"
solutions = task, answer.replace("x * 2", "x[:3]"), reply
results = [kettle.evaluate("tasks/double.task", s, device="cpu", size="7") for s in solutions]
print(json.dumps([listed, *(result.failure.model_dump() for result in results)]))
"""


def test_a_second_format_is_listed_and_graded(tmp_path, cache_dir):
    package = shutil.copytree(Path(kettle.__file__).parent, tmp_path / "src" / "kettle")
    (package / "problems/formats/tiny.py").write_text(FORMAT)
    with (package / "problems/formats/table.py").open("a") as table:
        table.write("from kettle.problems.formats.tiny import TINY\nFORMATS['tiny'] = TINY\n")
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/double.task").write_text(TASK)

    done = subprocess.run(
        [sys.executable, "-c", USE],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(package.parent)},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )

    assert done.returncode == 0, done.stderr
    listed, misnamed, short, in_pytorch = json.loads(done.stdout)
    assert listed == {"double": ["7", "64"]}
    assert "does not define `Answer`" in misnamed["message"]
    assert short["verdict"] == "incorrect" and "7" in short["message"], short
    assert in_pytorch["reason"] == "no_own_code"


def test_a_problem_stored_without_a_format_is_kernelbenchs():
    assert Problem.model_validate_json('{"name": "p", "source": ""}').format == "kernelbench"
