"""Flips, one-sided rounding and small rows, without a judge."""

import pytest
import torch

from kettle.judge.correctness.compare import Expected, min_tolerances
from kettle.judge.correctness.rounding import find_bias
from kettle.judge.correctness.small_rows import SmallRows

FP32, FP8 = (min_tolerances([name], "fp32") for name in ("float32", "float8_e4m3fn"))
KEPT_BITS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def truncated(values, dtype):
    return (values.view(torch.int32) & -(2 ** (23 - KEPT_BITS[dtype]))).view(torch.float32)


def test_a_flip_forgives_its_own_element_only():
    truth = noise(1000)
    reference, spoilt = truth.clone(), truth.clone()
    reference[7] += 1
    spoilt[8] += 0.01
    expected = Expected(reference, truth.double(), FP32, jumps=True)
    assert expected.bounds == FP32
    verdicts = [expected.accepts(expected.measure(each)) for each in (truth, reference, spoilt)]
    assert verdicts == [True, True, False]
    assert [expected.count_unjudged(each) for each in (truth, reference)] == [0, 1]


def test_a_reference_that_is_rough_everywhere_has_no_flips():
    truth = noise(10_000)
    expected = Expected(truth + 0.01 * noise(10_000, seed=1), truth.double(), FP32, jumps=True)
    assert expected.accepts(expected.measure(truth + 0.02 * noise(10_000, seed=2)))


@pytest.mark.parametrize("dtype", KEPT_BITS)
@pytest.mark.parametrize("seed", range(5))
def test_truncating_is_told_from_rounding_a_rough_value(dtype, seed):
    truth = noise(512, seed=seed) * 50
    expected = Expected(truth.to(dtype), truth.double(), FP8)
    rough = truth * (1.005 + 0.01 * noise(512, seed=seed + 9))
    assert find_bias(expected, rough.to(dtype)) is None
    assert "towards zero" in find_bias(expected, truncated(truth, dtype).to(dtype))


def test_truncating_shows_in_a_cache_of_which_little_is_written():
    dtype = torch.float8_e4m3fn
    truth = (noise(200, 256) * 50).to(dtype).float()
    truth[3] = noise(256, seed=1) * 50
    expected = Expected(truth.to(dtype), truth.double(), FP8)
    assert "towards zero" in find_bias(expected, truncated(truth, dtype).to(dtype))


def test_truncating_shows_behind_a_product():
    dtype, (a, b) = torch.float8_e4m3fn, noise(2, 48, 48)
    expected = Expected(a.to(dtype).float() @ b, a.double() @ b.double(), FP8)
    assert find_bias(expected, a @ b) is None
    assert "towards zero" in find_bias(expected, truncated(a, dtype) @ b)


@pytest.mark.parametrize(
    ("shape", "dtype", "judged"),
    [
        ((8, 9), torch.float32, True),
        ((8, 3, 3), torch.float32, True),
        ((8, 16), torch.complex64, True),
        ((8, 16), torch.bfloat16, True),
        ((8, 8), torch.float32, False),
    ],
)
def test_a_small_row_is_judged_unless_it_is_very_short(shape, dtype, judged):
    truth = noise(*shape).to(dtype)
    truth[5] *= 1e-6
    wide = truth.to(torch.complex128 if truth.is_complex() else torch.float64)
    rows, zeroed = SmallRows(Expected(truth, wide, FP32)), truth.clone()
    zeroed[5] = 0
    assert rows.find_wrong(truth) is None
    assert ("At [5, " in (rows.find_wrong(zeroed) or "")) == judged


@pytest.mark.parametrize(
    ("growth", "sensitivity", "judged"), [(1e5, 1e-6, True), (1, 1e-6, False), (1e5, 1, False)]
)
def test_a_small_row_must_grow_with_its_inputs_and_be_well_conditioned(growth, sensitivity, judged):
    def with_row(values, factor):
        return values * torch.ones(8, 1).index_fill(0, torch.tensor([5]), factor)

    truth = with_row(noise(8, 16), 1e-6)
    rows = SmallRows(Expected(truth, truth.double(), FP32))
    moved = with_row(torch.full((8, 16), 1e-6), sensitivity)
    rows.keep_those_with_small_inputs(with_row(truth, growth), moved)
    assert bool(rows.find_wrong(with_row(truth, 0))) == judged
