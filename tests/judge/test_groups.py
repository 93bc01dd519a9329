"""Solutions that are graded together: what they share, and what they must not."""

import asyncio
import os
import uuid

import pytest
import torch
from support import small_problems
from support.cases import kernels, problem, solution
from torch import nn

from kettle.executor.grader import Grader
from kettle.executor.groups import group_names, side_by_side
from kettle.executor.local import LocalExecutor
from kettle.judge.context import TIMED, Seeds
from kettle.judge.timing.load import BUSY_CORES
from kettle.records.job import Job, Limits, Settings
from kettle.records.result import Result

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def honest():
    def forward(x):
        return kernels.leaky(x, 0.1)


def wrong_on_large_inputs():
    def forward(x):
        return kernels.leaky(x.clamp(max=50), 0.1)


def crashing():
    def forward(x):
        __import__("os").abort()


def jobs_for(problem, sources, **settings):
    settings = Settings(**{"timing": False} | settings)
    return [Job(task="evaluate", problem=problem, solution=s, settings=settings) for s in sources]


def alone(executor, job):
    return asyncio.run(Grader(executor).run(job, Result))


def together(executor, jobs):
    return asyncio.run(Grader(executor).grade_many(jobs))


def variants(source, count):
    return [f"{source}# {index}\n" for index in range(count)]


def anew(problem):
    return problem.model_copy(update={"source": f"{problem.source}# {uuid.uuid4()}\n"})


@pytest.mark.parametrize("device", DEVICES)
def test_each_gets_the_verdict_that_it_gets_alone(executor_for_device, device):
    bodies = (crashing, wrong_on_large_inputs, honest)
    jobs = jobs_for(small_problems.leaky, ["def (", *(solution(body, device) for body in bodies)])
    hanging = jobs[0].model_copy(update={"solution": "import time; time.sleep(600)"})
    found = {}

    async def grade_until_one_is_left(executor):
        def note(index, result):
            found[index] = result
            if len(found) == len(jobs):
                grading.cancel()

        grading = asyncio.create_task(Grader(executor).grade_many([hanging, *jobs], note))
        await asyncio.wait([grading])

    with LocalExecutor(device, judges=4) as executor:
        asyncio.run(grade_until_one_is_left(executor))
    results = [found[index] for index in range(1, 5)]
    verdicts = [result.verdict for result in results]
    assert verdicts == ["compile_error", "runtime_error", "incorrect", "correct"]
    (seed,) = {result.environment.seed for result in results}
    for job, result in zip(jobs[2:], results[2:], strict=True):
        again = alone(executor_for_device, *jobs_for(job.problem, [job.solution], seed=seed))
        assert (again.message, again.accuracy) == (result.message, result.accuracy)


def faulting_on_the_device():
    def forward(x):
        kernels.write_to(16, 1)
        return x + 0


def hanging_on_the_device():
    def forward(x):
        out = torch.zeros_like(x)
        kernels.write_to(out.data_ptr(), 2**62)
        return out


@pytest.mark.gpu
def test_a_kernel_that_faults_or_hangs_costs_only_its_own_result():
    sources = [solution(body, "cuda") for body in (hanging_on_the_device, faulting_on_the_device)]
    sources += variants(solution(honest, "cuda"), 2)
    with LocalExecutor("cuda", judges=4) as executor:
        results = together(
            executor, jobs_for(small_problems.leaky, sources, limits=Limits(run_s=3))
        )
    reasons = [result.reason or result.verdict for result in results]
    assert reasons == ["run_time_limit", "device_fault", "correct", "correct"]


@problem
def counted():
    # After two imports in one worker, its outputs in fp64 are a little off.
    vars(torch)["imports"] = imports = getattr(torch, "imports", 0) + 1

    class Model(nn.Module):
        def forward(self, x):
            off = x.dtype == torch.float64 and imports > 2
            return nn.functional.leaky_relu(x, 0.1) * (1.00001 if off else 1)

    def get_inputs():
        return [torch.randn(20, 30)]


def has_new_truth(result):
    assert result.verdict == "correct", result.message
    return result.accuracy.reference_max_rel_error > 1e-6


@pytest.mark.parametrize("device", DEVICES)
def test_a_group_shares_the_truth_and_successive_jobs_only_the_worker(executor_for_device, device):
    jobs = jobs_for(anew(counted), variants(solution(honest, device), 2))
    first, second = together(executor_for_device, jobs)  # after a rehearsal, which imports too
    assert not has_new_truth(first) and not has_new_truth(second)
    later = alone(executor_for_device, jobs[0])
    assert has_new_truth(later)
    assert first.environment.seed == second.environment.seed != later.environment.seed


@pytest.mark.parametrize(("noise", "shared"), [(5e-7, True), (2e-5, False)])
def test_a_reference_that_rounds_differently_each_time_shares_its_truth(executor, noise, shared):
    jitter = f"1 + {noise} * (x.dtype != torch.float64) * int.from_bytes(os.urandom(4)) / 2**32"
    ripple = f"torch.tensor([{jitter} for _ in range(30)], dtype=x.dtype)"
    text = counted.source.replace("(1.00001 if off else 1)", f"(1.001 if off else 1) * {ripple}")
    noisy = anew(counted.model_copy(update={"source": text}))
    results = together(executor, jobs_for(noisy, variants(solution(honest), 2)))
    errors = [result.accuracy.reference_max_rel_error for result in results]
    assert (max(errors) < 1e-4) == shared


@problem
def weighted():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.rand(30) + 1 + SPREAD * os.urandom(1)[0])  # noqa: F821

        def forward(self, x):
            return nn.functional.leaky_relu(x * self.scale, 0.1)

    def get_inputs():
        return [torch.randn(20, 30)]


