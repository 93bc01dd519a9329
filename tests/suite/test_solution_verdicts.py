"""The tuned solutions before kettle's own tools."""

import asyncio

import pytest
from support.shipped import solved_in

from kettle.agent.providers.shipped import tuned_solution
from kettle.common.errors import UsageError
from kettle.problems.catalog import find_problem, find_problems, shipped_solution
from kettle.records.job import Job, Settings
from kettle.tools.static_check import check

BACKENDS = ["cuda", "triton", "cpp"]
# Between `awkward` and `large`: past the switches to other kernels, and quick under a sanitizer.
WIDE = {"RANKS": 9, "ROWS": 40, "COLUMNS": 1000, "CHUNK": 4000, "BATCH": 300}


def solutions(*backends):
    pairs = [(name, backend) for backend in backends for name in solved_in(backend)]
    return pytest.mark.parametrize(("name", "backend"), pairs)


def submit(executor, task, name, backend, *sizes):
    problem = find_problem(f"collectives/{name}")
    solution = shipped_solution(problem, backend)
    if "wide" in sizes:
        wide = WIDE | {"WIDTH": 32 if name == "pipeline_mlp" else 120_000}
        source = f"{problem.source}\nSIZES = {{'wide': {wide}}}\n"
        problem = problem.model_copy(update={"source": source})
    settings = Settings(sizes=sizes, timing=False)
    job = Job(task=task, problem=problem, solution=solution, settings=settings)
    return asyncio.run(executor.submit(job))


def test_the_solutions_that_the_manual_promises_are_there():
    assert len(solved_in("cuda")) == 10
    assert (
        solved_in("triton") == solved_in("cpp") == ["gelu_sum", "logsumexp", "masked_sum", "mean"]
    )


def core_solved_in(backend):
    return [each.name for each in find_problems("core") if shipped_solution(each, backend)]


def train(executor, name, backend, precision):
    problem = find_problem(name)
    settings = Settings(sizes=("awkward",), precision=precision, backward=True, timing=False)
    solution = shipped_solution(problem, backend)
    job = Job(task="evaluate", problem=problem, solution=solution, settings=settings)
    result = asyncio.run(executor.submit(job))
    assert (result.verdict, result.flags) == ("correct", ()), result.message
    assert result.build.path != "stock"


@pytest.mark.parametrize(("backend", "count"), [("triton", 12), ("cpp", 7)])
def test_the_core_solutions_are_there_and_the_static_check_finds_nothing(backend, count):
    problems = [find_problem(name) for name in core_solved_in(backend)]
    assert [check(shipped_solution(p, backend), p.source) for p in problems] == [[]] * count


@pytest.mark.parametrize(
    ("name", "words"), [("softmax", "only triton. Choose"), ("csr_spmm", "Leave that problem out")]
)
def test_a_missing_solution_is_explained(name, words):
    with pytest.raises(UsageError, match=words):
        tuned_solution(find_problem(f"core/{name}"), "cpp")


def test_a_core_solution_trains_on_the_cpu(executor):
    train(executor, "core/rms_norm_residual", "cpp", "bf16")


@pytest.mark.slow
@pytest.mark.parametrize("name", core_solved_in("cpp"))
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_each_core_solution_trains_on_the_cpu(executor, name, precision):
    train(executor, name, "cpp", precision)


@pytest.mark.gpu
@pytest.mark.parametrize("name", core_solved_in("triton"))
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_each_core_solution_trains_on_the_gpu(gpu_executor, name, precision):
    train(gpu_executor, name, "triton", precision)


@solutions(*BACKENDS)
def test_the_static_check_finds_nothing(name, backend):
    problem = find_problem(f"collectives/{name}")
    assert check(shipped_solution(problem, backend), problem.source) == []


@solutions("cpp")
def test_correct_on_the_cpu(executor, name, backend):
    result = submit(executor, "evaluate", name, backend, "awkward")
    assert (result.verdict, result.flags) == ("correct", ()), result.message
    assert result.build.path != "stock"


@pytest.mark.gpu
@solutions("cuda", "triton")
def test_correct_on_the_gpu(gpu_executor, name, backend):
    result = submit(gpu_executor, "evaluate", name, backend, "awkward", "small")
    assert (result.verdict, result.flags) == ("correct", ()), result.message
    assert result.build.path != "stock"
    assert result.launches.solution == 1


@pytest.mark.gpu
@solutions("cuda")
@pytest.mark.parametrize("size", ["awkward", "wide"])
def test_all_four_sanitizers_are_clean(gpu_executor, name, backend, size):
    found = submit(gpu_executor, "sanitize", name, backend, size)
    assert found.failure is None
    assert [(run.defects, run.unfinished) for run in found.runs] == [((), None)] * 4
