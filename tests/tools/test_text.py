import pytest

from kettle.common.units import duration
from kettle.records.analysis import Counters, KernelTime, Profile
from kettle.records.result import Accuracy, BaselineTiming, Classic, Energy, Result, Times, Timing
from kettle.records.roofline import Ceilings, Floor
from kettle.tools.evaluate import describe_result


def times_of(median_us):
    return Times(median_us=median_us, mean_us=9, std_us=0.004, min_us=3, samples=50, call_us=11)


def timed(low, high, **more):
    timing = Timing(
        method="cupti_held",
        speedup=(low + high) / 2,
        speedup_ci=(low, high),
        solution=times_of(3.36),
        reference=times_of(77.7),
        **more,
    )
    return Result(verdict="correct", reason=None, message="It passed.", timing=timing)


@pytest.mark.parametrize(
    ("microseconds", "text"),
    [
        (0.004, "0.00400 μs"),
        (1.06, "1.06 μs"),
        (99.97, "100 μs"),
        (2365, "2.37 ms"),
        (7e6, "7.00 s"),
    ],
)
def test_a_time_keeps_three_figures_and_its_unit(microseconds, text):
    assert duration(microseconds) == text


@pytest.mark.parametrize(
    ("interval", "reading"),
    [((1.1, 1.2), ": faster"), ((0.8, 0.9), ": slower"), ((0.96, 1.1), ": cannot tell")],
)
def test_a_speedup_is_read_from_its_interval(interval, reading):
    text = describe_result(timed(*interval))

    assert reading in text and "median 3.36 μs" in text and "device time" in text


def test_the_sol_score_names_its_floor_and_a_profiles_counters_stand_beside_it():
    ceilings = Ceilings(dram_gb_s=4000, fp32_tflops=50, launch_floor_us=1)
    floor = Floor(
        time_us=2.5,
        binds="memory",
        least_bytes=10**7,
        bytes_declared=False,
        operations=0,
        peak_tflops=50,
        ceilings=ceilings,
    )
    result = timed(2, 3, sol=0.744, floor=floor)
    kernel = KernelTime(
        name="k", own=True, launches=1, time_us=3, counters=Counters(dram_utilisation=0.61)
    )

    assert describe_result(result).endswith(
        "0.74, against a floor of 2.50 μs set by memory bandwidth"
    )
    assert describe_result(result, profile=Profile(kernels=(kernel,))).endswith("DRAM 61%")


def test_hiding_the_speedup_leaves_no_figure_of_any_baseline():
    baseline = BaselineTiming(times=times_of(55.5), speedup=16.5, speedup_ci=(16, 17))
    result = timed(23, 23.2, start=baseline, compiled=baseline).model_copy(
        update={
            "energy": Energy(solution_mj=1.25, reference_mj=88.8),
            "classic": Classic(passed=True, speedup=12.3),
        }
    )
    shown, hidden = describe_result(result), describe_result(result, hide_speedup=True)

    assert "over the starting kernel: 16.5×" in shown
    for figure in ("23.1", "77.7", "55.5", "16.5", "88.8", "12.3"):
        assert figure in shown and figure not in hidden
    assert "3.36 μs" in hidden and "1.25 mJ" in hidden


def test_what_was_not_measured_is_left_out():
    accuracy = Accuracy(trials_passed=0, trials_run=1)
    result = Result(verdict="incorrect", reason="shape", message="Wrong shape.", accuracy=accuracy)

    assert describe_result(result) == (
        "incorrect (shape): Wrong shape.\nAccuracy: 0 of 1 trials passed"
    )


def test_a_machines_fault_is_not_laid_on_the_solution_and_a_flood_is_cut():
    text = describe_result(Result(verdict="harness_error", reason="disk", message="x" * 10**6))

    assert "not the solution's fault" in text and len(text) < 7000
