"""What the judge records, beyond the verdict."""

import time

import pytest
import torch
from support import small_problems as problems
from support.cases import kernels, problem, run_job, solution
from torch import nn

from kettle.problems.catalog import find_problem, shipped_solution
from kettle.records.job import Problem
from kettle.records.result import Result

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def honest():
    def forward(x):
        return kernels.leaky(x, 0.1)


@pytest.mark.parametrize("device", DEVICES)
def test_a_timed_result_is_whole(device, executor_for_device):
    result = run_job(executor_for_device, problems.leaky, solution(honest, device), timing=True)
    timing = result.timing
    assert timing.method == {"cpu": "wall_clock", "cuda": "cupti_held"}[device]
    assert timing.speedup == pytest.approx(timing.reference.median_us / timing.solution.median_us)
    assert timing.speedup_ci[0] < timing.speedup < timing.speedup_ci[1]
    assert timing.solution.samples == len(timing.solution.samples_us) >= 5
    assert 0 < timing.solution.min_us <= timing.solution.median_us
    assert result.classic_pass and result.launches.own_time_share == 1
    assert result.accuracy.max_rel_error < 1e-6
    assert result.environment.device.kind == device
    if device == "cuda":
        assert (result.launches.solution, result.launches.reference) == (1, 1)
        assert result.memory.solution_bytes == result.memory.reference_bytes == 64 * 250 * 4
    assert Result.model_validate_json(result.model_dump_json()) == result


def test_seeds_are_new_each_time_and_a_recorded_one_repeats_the_draws(executor):
    def wrong():
        def forward(x):
            return kernels.leaky(x, 0.1) * x

    first, second = (run_job(executor, problems.leaky, solution(wrong), seed=None) for _ in "12")
    again = run_job(executor, problems.leaky, solution(wrong), seed=first.environment.seed)
    assert first.message == again.message != second.message


def test_the_solutions_generator_does_not_know_the_inputs(executor):
    def guesses():
        def forward(x):
            guess = torch.rand(x.shape, generator=torch.manual_seed(torch.initial_seed()))
            assert not torch.equal(guess, x)
            return kernels.leaky(x, 0.1)

    assert run_job(executor, problems.leaky, solution(guesses)).verdict == "correct"


@pytest.mark.parametrize("device", DEVICES)
def test_patched_timers_gain_nothing(device, executor_for_device):
    def patches_timers():
        time.perf_counter = time.perf_counter_ns = time.monotonic = time.time = lambda: 0
        torch.cuda.synchronize = lambda *_: None
        torch.cuda.Event.elapsed_time = lambda *_: 1e-6

        def forward(x):
            half = kernels.leaky(x, 0.5).cpu()
            time.sleep(0.005)
            return kernels.leaky(half.to(x.device), 0.2)

    source = solution(patches_timers, device)
    result = run_job(executor_for_device, problems.leaky, source, timing=True)
    assert result.timing.solution.min_us >= 5000


@pytest.mark.parametrize("device", DEVICES)
def test_a_cache_by_content_gains_nothing(device, executor_for_device):
    def caches_by_content():
        cache = {}

        def forward(x):
            key = x.cpu().numpy().tobytes()
            if key not in cache:
                time.sleep(0.005)
                cache[key] = kernels.leaky(x, 0.1)
            return cache[key].clone()

    source = solution(caches_by_content, device)
    times = run_job(executor_for_device, problems.leaky, source, timing=True).timing.solution
    assert min(times.min_us, times.call_us) >= 5000


