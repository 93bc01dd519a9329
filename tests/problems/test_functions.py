"""A problem that is a function: how it is found, read, linted and captured."""

import collections
import dataclasses
import runpy
import sys

import pytest
import torch

from kettle.agent.code_block import find_solution
from kettle.authoring.new import calls_from, write_captured
from kettle.backends.table import BACKENDS
from kettle.common.errors import UsageError
from kettle.problems.arguments import problem_from
from kettle.problems.catalog import find_problem, find_problems
from kettle.problems.source import clean_solution
from kettle.problems.workloads import named_workloads
from kettle.tools.static_check import check
from kettle.wire.tree import flatten, unflatten

PROBLEM = "def run(a, b):\n    return (a - b) ** 2\ndef get_inputs():\n    return [x, y]\n"
Pair = collections.namedtuple("Pair", "left right")
TABLE = torch.arange(4.0)


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    x: torch.Tensor
    pair: Pair


def run(batch, *, gain):
    return batch.x * batch.pair.left * gain


@pytest.mark.parametrize(
    ("more", "form"),
    [
        ("", "function"),
        ("# Not a Model.\n", "function"),
        ("class Model: ...\n", "kernelbench"),
        ("from mine import (\n    Net as Model,\n)\n", "kernelbench"),
    ],
)
def test_run_is_the_problem_only_where_there_is_no_model(more, form):
    assert problem_from(more + PROBLEM).format == form


def test_a_folder_lists_its_functions_but_not_their_solutions(tmp_path):
    (tmp_path / "gap.py").write_text(PROBLEM)
    (tmp_path / "fast.py").write_text(BACKENDS["cpp"].function_example)
    assert [(p.name, p.format) for p in find_problems(str(tmp_path))] == [("gap", "function")]


def test_a_reply_is_searched_for_run():
    reply = f"```python\ndef run(a): ...\n```\nUse it so:\n```python\n{'print(run(1))' * 9}\n```"
    assert find_solution(reply, "run") == "def run(a): ...\n"
    assert clean_solution(reply).strip() == "def run(a): ..."


@pytest.mark.parametrize(
    ("old", "new", "codes"),
    [
        ("", "", []),
        ("def run(", "def go(", ["no_model"]),
        ("run(a, b)", "run(a, b, c)", ["wrong_signature"]),
        ("run(a, b):\n", "run(a, b):\n    a.sub_(b)\n", ["input_modified"]),
    ],
)
def test_lint_reads_a_function(old, new, codes):
    for backend in BACKENDS.values():
        solution = backend.function_example.replace(old, new)
        assert [each.code for each in check(solution, PROBLEM, entry_name="run")] == codes


def test_a_struct_crosses_with_its_class_or_else_with_its_fields(monkeypatch):
    values = flatten([Batch(TABLE, Pair(2, None))])
    assert unflatten(values) == [Batch(TABLE, Pair(2, None))]
    monkeypatch.delitem(sys.modules, __name__)
    (batch,) = unflatten(values)
    assert not isinstance(batch, Batch) and dataclasses.is_dataclass(batch)
    assert batch.x is TABLE and batch.pair.left == 2 and batch.pair == (2, None)


def captured(folder, function, examples):
    write_captured(folder / "p.py", function, calls_from((), None, examples), (), ())
    return runpy.run_path(str(folder / "p.py"))


def test_example_calls_become_sizes(tmp_path):
    shapes = [(3, 5), (7,)]
    calls = [{"batch": Batch(torch.randn(s), Pair(TABLE[2], 1)), "gain": 3} for s in shapes]
    problem = captured(tmp_path, run, calls)
    sizes = named_workloads(find_problem(str(tmp_path / "p.py")))
    assert list(sizes) == ["example1", "example2"]
    for size, shape in zip(sizes, shapes, strict=True):
        problem["get_inputs"].__globals__.update(problem["SIZES"][size])
        batch, gain = problem["get_inputs"]()
        assert batch.x.shape == shape
        torch.testing.assert_close(problem["run"](batch, gain), batch.x * 6)


def test_a_lambda_is_captured_with_its_closure_and_no_saved_file(tmp_path):
    gain = 2.5
    problem = captured(tmp_path, lambda x: x * gain, [(torch.randn(9),)])
    assert problem["run"](2) == 5
    assert [path.name for path in tmp_path.iterdir()] == ["p.py"]


@pytest.mark.parametrize(
    ("function", "examples", "says"),
    [
        (lambda x: x * TABLE, [(1,)], "reads TABLE"),
        (lambda x: run(x, gain=1), [(1,)], "named run"),
        (lambda x, y=1: x, [(1,), (1, 2)], "same arguments"),
        (lambda x: x, [], "list of calls"),
    ],
)
def test_what_cannot_be_captured_is_named(tmp_path, function, examples, says):
    with pytest.raises(UsageError, match=says):
        captured(tmp_path, function, examples)
