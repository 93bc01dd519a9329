import math

import pytest
import torch

from kettle.judge.correctness.compare import Expected, min_tolerances
from kettle.judge.correctness.diagnosis import diagnose

FP32 = min_tolerances(["float32"], "fp32")


def expect(truth, reference=None):
    return Expected(truth.float() if reference is None else reference, truth.double().clone(), FP32)


def passes(expected, actual, sensitivity=None):
    return expected.accepts(expected.measure(actual, sensitivity))


def noise(*shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def test_both_errors_follow_their_definitions():
    errors = expect(torch.tensor([3.0, -4.0])).measure(torch.tensor([3.5, -4.0]))
    scale = math.sqrt(12.5)
    assert errors.rms == pytest.approx(math.sqrt(0.125) / scale)
    assert errors.worst == pytest.approx(0.5 / (3 + scale))
    assert (errors.max_abs, errors.mean_abs) == (0.5, 0.25)


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_the_size_of_the_values_makes_no_difference(size):
    truth = noise(1000) * size
    assert passes(expect(truth), (truth * (1 + 5e-5)).float())
    assert not passes(expect(truth), (truth * (1 + 2e-4)).float())


def test_one_wrong_element_in_the_last_of_many_chunks_fails():
    truth = noise(3 * 2**18 + 5)
    actual = truth.float()
    actual[-1] += 0.01
    assert not passes(expect(truth), actual)


def test_the_bound_is_four_times_a_rough_references_error():
    truth = noise(1000)
    expected = expect(truth, (truth * 1.01).float())
    assert passes(expected, (truth * 1.039).float())
    assert not passes(expected, (truth * 1.041).float())


def test_zeros_must_be_zeros():
    assert passes(expect(torch.zeros(5)), torch.zeros(5))
    assert not passes(expect(torch.zeros(5)), torch.full((5,), 1e-30))


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_special_values_must_match(special):
    truth = torch.tensor([1.0, special])
    assert passes(expect(truth), truth)
    for other in {0.0, math.inf, -math.inf} - {special}:
        assert not passes(expect(truth), torch.tensor([1.0, other]))
    assert not passes(expect(torch.ones(2)), truth)


def test_where_the_reference_overflows_so_must_the_solution():
    expected = expect(torch.tensor([1.0, 1e60], dtype=torch.float64))
    assert passes(expected, torch.tensor([1.0, math.inf]))
    assert not passes(expected, torch.tensor([1.1, math.inf]))


def test_additive_masks_do_not_widen_the_bound():
    truth = noise(1000)
    truth[::2] -= 1e9
    actual = truth.float()
    assert passes(expect(truth), actual)
    actual[1::2] *= 1.001
    assert not passes(expect(truth), actual)


def test_two_masks_added_together_do_not_widen_the_bound():
    truth = noise(1000)
    truth[::2] -= 1e9
    truth[::4] -= 1e9
    actual = truth.float()
    assert passes(expect(truth), actual)
    actual[1::2] = 0
    assert not passes(expect(truth), actual)


def test_an_element_is_forgiven_twice_its_own_stray_and_no_more():
    truth, sensitivity = torch.ones(2), torch.tensor([0.1, 0.0])
    assert passes(expect(truth), torch.tensor([1.2, 1.0]), sensitivity)
    assert not passes(expect(truth), torch.tensor([1.21, 1.0]), sensitivity)
    assert not passes(expect(truth), torch.tensor([1.0, 1.01]), sensitivity)


def test_integers_are_exact_unless_fp64_changes_them():
    reference = torch.tensor([2**60, 5])
    expected = Expected(reference, torch.tensor([2**60, 6]), FP32)
    assert passes(expected, torch.tensor([2**60, 7]))
    assert not passes(expected, torch.tensor([2**60 + 1, 5]))
    assert [expected.count_unjudged(torch.tensor([2**60, last])) for last in (5, 7)] == [0, 1]
    assert expected.own_errors.rms == 0.5


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float8_e4m3fn, torch.bool, torch.int8])
def test_other_types_are_compared_and_explained(dtype):
    reference = torch.tensor([1.0, 0.0, 1.0]).to(dtype)
    wrong = torch.tensor([1.0, 0.0, 0.0]).to(dtype)
    expected = Expected(reference, None, FP32)
    assert passes(expected, reference) and not passes(expected, wrong)
    assert "worst is at [2" in diagnose(expected, wrong, None, expected.measure(wrong)).text


def test_the_coarsest_type_decides_the_floor():
    assert min_tolerances(["float64", "float32"], "fp32") == FP32
    assert (
        min_tolerances(["float32", "bfloat16"], "fp32") > min_tolerances(["float32"], "tf32") > FP32
    )


@pytest.mark.parametrize(
    ("spoil", "pattern"),
    [
        (lambda t: t * 2, "constant factor of 2"),
        (lambda t: t + 0.5, "constant +0.5"),
        (lambda t: t.bfloat16().float(), "slightly off"),
        (lambda t: t.index_fill(1, torch.tensor([30, 31]), 9), "each row is wrong, from column 30"),
        (lambda t: t.index_fill(0, torch.tensor([15]), 9), "tail is wrong, from [15, 0]"),
    ],
)
def test_a_pattern_is_named(spoil, pattern):
    expected = expect(noise(16, 32))
    actual = spoil(noise(16, 32).float())
    assert pattern in diagnose(expected, actual, None, expected.measure(actual)).text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_output_near_the_reference_passes_whatever_the_truth(dtype):
    generator = torch.Generator().manual_seed(0)
    tolerances = min_tolerances([str(dtype).removeprefix("torch.")], "fp32")

    def moved(values, share, direction):
        return values + share * values.square().mean().sqrt() * direction

    near = 0
    for _ in range(1500):
        own, ours, size = torch.rand(3, generator=generator).tolist()
        truth, direction = torch.randn(2, 12, dtype=torch.float64, generator=generator)
        truth *= 10 ** (40 * size - 20)
        # Both err the same way, which is the worst case.
        reference = moved(truth, tolerances.rms * 10 ** (3 * own**3 - 1), direction).to(dtype)
        actual = moved(reference.double(), tolerances.rms * ours, direction).to(dtype)
        if Expected(reference, None, tolerances).is_near(actual):
            near += 1
            assert passes(Expected(reference, truth, tolerances), actual)
    assert 500 < near < 1200