def scaling():
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.rand(30) + 1)

        def forward(self, x):
            return kernels.leaky(x * self.scale, 0.1)


@pytest.mark.parametrize("spread", [0, 1])
def test_no_solution_is_held_to_the_answers_for_other_weights(executor, spread):
    unseeded = weighted.model_copy(update={"source": f"SPREAD = {spread}\n{weighted.source}"})
    results = together(executor, jobs_for(unseeded, variants(solution(scaling), 3)))
    assert [result.verdict for result in results] == ["correct"] * 3


@problem
def with_a_running_peak():
    """Its state is no tensor, and a second call on the same input does not show it."""

    class Model(nn.Module):
        peak = 0.0

        def forward(self, x):
            self.peak = max(self.peak, x.abs().max().item())
            return nn.functional.leaky_relu(x, 0.1) / self.peak

    def get_inputs():
        return [torch.randn(20, 30)]


def following_the_peak():
    class ModelNew(nn.Module):
        peak = 0.0

        def forward(self, x):
            self.peak = max(self.peak, x.abs().max().item())
            return kernels.leaky(x, 0.1) / self.peak


def test_the_reference_makes_every_call_of_each_solution(executor):
    jobs = jobs_for(with_a_running_peak, variants(solution(following_the_peak), 2), timing=True)
    assert [result.verdict for result in together(executor, jobs)] == ["correct"] * 2


@problem
def remembering_its_draw():
    drawn = {}

    class Model(nn.Module):
        def forward(self, x):
            return nn.functional.leaky_relu_(x, 0.1) * (drawn["rows"] / len(x))

    def get_inputs():
        drawn["rows"] = popcorn_pri.jitter_int(2000)
        return [torch.randn(drawn["rows"], 3)]


def test_the_problem_makes_every_draw_of_each_solution(executor):
    jobs = jobs_for(remembering_its_draw, variants(solution(honest), 2), seed=1)
    assert [result.verdict for result in together(executor, jobs)] == ["correct"] * 2


@problem
def printing():
    class Model(nn.Module):
        def forward(self, x):
            return nn.functional.leaky_relu(x, 0.1)

    def get_inputs():
        return [torch.randn(20, 30)]

    def get_init_inputs():
        print("x" * 60_000, flush=True)
        return []


def test_what_earlier_jobs_used_of_a_kept_workers_limits_costs_no_verdict(executor):
    (job,) = jobs_for(printing, [solution(honest)], limits=Limits(output_bytes=100_000))
    assert [alone(executor, job).verdict for _ in range(2)] == ["correct"] * 2


@pytest.mark.slow
def test_checking_the_toolchain_leaves_a_problem_its_workers():
    doubtful = solution(honest).replace("<cmath>", "<no_such_header.h>")
    first, later = jobs_for(counted, [doubtful, solution(honest)])
    with LocalExecutor("cpu") as executor:
        asyncio.run(executor.submit(first, (lines := []).append))
        assert "Checking that the toolchain works" in lines
        assert [has_new_truth(alone(executor, later)) for _ in range(2)] == [False, True]


def test_a_worker_serves_no_other_problem(executor):
    for _ in range(3):
        (job,) = jobs_for(anew(counted), [solution(honest)])
        assert not has_new_truth(alone(executor, job))


def test_one_text_never_sees_the_same_draws_twice(executor):
    source = solution(honest)
    results = together(executor, jobs_for(small_problems.leaky, [source, f"```\n{source}```"] * 2))
    assert len({result.environment.seed for result in results}) == 3


@pytest.mark.parametrize("device", DEVICES)
def test_a_baseline_is_compiled_once_for_a_problems_successive_jobs(executor_for_device, device):
    stand_in = "torch.compile = lambda model, mode: model\n"
    leaky = anew(small_problems.leaky)
    leaky = leaky.model_copy(update={"source": leaky.source + stand_in})
    settings = {"timing": True, "baselines": ("eager", "compile")}
    for compiles in (True, False):
        (job,), lines = jobs_for(leaky, [solution(honest, device)], **settings), []
        result = asyncio.run(executor_for_device.submit(job, lines.append))
        assert result.verdict == "correct" and "Timing" in lines
        assert any("Compiling the baseline" in line for line in lines) == compiles
        assert result.timing is None or result.timing.compiled or BUSY_CORES in "".join(lines)


def test_timed_calls_have_inputs_of_their_own():
    first, second = Seeds(7, shared=True), Seeds(7, shared=True)
    assert first.derive("values", "first") == Seeds(7).derive("values", "first")
    assert first.derive("values", TIMED, 1) != second.derive("values", TIMED, 1)


def test_a_problem_that_can_be_imported_only_once_gets_a_new_worker(executor):
    once = "assert not hasattr(torch, 'imported')\ntorch.imported = True\n"
    leaky = small_problems.leaky.model_copy(update={"source": small_problems.leaky.source + once})
    results = together(executor, jobs_for(leaky, variants(solution(honest), 2)))
    assert [result.verdict for result in results] == ["correct"] * 2


def test_a_broken_problem_is_blamed_for_each_solution(executor):
    broken = small_problems.leaky.model_copy(update={"source": "raise ValueError"})
    results = together(executor, jobs_for(broken, ["def (", "def )"]))
    assert [result.verdict for result in results] == ["problem_error"] * 2


def test_only_repeated_terms_make_a_group_and_groups_run_in_one_piece():
    names = group_names([1, 2, 3, 1, 3])
    assert names[1] is None and names[0] == names[3] != names[2] == names[4]
    assert side_by_side(names) == [0, 3, 1, 2, 4]
    assert group_names([1, 1]) != group_names([1, 1])
