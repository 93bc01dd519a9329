import random

import pytest

from kettle.judge.timing.statistics import has_enough, is_settled, median_interval, speedup
from kettle.worker.clocks.cupti import Activity
from kettle.worker.clocks.timers import span_ns


@pytest.mark.parametrize(
    ("count", "ranks"), [(5, (1, 5)), (9, (2, 8)), (20, (6, 15)), (100, (40, 61))]
)
def test_the_interval_takes_the_ranks_of_the_sign_test(count, ranks):
    assert median_interval(range(count, 0, -1)) == ranks


def test_the_interval_covers_the_true_ratio_despite_outliers():
    generator = random.Random(0)

    def samples(median):
        return [
            median * generator.lognormvariate(0, 0.05) ** generator.choice((1, 20))
            for _ in range(20)
        ]

    intervals = [speedup(samples(30), samples(10))[1:] for _ in range(200)]
    assert sum(low <= 3 <= high for low, high in intervals) >= 190


def test_identical_ticks_still_leave_an_interval():
    ratio, low, high = speedup([1.024] * 20, [1.024] * 20)
    assert low < ratio == 1 < high


def test_the_interval_covers_the_drift_of_several_short_kernels():
    _, low, high = speedup([6.4] * 20, [1.0] * 20, launches=(3, 1))
    assert 6.2 < low < 6.4 * 0.98 and 6.4 * 1.02 < high < 6.6
    _, low, high = speedup([6400] * 20, [1000] * 20, launches=(3, 1))
    assert high - low < 0.002


def test_only_a_steady_series_is_settled():
    assert is_settled([100 + i / 100 for i in range(20)], 0.005)
    assert not is_settled([100 + i for i in range(20)], 0.005)


@pytest.mark.parametrize(
    ("rounds", "spread_us", "elapsed_s", "stops"),
    [
        (9, 0, 0.1, False),
        (5, 0, 0.5, False),
        (6, 0, 0.5, True),
        (6, 3, 0.5, False),  # known to 1.2 %
        (10, 0, 0.1, True),
        (20, 3, 0.1, False),  # known to 0.7 %
        (20, 3, 0.5, True),
        (20, 6, 0.5, False),
        (4, 50, 3, False),
        (5, 50, 3, True),
        (200, 50, 0.1, True),
    ],
)
def test_the_noisier_side_decides_when_timing_stops(rounds, spread_us, elapsed_s, stops):
    noisy = [100 + spread_us * i / rounds for i in range(rounds)]
    assert has_enough([[100] * rounds, noisy], elapsed_s) == stops


@pytest.mark.parametrize(
    ("rounds", "time_us", "elapsed_s", "stops"),
    [
        (2, 3000, 9, False),
        (3, 3000, 1, True),
        (3, 3000, 0.1, False),
        (5, 3000, 0, True),
        (3, 900, 1, False),
    ],
)
def test_a_far_slower_kernel_gets_few_rounds(rounds, time_us, elapsed_s, stops):
    assert has_enough([[100] * rounds, [time_us] * rounds], elapsed_s) == stops


@pytest.mark.parametrize(
    ("extents", "time_ns"),
    [
        ([], 0),
        ([(0, 1000), (2050, 3050)], 3000),
        ([(2400, 3400), (0, 1000)], 3000),  # the same kernels in another process
        ([(0, 1000), (1300, 2300)], 2300),  # as in a graph
        ([(0, 1000), (51_000, 52_000)], 51_400),  # a wait for the host
        ([(0, 9000), (1000, 2000), (3400, 9500)], 9500),  # beside a kernel, there is no gap
    ],
)
def test_the_usual_gap_between_kernels_counts_alike_in_every_process(extents, time_ns):
    assert span_ns(Activity("kernel", *extent, 0, 0) for extent in extents) == time_ns
