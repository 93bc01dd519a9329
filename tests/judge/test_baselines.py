"""The compiled baselines: their turns on the device, their cache, and what they may not change."""

import asyncio
import uuid

import pytest
import torch
from support import small_problems
from support.cases import kernels, problem, run_job, solution
from support.event_logs import correct, times
from torch import nn

from kettle.agent.plan import make_plan
from kettle.problems.catalog import find_problem, shipped_solution
from kettle.records.baselines import with_the_strongest
from kettle.records.job import Job, Settings
from kettle.records.result import BaselineTiming
from kettle.scores.best_baseline import against_best_baseline, closing_lines
from kettle.search.run import _with_default_baselines
from kettle.worker.programs import inductor

AUTOTUNE = ("eager", "autotune")


def honest():
    def forward(x):
        return kernels.leaky(x, 0.1)


def test_the_device_is_held_for_each_benchmark_and_for_no_compilation_within_it():
    seen = []
    turns = inductor.DeviceTurns(lambda: seen.append("off"), lambda: seen.append("on"))
    build = turns.around(lambda: seen.append("build") or 1 / 0, on_device=False)
    time = turns.around(lambda: seen.append("time"), on_device=True)

    def tune():
        with pytest.raises(ZeroDivisionError):
            build()
        time()

    turns.around(turns.around(tune, on_device=True), on_device=False)()
    assert " ".join(seen) == "off on off build on time off on"


def test_this_torch_has_each_step_that_takes_or_leaves_the_device():
    assert not [p for p in (*inductor.ON_DEVICE, *inductor.OFF_DEVICE) if not inductor.find(p)]


def graded(executor, problem, source, **settings):
    """The result, and the lines of progress."""
    settings, lines = Settings(baselines=AUTOTUNE, **settings), []
    job = Job(task="evaluate", problem=problem, solution=source, settings=settings)
    return asyncio.run(executor.submit(job, lines.append)), "\n".join(lines)


def with_compile(body):
    """A new problem, which brings its own torch.compile."""
    own = f"\ndef compile(model, mode):  # {uuid.uuid4()}\n    {body}\ntorch.compile = compile\n"
    return small_problems.leaky.model_copy(update={"source": small_problems.leaky.source + own})


def test_the_mode_reaches_the_compiler_and_its_failure_is_only_flagged(executor):
    result, said = graded(executor, with_compile("raise ValueError(mode)"), solution(honest))
    assert result.verdict == "correct" and "autotune_baseline_failed" in result.flags
    assert "max-autotune-no-cudagraphs" in said


def test_a_baseline_that_ran_out_of_time_is_not_compiled_again(executor):
    slow, source = with_compile("__import__('time').sleep(100)"), solution(honest)
    assert run_job(executor, slow, source).verdict == "correct"  # and now it is built
    for compiles in (True, False):
        result, said = graded(executor, slow, source, limits={"build_s": 3})
        assert result.verdict == "correct" and "autotune_baseline_failed" in result.flags
        assert "over 3 s" in said and ("Compiling the baseline" in said) == compiles


@pytest.mark.gpu
def test_a_kernel_is_autotuned_once_and_off_the_device(gpu_executor):
    mean = find_problem("collectives/mean")
    mean = mean.model_copy(update={"source": f"{mean.source}# {uuid.uuid4()}\n"})
    source = shipped_solution(find_problem("collectives/mean"), "triton")
    took_s = []
    for _ in range(2):
        result, said = graded(gpu_executor, mean, source, sizes=("awkward",))
        assert (result.verdict, result.flags) == ("correct", ()), said
        assert result.timing.autotuned.times.median_us < result.timing.reference.median_us
        took_s.append(result.seconds - result.spent.queue_s)
        assert result.spent.device_s < took_s[-1] - 1
    assert took_s[1] < took_s[0]


@pytest.mark.gpu
def test_a_matrix_product_is_autotuned_in_the_middle_of_its_compilation(gpu_executor):
    @problem
    def product():
        class Model(nn.Module):
            def forward(self, a, b):
                return nn.functional.leaky_relu(a @ b, 0.1)

        def get_inputs():
            return [torch.randn(32, 32), torch.randn(32, 32)]

    def partly_own():
        def forward(a, b):
            return kernels.leaky(a @ b, 0.1)

    result, said = graded(gpu_executor, product, solution(partly_own, "cuda"))
    assert result.verdict == "correct" and result.timing.autotuned, said


def test_only_a_gpu_autotunes_unasked():
    assert with_the_strongest(("eager",), "cpu") == ("eager",)
    assert (
        with_the_strongest(("eager",), "cuda") == with_the_strongest(AUTOTUNE, "cuda") == AUTOTUNE
    )


def beside_autotuned(speedup, **fields):
    result, interval = correct(**fields), (speedup - 0.02, speedup + 0.02)
    other = BaselineTiming(times=times(250 * speedup), speedup=speedup, speedup_ci=interval)
    timing = result.timing.model_copy(update={"autotuned": other})
    return result.model_copy(update={"timing": timing})


@pytest.mark.parametrize(
    ("result", "beats", "says"),
    [
        (beside_autotuned(1.5), True, "beats the best baseline, autotuned torch.compile: 1.50×"),
        (beside_autotuned(1.01), False, "ties with the best baseline, autotuned"),
        (beside_autotuned(0.5), False, "does not beat the best baseline, autotuned"),
        (beside_autotuned(9), True, "beats the best baseline, eager PyTorch: 4.00×"),
        (correct(flags=("autotune_baseline_failed",)), False, "best baseline is unknown"),
    ],
)
def test_a_kernel_is_held_against_the_fastest_baseline(result, beats, says):
    standing = against_best_baseline(result)
    assert standing.beats == beats and says in standing.sentence


def test_the_last_line_counts_the_wins_and_claims_none_over_eager_alone():
    assert not list(closing_lines({"a": correct(), "b": None}))
    results = {"a": beside_autotuned(2), "b": beside_autotuned(1), "c": None}
    assert list(closing_lines(results))[-1].endswith("on 1 of 3 problems.")


@pytest.mark.parametrize(("given", "timed"), [({}, AUTOTUNE), ({"baseline": "eager"}, ("eager",))])
def test_a_run_on_a_gpu_autotunes_unless_its_baselines_are_given(given, timed):
    plan = make_plan({"model": "shipped", "size": "large", **given})
    assert _with_default_baselines(plan, "cuda").settings.baselines == timed
