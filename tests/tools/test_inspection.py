"""The tools that look at a device or a kernel: their text, and their jobs on the CPU."""

import asyncio

import pytest
from support.cases import problem, solution
from support.profiles import CEILINGS, H200, floor_of, kernel_of, profile_of

from kettle.executor.grader import Grader
from kettle.records.analysis import (
    Counters,
    Defect,
    Excess,
    Hint,
    HotLine,
    Profile,
    Sanitization,
    SanitizerRun,
    Stall,
)
from kettle.records.device import Device, Machine
from kettle.records.job import Settings
from kettle.tools.device import describe_machine
from kettle.tools.profile import describe_profile
from kettle.tools.profile_change import with_change
from kettle.tools.sanitize import describe_sanitization
from kettle.tools.table import call_tool
from kettle.tools.workbench import Workbench

COUNTERS = Counters(
    dram_read_gb_s=1200,
    dram_write_gb_s=300,
    dram_utilisation=0.31,
    l1_utilisation=0.5,
    l2_utilisation=0.4,
    l1_hit_rate=0.25,
    l2_hit_rate=0.75,
    compute_utilisation=0.2,
    pipes=dict.fromkeys(("fma", "alu", "fp64", "tensor", "special", "issue"), 0.2),
    achieved_occupancy=0.8,
    eligible_warps=0.42,
    global_loads=Excess(ratio=8),
    global_stores=Excess(ratio=1),
    shared_accesses=Excess(ratio=2),
    arithmetic_intensity=0.25,
    tflops=0.375,
    stalls=(Stall(reason="math_pipe_throttle", share=0.2),) * 5,
    hot_lines=(HotLine(line=17, text="y" * 90, share=0.3),) * 3,
)


@problem
def doubling():
    class Model(nn.Module):  # noqa: F821
        def forward(self, x):
            return (x * 2).relu()

    def get_inputs():
        return [torch.randn(512, 512)]  # noqa: F821


def with_operators():
    def forward(x):
        return (x + x).clamp(min=0)


def sleeping():
    def forward(x):
        time.sleep(0.1)  # noqa: F821
        return (x + x).clamp(min=0)


@pytest.fixture
def use(executor):
    def start(**options):
        bench = Workbench(Grader(executor), doubling, Settings(), **options)
        return lambda name, **arguments: asyncio.run(call_tool(bench, name, arguments))

    return start


def test_a_profile_gives_each_figure_of_its_kernel():
    text = describe_profile(profile_of(500, floor_of(4 * 10**8), counters=COUNTERS))

    for figure in (
        "SOL score 0.20: the floor is 100 μs, set by memory bandwidth",
        "500 μs (100%), own, ran once, latency-bound: mine",
        "grid 4096, block 256, 32 registers, 0 B shared",
        "achieved 80%, theoretical 100%; 0.42 eligible",
        "reads 1200 GB/s, writes 300 GB/s, 31% of its peak",
        "hits: L1 25%, L2 75%",
        "load sectors 8.0×, store sectors 1.0×, shared passes (bank conflicts) 2.0×",
        "0.250 FLOP a byte, against a ridge point of 12.5",
        "line 17, 30% of samples",
    ):
        assert figure in text


@pytest.mark.parametrize("count", [1, 2, 3, 200])
def test_the_longest_profile_keeps_its_hints_and_accounts_for_all_kernels(count):
    kernels = [kernel_of(500, name="<T>" * 200, counters=COUNTERS)] * count
    last = profile_of(9, counters=Counters(global_loads=Excess(ratio=1), dram_utilisation=0.9))
    more = {
        "hints": (Hint(code="c", advice="a" * 150, evidence="e" * 900, saving_us=400),) * 3,
        "counters_missing": "m" * 250,
    }
    profile = profile_of(500, floor_of(10**6), kernels).model_copy(update=more)
    text = describe_profile(with_change(profile, [last]))

    listed = text.count("own, ran once")
    assert len(text) < 2450 and "Hint 3" in text and "No hardware counters" in text
    assert listed >= 1 and (listed == count or f"in {count - listed} more" in text)


