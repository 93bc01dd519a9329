"""Other benchmarks' pass rules, scores and ways of drawing inputs."""

import math
from types import SimpleNamespace

import pytest
import torch
from support import benchmarks

from kettle.judge.correctness.format_rule import compare
from kettle.problems.catalog import find_problem
from kettle.problems.formats.sol import Argument, Case, Definition
from kettle.problems.formats.table import FORMATS
from kettle.records.formats import PassRule
from kettle.worker.formats.sol_inputs import Inputs

INF = math.inf


@pytest.mark.parametrize(
    ("rule", "expected", "actual", "passes"),
    [
        ({}, [1.0], [1.019], True),
        ({}, [1.0], [1.021], False),
        ({"either": True}, [1.0], [1.019], False),
        ({"either": True}, [0.0, 100.0], [0.009, 100.9], True),
        ({"matched_ratio": 0.99}, [1.0] * 100, [1.0] * 99 + [9.0], True),
        ({"matched_ratio": 0.99}, [1.0] * 100, [1.0] * 98 + [9.0] * 2, False),
        ({"matched_ratio": 0.99, "error_cap": 5}, [1.0] * 100, [1.0] * 99 + [9.0], False),
        ({}, [-INF, 1.0], [-INF, 1.0], False),
        ({"allow_negative_inf": True}, [-INF, 1.0], [-INF, 1.0], True),
        ({"allow_negative_inf": True}, [-INF], [0.0], False),
        ({}, [0.001], [0.0], True),
        ({"refuses_zeros": True}, [0.001], [0.0], False),
        ({"rtol": 0.5}, [1.0], [1.9], False),
        ({"rtol": 0.5, "size_of": "solution"}, [1.0], [1.9], True),
        ({"by_dtype": {"int64": (0, 0)}}, [2**40], [2**40 + 1], False),
        ({}, [], [], True),
    ],
)
def test_a_pass_rule(rule, expected, actual, passes):
    assert compare(PassRule(**rule), torch.tensor(expected), torch.tensor(actual)).passed == passes


def timed(time_us):
    return SimpleNamespace(solution=SimpleNamespace(mean_us=time_us, median_us=time_us))


def test_scores_follow_the_files(tmp_path):
    benchmarks.write(tmp_path, benchmarks.GPU_MODE | benchmarks.KERNELBENCH_COM)

    def score(folder):
        problem = find_problem(str(tmp_path / folder))
        return FORMATS[problem.format].score(problem, {"1": timed(2), "2": timed(8)}).value

    assert score("gap_py") == pytest.approx(4)
    assert score("01_gap") == pytest.approx(math.sqrt(288 / 2 * 384 / 8) / 2039e3)
    task = tmp_path / "gap_py/task.yml"
    task.write_bytes(task.read_bytes().replace(b"ranking_by", b"#"))
    assert score("gap_py") == 8


def drawn(name, dtype="float32", description=None, by_name=True):
    argument = Argument(shape=("64", "64"), dtype=dtype, description=description)
    definition = Definition(
        name="d", axes={}, inputs={name: argument}, outputs={"out": argument}, reference=""
    )
    inputs = Inputs(definition, Case(axes={}), None, {}, torch.device("cpu"), by_name=by_name)
    torch.manual_seed(0)
    return inputs.draw()[0], bool(inputs.fixed)


@pytest.mark.parametrize(
    ("name", "description", "holds", "fixed"),
    [
        ("x", None, lambda t: 0.9 < t.std() < 1.1, False),
        ("norm2_weight", None, lambda t: 0.95 < t.mean() < 1.05 and t.std() > 0.1, False),
        ("gate_proj2", None, lambda t: 0.11 < t.std() < 0.14, False),
        ("m", "Causal attention mask", lambda t: not t.tril().any() and t[0, 1] < -1e38, True),
        ("pad_mask", "0 or 1", lambda t: t.unique().tolist() == [0, 1], True),
        ("rope_cos", None, lambda t: t.abs().max() <= 1 and t.mean() > 0.5, True),
        ("ln_rstd1", None, lambda t: t.min() >= 0.1, True),
        ("A_cumsum", None, lambda t: (t.diff() <= 0).all(), True),
        ("g", None, lambda t: -5 <= t.min() < t.max() <= 0, True),
        ("routing_weights", None, lambda t: t.sum(-1).allclose(torch.ones(64)), True),
    ],
)
def test_sol_draws_by_name_and_flashinfer_does_not(name, description, holds, fixed):
    tensor, is_fixed = drawn(name, description=description)
    assert holds(tensor) and is_fixed == fixed
    assert torch.equal(drawn(name, description=description, by_name=False)[0], drawn("x")[0])


def test_narrow_types_are_drawn_in_their_own_ranges():
    assert drawn("g", "float8_e4m3fn")[0].float().abs().max() == 2
    assert drawn("g", "int8")[0].min() == -128 and drawn("g", "int32")[0].max() == 1023
    packed = drawn("g", "float4_e2m1")[0].view(torch.uint8).long()
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([sizes, -sizes])[torch.stack([packed % 16, packed // 16], -1).flatten(1)]
    assert (values - drawn("x")[0]).abs().max() <= 1 and 0.9 < values.std() < 1.1