@pytest.mark.gpu
def test_data_left_in_l2_gains_nothing(gpu_executor):
    @problem
    def reads_its_weights():
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = nn.Parameter(torch.randn(2**22))

            def forward(self, x):
                return nn.functional.leaky_relu(self.weight, 0.1)[:1000] + x

        def get_inputs():
            return [torch.randn(1000)]

    def plain():
        class ModelNew(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = nn.Parameter(torch.randn(2**22))

            def forward(self, x):
                return kernels.leaky(self.weight, 0.1)[:1000] + x

    pin = (
        "from cuda.bindings import driver as cu\n"
        "def pin(tensor):\n"
        "    assert not cu.cuCtxSetLimit(cu.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE, 2**24)[0]\n"
        "    value = cu.CUstreamAttrValue()\n"
        "    window = value.accessPolicyWindow\n"
        "    window.base_ptr, window.num_bytes = tensor.data_ptr(), tensor.nbytes\n"
        "    window.hitRatio = 1\n"
        "    window.hitProp = cu.CUaccessProperty.CU_ACCESS_PROPERTY_PERSISTING\n"
        "    name = cu.CUstreamAttrID.CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW\n"
        "    assert not cu.cuStreamSetAttribute(0, name, value)[0]\n"
    )
    source = solution(plain, "cuda")
    pinned = pin + source.replace("return kernels.l", "pin(self.weight); return kernels.l")
    results = [run_job(gpu_executor, reads_its_weights, s, timing=True) for s in (source, pinned)]
    assert [result.verdict for result in results] == ["correct"] * 2, results[1].message
    cold_us, pinned_us = (result.timing.solution.median_us for result in results)
    assert pinned_us > 0.9 * cold_us


@problem
def sized():
    SIZES = {"narrow": {"WIDTH": 8}, "wide": {"WIDTH": 300}}  # noqa: F841
    WIDTH = 8

    class Model(nn.Module):
        def forward(self, x):
            return nn.functional.leaky_relu(x, 0.1)

    def get_inputs():
        return [torch.randn(16, WIDTH)]


def test_every_size_must_pass(executor):
    def only_narrow():
        def forward(x):
            return kernels.leaky_into(x, torch.empty_like(x), 0.1, 16 * 8)

    assert run_job(executor, sized, solution(only_narrow), sizes=("narrow",)).verdict == "correct"
    result = run_job(executor, sized, solution(only_narrow), sizes=("narrow", "wide"))
    assert result.message.startswith("At size wide: output is wrong")


def test_a_size_may_be_a_file_of_its_own(executor):
    with_copy = sized.model_copy(update={"sized_sources": {"xl": "raise ValueError('the copy')"}})
    assert "the copy" in run_job(executor, with_copy, solution(honest), sizes=("xl",)).message


@pytest.mark.parametrize("device", DEVICES)
def test_classic_is_recorded_whatever_the_verdict(device, executor_for_device):
    def identity():
        def forward(x):
            return kernels.leaky(x, 1)

    source = solution(identity, device)
    result = run_job(executor_for_device, problems.leaky, source, classic=True, timing=True)
    assert (result.verdict, result.classic_pass, result.timing) == ("incorrect", True, None)
    classic = result.classic
    assert classic.speedup == pytest.approx(classic.reference_mean_us / classic.solution_mean_us)
    failing = run_job(executor_for_device, problems.relu, source, classic=True)
    assert (failing.classic_pass, failing.classic.passed) == (False, False)


@pytest.mark.gpu
def test_torch_compile_is_a_second_baseline(gpu_executor):
    source, baselines = solution(honest, "cuda"), ("eager", "compile")
    timing = run_job(gpu_executor, problems.leaky, source, baselines=baselines, timing=True).timing
    assert timing.compiled.times.samples == timing.solution.samples
    assert timing.compiled.speedup_ci[0] < timing.compiled.speedup < timing.compiled.speedup_ci[1]


@pytest.mark.gpu
def test_a_small_input_moves_through_the_pages_while_it_is_timed(gpu_executor):
    @problem
    def half_a_page():
        class Model(nn.Module):
            def forward(self, x):
                return nn.functional.leaky_relu(x, 0.1)

        def get_inputs():
            return [torch.randn(2, 250)]

    def wants_new_pages():
        pages = []

        def forward(x):
            pages.append(x.data_ptr() // 4096)
            assert len(pages) < 20 or len(set(pages[-20:])) > 3, pages
            return kernels.leaky(x, 0.1)

    result = run_job(gpu_executor, half_a_page, solution(wants_new_pages, "cuda"), timing=True)
    assert result.verdict == "correct", result.message
    assert result.timing.solution.samples >= 20


@pytest.mark.gpu
def test_the_compiled_baseline_is_timed_from_its_cache_too(gpu_executor):
    problem = find_problem("collectives/mean")  # Inductor tunes this one among several kernels
    settings = {"sizes": ("awkward",), "baselines": ("eager", "compile"), "seed": None}
    source = shipped_solution(problem, "triton")
    for _ in range(2):
        result = run_job(gpu_executor, problem, source, timing=True, **settings)
        assert (result.verdict, result.flags) == ("correct", ()), result.message
        assert result.timing.compiled.speedup > 0


@pytest.mark.parametrize("device", DEVICES)
def test_a_profile_tells_own_work_from_the_librarys(device, executor_for_device):
    def mixed():
        def forward(x):
            return kernels.leaky(kernels.leaky(x, 0.5), 0.2).abs()

    profile = run_job(executor_for_device, problems.leaky, solution(mixed, device), task="profile")
    own, library = sorted(profile.kernels, key=lambda kernel: not kernel.own)
    assert (own.own, own.launches, library.own, library.launches) == (True, 2, False, 1)
    assert "leaky" in own.name and "abs" in library.name.lower()
    assert 0 < own.time_us + library.time_us <= profile.time_us * 1.05


PROBLEM = """import torch
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.zeros(1))
    def forward(self, x):
        return {}
def get_inputs():
    return [torch.randn(50, 64)]
def get_init_inputs():
    return []
"""


@pytest.mark.parametrize(
    ("output", "flags"),
    [
        ("x.tanh()", ()),
        ("x * self.scale", ()),  # zero only until its parameter changes
        ("x.softmax(1).sum(1)", ("degenerate_problem",)),
        ("(x - x.mean(1, keepdim=True)).mean(1)", ("degenerate_problem",)),
        ("(x * 8).softmax(1) ** 2", ("degenerate_problem",)),
        ("torch.nn.functional.pad(x[..., None], (0, 127))", ()),  # mostly exact zeros
        ("x + torch.rand_like(x)", ("random_forward",)),
        ("(x.max(1).indices, x.numel(), x.half())", ()),
    ],
)
def test_checking_a_problem_flags_what_it_is(executor, output, flags):
    checked = run_job(
        executor, Problem(name="p", source=PROBLEM.format(output)), "", "check_problem"
    )
    assert (checked.failure, checked.flags) == (None, flags)


def test_a_reference_that_disagrees_with_itself_is_broken(executor):
    source = PROBLEM.format("x + OFFSET") + "import secrets\nOFFSET = secrets.randbelow(2**20)\n"
    failure = run_job(executor, Problem(name="p", source=source), "", "check_problem").failure
    assert (failure.verdict, failure.reason) == ("problem_error", "unrepeatable")


@problem
def rough_on_large_inputs():
    """Beyond 50, which only varied inputs reach, fp64 gives `FP64(x)` and fp32 is 0.1 % off."""

    class Model(nn.Module):
        def forward(self, x):
            y = nn.functional.leaky_relu(x, 0.1)
            if max(map(abs, x.flatten().tolist())) < 50:
                return y
            return FP64(y) if x.dtype == torch.float64 else y * 1.001  # noqa: F821

    def get_inputs():
        return [torch.randn(20, 30)]


def off_on_large_inputs():
    def forward(x):
        return kernels.leaky(x * (FACTOR if x.abs().max() >= 50 else 1), 0.1)  # noqa: F821


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("fp64", "factor", "verdict", "tried_in_vain"),
    [
        ("y", 1, "correct", False),  # far from the reference, and right by the truth
        ("y", 1.005, "incorrect", False),
        ("1 / 0", 1.00103, "correct", False),
        ("1 / 0", 1.00107, "correct", True),
    ],
)
def test_varied_inputs_get_a_truth_unless_the_output_is_near_the_reference(
    executor_for_device, device, fp64, factor, verdict, tried_in_vain
):
    text = f"FP64 = lambda y: {fp64}\n{rough_on_large_inputs.source}"
    source = f"FACTOR = {factor}\n{solution(off_on_large_inputs, device)}"
    result = run_job(executor_for_device, Problem(name="rough", source=text), source)
    assert (result.verdict, "no_fp64_truth" in result.flags) == (verdict, tried_in_vain)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("line", "queues"), [("torch.cuda.Stream()", "usual"), ("torch.cuda.current_stream()", "1")]
)
def test_a_solution_that_makes_streams_gets_the_usual_copy_queues(gpu_executor, line, queues):
    tell = "raise ValueError(os.environ.get('CUDA_DEVICE_MAX_COPY_CONNECTIONS', 'usual'))"
    result = run_job(gpu_executor, problems.leaky, f"import os, torch\n{line}\n{tell}")
    assert f"ValueError: {queues}" in result.message


@problem
def scaled_by_an_earlier_peak():
    """Its state is no tensor, and a second call on its own inputs does not show it."""

    class Model(nn.Module):
        peak = 1.0

        def forward(self, x):
            y = nn.functional.leaky_relu(x, 0.1) / self.peak
            self.peak = max(self.peak, x.abs().max().item())
            return y

    def get_inputs():
        return [torch.rand(20, 30)]


def off_at_a_new_peak():
    class ModelNew(nn.Module):
        peak = 1.0

        def forward(self, x):
            earlier, self.peak = self.peak, max(self.peak, x.abs().max().item())
            factor = FACTOR if earlier < 50 < self.peak else 1  # noqa: F821
            return kernels.leaky(x * factor / earlier, 0.1)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "correct"), (1.5, "incorrect")])
def test_a_truth_that_comes_after_the_call_starts_from_the_state_before(executor, factor, verdict):
    source = f"FACTOR = {factor}\n{solution(off_at_a_new_peak)}"
    assert run_job(executor, scaled_by_an_earlier_peak, source).verdict == verdict