@pytest.mark.parametrize(
    ("before", "after", "method", "reading"),
    [
        (3.36, 3.49, "cupti_held", "cannot_tell"),
        (336, 360, "cupti_held", "slower"),
        (360, 336, "cupti_held", "faster"),
        (360, 336, "wall_clock", "cannot_tell"),
    ],
)
def test_a_change_must_be_larger_than_the_noise(before, after, method, reading):
    earlier = [profile_of(before, method=method)]

    assert with_change(profile_of(after, method=method), earlier).change.reading == reading


def test_a_change_is_from_the_last_solution_that_was_profiled_with_what_moved():
    mended = COUNTERS.model_copy(update={"global_loads": Excess(ratio=1), "l2_hit_rate": 0.78})
    reference = profile_of(9).model_copy(update={"of_reference": True})
    earlier = [profile_of(7), profile_of(500, counters=COUNTERS), reference, Profile()]
    text = describe_profile(with_change(profile_of(120, counters=mended), earlier))

    assert "at 500 μs: faster. Moved: load sectors over ideal 8 to 1\n" in text
    assert with_change(reference, earlier).change is None


def test_specs_keep_datasheet_and_measurement_apart_and_need_neither():
    def specs(name, ceilings):
        device = Device(kind="cuda", name=name, memory_bytes=2**37, gpu=H200)
        return describe_machine(Machine(device=device, versions={}, sandbox=(), ceilings=ceilings))

    assert "dense: fp32 67.0, tensor tf32 494, tensor 16-bit 989" in specs("NVIDIA H200", None)
    assert "Measured" not in specs("NVIDIA H200", None)
    unknown = specs("NVIDIA H200 NVL", CEILINGS)
    assert "no datasheet" in unknown and "Measured TFLOP/s: fp32 50.0, tensor 16-bit 800" in unknown


def test_a_check_that_did_not_finish_is_not_told_as_clean():
    race = Defect(message="Race", kernel="k", lines=(3,), quotes=("a = 1;",), detail="", reports=9)
    runs = (
        SanitizerRun(check="memcheck"),
        SanitizerRun(check="racecheck", defects=(race,)),
        SanitizerRun(check="initcheck", unfinished="it ran out of time"),
    )

    assert describe_sanitization(Sanitization(runs=runs)).split("\n") == [
        "memcheck: nothing found",
        "racecheck:",
        "- Race in k (reported 9 times)",
        "    line 3: a = 1;",
        "initcheck: did not finish: it ran out of time",
    ]


def test_on_the_cpu_a_profile_has_operators_bandwidth_and_change(use):
    call = use()
    first = call("profile_kernel", kernel_code=solution(sleeping))
    second = call("profile_kernel", kernel_code=solution(with_operators))

    assert {kernel.name for kernel in second.outcome.kernels} == {"aten::add", "aten::clamp"}
    assert "for the 2 MiB that the problem needs, against a measured" in second.text
    assert first.outcome.change is None
    assert second.outcome.change.before_us == first.outcome.time_us >= 100_000
    assert "counters" not in second.text and "Measured bandwidth" in call("get_gpu_specs").text


def test_the_reference_is_profiled_and_its_time_can_be_hidden(use):
    shown = use()("profile_kernel", reference=True)
    hidden = use(hide_speedup=True)("profile_kernel", reference=True)

    assert "One call of the reference" in shown.text and shown.kernel_id is None
    assert "aten::relu" in hidden.text
    assert not any(unit in hidden.text for unit in (" μs", " ms", "GB/s", "SOL"))


def test_roofline_gives_ceilings_and_the_problems_floor(use):
    result = use()("roofline")

    assert result.outcome.floor.least_bytes == 2 * 2**20
    assert "moves 2 MiB, if each tensor moves once" in result.text and "Its floor is" in result.text


@pytest.mark.parametrize("tool", ["disassemble_kernel", "sanitize_kernel"])
def test_the_gpu_tools_say_that_they_need_one(use, tool):
    result = use()(tool, kernel_code="x = 1")

    assert not result.ok and result.outcome.failure.reason == "no_gpu"
