import pytest
from support.profiles import H200, floor_of, kernel_of, launch_of, profile_of

from kettle.judge.tasks.profile.hints import hints_for, short_name
from kettle.judge.tasks.profile.ncu import worth_counting
from kettle.records.analysis import Counters, Excess, KernelCode, Stall
from kettle.wire.replies import LaunchShape, Work

STREAMING = floor_of(400_000_000)  # 100 μs
PRODUCT = floor_of(6_000_000, operations=8 * 10**9, peak_tflops=800)  # 10 μs


def counters(dram=0.2, stall="long_scoreboard", pipes=None, **fields):
    pipes = pipes or {"issue": 0.1, "tensor": 0}
    return Counters(
        dram_utilisation=dram,
        pipes=pipes,
        compute_utilisation=max(pipes.values()),
        stalls=(Stall(reason=stall, share=0.9),),
        **fields,
    )


def code(local_bytes=0, tensor_instructions=0):
    return KernelCode(
        name="mine",
        architecture="sm_90",
        registers=32,
        shared_bytes=0,
        local_bytes=local_bytes,
        local_loads=local_bytes // 4,
        local_stores=local_bytes // 4,
        tensor_instructions=tensor_instructions,
        mix={},
        load_widths={},
        store_widths={},
    )


def codes(profile):
    return [hint.code for hint in hints_for(profile, H200)]


WASTEFUL = {"global_loads": Excess(ratio=8, line=7), "global_accesses": Excess(ratio=8, line=7)}
CONFLICTED = {"shared_accesses": Excess(ratio=16), "l1_utilisation": 0.9}


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ({"counters": counters(dram_bytes=10**9, **WASTEFUL)}, ["uncoalesced"]),
        ({"counters": counters(stall="mio_throttle", **CONFLICTED)}, ["bank_conflicts"]),
        ({"counters": counters(local_share=0.8, dram_bytes=10**9), "code": code(900)}, ["spills"]),
        ({"counters": counters(dram=0.03), "launch": launch_of(blocks=8)}, ["small_grid"]),
        ({"launch": launch_of(blocks=132, threads=32)}, ["small_grid"]),
        ({"counters": counters(dram=0.8, dram_bytes=1_600_000_000)}, ["extra_traffic"]),
        ({"counters": counters(pipes={"fp64": 0.9})}, ["busy_pipe"]),
        ({"counters": counters(l2_utilisation=0.8)}, ["cache_traffic"]),
        ({"counters": counters()}, ["latency"]),
        (
            {"counters": counters(), "launch": launch_of(registers=255)},
            ["low_occupancy", "latency"],
        ),
        ({"code": code(900)}, ["spills"]),
        ({"code": code(32)}, []),  # the stack that sinf brings
        ({"counters": counters(dram=0.7, local_share=0), "code": code(900)}, []),  # never reached
        ({"counters": counters(**WASTEFUL), "own": False}, []),
        ({}, []),
    ],
)
def test_a_cause_is_named_and_its_effects_are_not(kernel, expected):
    assert codes(profile_of(500, STREAMING, **kernel)) == expected


def test_hints_are_ranked_by_saving_three_at_most_and_none_beats_the_floor():
    flawed = counters(dram=0.05, local_share=0.3, **WASTEFUL, **CONFLICTED)
    hints = hints_for(profile_of(500, STREAMING, counters=flawed, launch=launch_of(8)), H200)

    assert [hint.code for hint in hints] == ["small_grid", "bank_conflicts", "uncoalesced"]
    assert hints[0].saving_us == pytest.approx(500 - 100 - 1.2)
    assert hints[2].evidence == "loads take 8.0× the ideal sectors, mostly at line 7"


def test_at_the_roof_or_the_launch_floor_nothing_else_is_said():
    flawed = {"counters": counters(0, **WASTEFUL), "launch": launch_of(blocks=1, threads=32)}

    assert codes(profile_of(110, STREAMING, **flawed)) == ["at_roof"]
    assert codes(profile_of(1.8, floor_of(320), **flawed)) == ["at_launch_floor"]
    assert codes(profile_of(30, floor_of(320), **flawed))[0] == "small_grid"


def test_beating_an_estimated_floor_by_far_is_not_called_the_roof():
    assert codes(profile_of(30, STREAMING, counters=counters(**WASTEFUL))) == ["uncoalesced"]


def test_tiny_launches_are_to_be_fused_and_their_grids_are_not_blamed():
    tiny = kernel_of(200, launches=128, launch=launch_of(blocks=4), counters=counters())
    (hint,) = hints_for(profile_of(330, floor_of(10**6), [tiny]), H200)

    assert hint.code == "many_launches" and 320 < hint.saving_us < 330


def test_passes_over_memory_are_to_be_fused_and_waits_for_the_device_dropped():
    kernels = [kernel_of(200), kernel_of(150, own=False)]

    assert codes(profile_of(352, STREAMING, kernels)) == ["unfused"]
    assert codes(profile_of(900, STREAMING, kernels, "cupti_unheld")) == ["host_waits", "unfused"]


def test_tensor_cores_are_advised_only_where_they_are_allowed_needed_and_unused():
    def advised(floor, **kernel):
        return "no_tensor_cores" in codes(profile_of(900, floor, **kernel))

    assert codes(profile_of(900, PRODUCT, counters=counters(**CONFLICTED)))[0] == "no_tensor_cores"
    assert advised(PRODUCT, code=code())
    assert not advised(PRODUCT, code=code(tensor_instructions=8))
    assert not advised(PRODUCT)  # nothing is known of it
    assert not advised(floor_of(6_000_000, operations=8 * 10**9), code=code())  # fp32
    assert not advised(floor_of(400_000_000, 10**9, peak_tflops=800), code=code())
    assert not advised(PRODUCT, kernels=[kernel_of(600, code=code()), kernel_of(300, own=False)])


def test_a_kernel_with_many_launches_does_not_crowd_the_slowest_out_of_the_count():
    shape = LaunchShape(grid=(1, 1, 1), block=(1, 1, 1), registers=8, shared_bytes=0, local_bytes=0)
    works = [
        Work(name=name, symbol=name, own=True, launches=launches, time_us=time_us, shape=shape)
        for name, launches, time_us in [("a", 1, 50), ("b", 200, 30), ("c", 2, 19), ("d", 1, 1)]
    ]

    assert [work.name for work in worth_counting(works)] == ["a", "c"]
    assert [work.name for work in worth_counting(works[1:])] == ["b"]


def test_short_names():
    assert short_name("void (anonymous namespace)::sum<float, 4>(float const*)") == "sum"
    assert short_name("void <unnamed>::sum<(int)4>(T1 *)") == "sum"
    assert short_name("_kernel") == "_kernel"
