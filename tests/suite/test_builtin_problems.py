"""What every built-in problem keeps to, and whether its inputs exercise what it claims."""

import ast
import asyncio
import math

import pytest
import torch
from support.shipped import problem_file

from kettle.problems.catalog import builtin_problems, find_problem, find_problems
from kettle.problems.workloads import named_workloads
from kettle.records.job import Job, Settings

each = pytest.mark.parametrize("name", [problem.name for problem in builtin_problems()])
sizes = pytest.mark.parametrize("size", ["small", "awkward"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def call(name, size=None):
    file = problem_file(name, size)
    model, inputs = file.Model(*file.get_init_inputs()), file.get_inputs()
    return model, inputs, model(*inputs)


def test_the_suites_are_whole():
    counts = {suite: len(find_problems(suite)) for suite in ("collectives", "distributed", "core")}
    assert counts == {"collectives": 10, "distributed": 6, "core": 20}
    assert {problem.level for problem in find_problems("core")} == {1, 2, 3}


@each
def test_it_states_its_maths_and_has_three_sizes(name):
    problem, file = find_problem(name), problem_file(name)
    assert " = " in ast.get_docstring(ast.parse(problem.source))
    assert list(named_workloads(problem)) == ["small", "awkward", "large"]
    assert file.SIZES["small"] == {key: getattr(file, key) for key in file.SIZES["large"]}
    assert file.SIZES["awkward"].keys() == file.SIZES["large"].keys()
    assert all(value % 2 for value in file.SIZES["awkward"].values())


@each
def test_large_is_far_from_the_launch_floor_and_its_shapes_fit(name):
    with torch.device("meta"):
        _, inputs, _ = call(name, "large")
    assert 2**24 <= sum(x.nbytes for x in inputs) <= 2**30 + 64


@each
def test_shapes_vary_and_the_reference_takes_them_all(name):
    file, shapes = problem_file(name), set()
    model = file.Model(*file.get_init_inputs())
    for seed in range(30):
        file.popcorn_pri.begin_draw(seed, nominal=False)
        inputs = file.get_inputs()
        outputs = model(*inputs)
        shapes.add(inputs[0].shape)
        if hasattr(file, "least_bytes"):
            outputs = outputs if isinstance(outputs, tuple) else [outputs]
            everything = sum(x.nbytes for x in (*inputs, *outputs, *model.parameters()))
            assert outputs[0].nbytes < file.least_bytes(inputs) <= everything
    assert len(shapes) >= 3


@each
def test_it_passes_the_check_with_no_flag(executor, name):
    job = Job(task="check_problem", problem=find_problem(name), settings=Settings(sizes=["small"]))
    checked = asyncio.run(executor.submit(job))
    assert checked.failure is None
    assert set(checked.flags) <= {"single_rank"}


def test_the_masked_sum_is_what_its_docstring_says():
    x = torch.tensor([[1, 2, math.nan], [10, math.inf, math.nan]])
    model = problem_file("collectives/masked_sum").Model()
    assert model(x, torch.tensor([2, 1])).tolist() == [11, 2, 0]


def test_shards_change_places_but_not_the_work():
    get_inputs = problem_file("collectives/masked_sum").get_inputs
    orders = {tuple(get_inputs()[1].tolist()) for _ in range(20)}
    assert len(orders) > 5
    assert {tuple(sorted(order)) for order in orders} == {(8, 10, 12, 18)}


def test_receivers_change_but_not_the_work():
    file = problem_file("collectives/masked_broadcast")
    draws = [file.get_inputs() for _ in range(40)]
    masks = torch.stack([receives for _, receives in draws])
    assert masks.any(dim=0).all() and not masks.all(dim=0).any()
    assert {file.least_bytes(draw) for draw in draws} == {(2 + 4) * 96 * 4 + 4}


def test_the_all_to_all_is_the_permutation_of_its_docstring_and_no_view():
    _, (x,), out = call("collectives/all_to_all")
    assert torch.equal(out, torch.cat(x.unbind(), dim=1))
    assert out.data_ptr() != x.data_ptr()


@sizes
def test_argmax_meets_real_ties_and_every_rank_wins(size):
    _, (x,), out = call("collectives/argmax", size)
    assert out.tolist() == [column.index(max(column)) for column in x.T.tolist()]
    assert out.unique().tolist() == list(range(len(x)))
    last = len(x) - 1 - x.flip(0).argmax(dim=0)
    assert 0.5 < (last != out).float().mean() < 0.95


@sizes
def test_every_bit_of_every_rank_decides_some_count(size):
    model, (x,), out = call("collectives/or_popcount", size)
    bits = (x[..., None] >> torch.arange(32)) & 1
    assert torch.equal(out, bits.any(dim=0).sum(dim=-1).int())
    alone = bits.bool() & (bits.sum(dim=0) == 1)
    assert alone.any(dim=1).all()
    assert {0, 32} < set(out.tolist())
    assert model(torch.tensor([[-(2**31), -1, -2]], dtype=torch.int32)).tolist() == [1, 32, 31]


@sizes
def test_the_scan_is_the_recurrence_and_its_first_step_reaches_the_last(size):
    model, (x, gates), out = call("core/linear_scan", size)
    h = torch.zeros_like(x[:, 0])
    for step in range(x.shape[1]):
        h = gates[:, step].sigmoid() * h + x[:, step]
        torch.testing.assert_close(out[:, step], h, rtol=1e-4, atol=1e-4)
    x[:, 0] += 1
    assert (model(x, gates) - out)[:, -1].max() > 0.5


@sizes
def test_the_sparse_matrix_has_empty_rows_long_rows_and_repeats(size):
    _, (row_starts, columns, values, dense), out = call("core/csr_spmm", size)
    lengths = row_starts.diff()
    assert lengths.min() == 0 and lengths.max() > 4 * lengths.float().mean()
    rows = [slice(*row_starts[row : row + 2]) for row in range(len(lengths))]
    assert any(len(columns[row].unique()) < len(columns[row]) for row in rows)
    torch.testing.assert_close(out, torch.stack([values[r] @ dense[columns[r]] for r in rows]))


@sizes
def test_dispatch_orders_by_expert_and_then_by_token(size):
    model, (x, choices), (packed, counts) = call("core/moe_dispatch", size)
    groups = [x[(choices == expert).any(dim=1)] for expert in range(model.experts)]
    assert torch.equal(packed, torch.cat(groups))
    assert counts.tolist() == [len(group) for group in groups]
    assert counts.max() > 3 * counts.min()


@sizes
def test_cross_entropy_meets_padding(size):
    _, (_, targets), out = call("core/cross_entropy", size)
    assert (targets == -100).any()
    assert torch.equal(out == 0, targets == -100)


def test_the_rotary_tables_turn_without_stretching():
    _, (x, _, _), out = call("core/rotary_embedding")
    torch.testing.assert_close(torch.hypot(*out.chunk(2, -1)), torch.hypot(*x.chunk(2, -1)))
    assert (out - x).abs().mean() > 0.5


@pytest.mark.parametrize("name", ["core/causal_attention", "core/transformer_block"])
def test_a_token_reaches_those_after_it_and_none_before(name):
    model, inputs, out = call(name)
    inputs[-1][..., 5, :] += 1
    moved = (model(*inputs) - out).abs().amax(dim=-1).flatten(0, -2).amax(dim=0) > 1e-5
    assert moved.tolist() == [token >= 5 for token in range(len(moved))]
