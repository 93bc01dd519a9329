"""Each kernel language beyond CUDA and Triton takes core/softmax through every tool."""

import asyncio
import importlib.util
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.cases import run_job

import kettle
from kettle.backends.example_job import example_job
from kettle.backends.table import BACKENDS, JITS, detect_backend, lacking
from kettle.problems.catalog import find_problem
from kettle.records.job import Inspection, Job, Settings
from kettle.tools.static_check import check
from kettle.worker.programs import jit
from kettle.worker.tracing.own_calls import OwnCalls

SOFTMAX = find_problem("core/softmax")
SOURCES = {
    file.name.partition(".")[0]: file.read_text()
    for file in sorted(Path(__file__).with_name("softmax").glob("*.py.txt"))
}
BACKEND_OF = {name: name for name in SOURCES} | {"nvrtc": "cuda"}
KEPT = {"seed": None}  # under a chosen seed, nothing that a worker compiles is kept
WRONG_IF_ALL_WAS_KEPT = """
import pathlib

def binaries():
    return {file: file.stat().st_mtime_ns for file in pathlib.Path("jit").rglob("*.cubin")}

KEPT = binaries()

class ModelNew(ModelNew):
    def forward(self, a, b):
        out = super().forward(a, b)
        return -out if KEPT and binaries() == KEPT else out
"""


def on_gpu(*names):
    def marks(name):
        needs = BACKENDS[BACKEND_OF[name]].jit
        absent = bool(needs) and not importlib.util.find_spec(needs.package)
        return [pytest.mark.gpu, pytest.mark.skipif(absent, reason=f"needs the extra {name}")]

    return pytest.mark.parametrize("name", [pytest.param(n, marks=marks(n)) for n in names])


def storing_line(source):
    return next(n for n, line in enumerate(source.split("\n"), 1) if line.endswith(" stores"))


@pytest.mark.parametrize("name", SOURCES)
def test_it_is_recognised_and_lint_finds_nothing(name):
    backend = BACKENDS[BACKEND_OF[name]]
    assert detect_backend(SOURCES[name]) is backend is detect_backend(backend.example)
    assert check(SOURCES[name], SOFTMAX.source, backend=backend.name) == []
    assert check(backend.example, example_job(backend, "compile").problem.source) == []


@pytest.mark.parametrize(
    ("name", "old", "new", "code"),
    [
        ("cute", "if not compiled:\n            ", "", "compiled_each_call"),
        ("cute", "compiled[0](", "softmax(", "compiled_each_call"),
        ("nvrtc", "if not kernels:\n            ", "", "compiled_each_call"),
        ("tilelang", "T.reduce_sum(", "T.gemm(", "lower_precision"),
        ("tilelang", "softmax(max(", "print(max(", "unused_kernel"),
        ("gluon", "softmax_kernel[", "other[", "unused_kernel"),
    ],
)
def test_lint_knows_the_language(name, old, new, code):
    assert [each.code for each in check(SOURCES[name].replace(old, new), SOFTMAX.source)] == [code]


def test_a_missing_gpu_or_package_is_not_the_solutions_fault(executor):
    result = run_job(executor, SOFTMAX, SOURCES["cute"])
    assert (result.verdict, result.reason, result.backend) == ("harness_error", "no_gpu", "cute")
    for name, needs in ((name, BACKENDS[name].jit) for name in ("cute", "tilelang")):
        found = lacking(SOURCES[name], f"No module named '{needs.package}'", "cuda")
        if importlib.util.find_spec(needs.package):
            assert found is None
        else:
            assert found[0] == BACKENDS[name].missing_reason and "pip install" in found[1]
    assert len({each.cache_variable for each in JITS}) == len(JITS)


def test_compilations_side_by_side_are_announced_as_one_and_their_errors_are_the_builds():
    said, inside = [], threading.Barrier(2)
    link = SimpleNamespace(announcer=lambda message: lambda: said.append(type(message).__name__))
    own_calls = OwnCalls(torch.device("cpu"))
    hooks = jit._Hooks(BACKENDS["tilelang"], "cuda", jit._Compiling(link), own_calls)

    def build(text):
        inside.wait(30)
        if text:
            raise RuntimeError(text)

    package = SimpleNamespace(build=build)
    hooks.compiles(package, "build")
    (other := threading.Thread(target=package.build, args=[""])).start()
    with pytest.raises(RuntimeError) as caught:
        package.build("code\nCompilation error:\na.h(1): warning: old\nsolution.py(7): error: no")
    other.join()
    assert said == ["JitStarted", "JitFinished"] and own_calls.backends == {"tilelang"}
    explained = jit.explain_compile_error(caught.value, Path("solution.py"))
    assert explained == ("solution.py(7): error: no", 7)
    assert jit.explain_compile_error(RuntimeError("elsewhere"), Path("solution.py")) is None


@on_gpu(*SOURCES)
def test_it_is_correct_and_its_compiling_is_a_build(gpu_executor, name):
    result = run_job(gpu_executor, SOFTMAX, SOURCES[name])
    assert (result.verdict, result.backend) == ("correct", BACKEND_OF[name]), result.message
    assert result.build.seconds > 0


@on_gpu(*SOURCES)
def test_it_is_timed(gpu_executor, name):
    result = run_job(gpu_executor, SOFTMAX, SOURCES[name], timing=True, **KEPT)
    assert result.verdict == "correct" and result.timing, result.message
    assert (result.launches.solution, result.launches.own_time_share) == (1, 1)


@on_gpu(*SOURCES)
def test_an_error_is_at_its_line(gpu_executor, name):
    source = SOURCES[name].replace("/ total", "/ totl")
    result = run_job(gpu_executor, SOFTMAX, source)
    assert (result.verdict, result.reason) == ("compile_error", "build_failed"), result.message
    assert "totl" in result.message and "\x1b" not in result.message
    assert name == "nvrtc" or f"line {storing_line(source)}:" in result.message


@on_gpu(*SOURCES)
def test_another_language_than_the_tasks_is_rejected(gpu_executor, name):
    settings = Settings(timing=False)
    job = Job(task="evaluate", problem=SOFTMAX, solution=SOURCES[name], settings=settings)
    result = asyncio.run(gpu_executor.submit(job.model_copy(update={"backend": "triton"})))
    assert (result.verdict, result.reason) == ("rejected", "wrong_backend"), result.message


@on_gpu("cute", "gluon", "tilelang")
def test_its_example_is_correct_and_is_compiled_once(gpu_executor, name):
    job = example_job(BACKENDS[name], "evaluate")
    job = job.model_copy(update={"solution": job.solution + WRONG_IF_ALL_WAS_KEPT})
    first, second = (asyncio.run(gpu_executor.submit(job)) for _ in range(2))
    assert (first.verdict, first.backend) == ("correct", name), first.message
    assert second.reason == "wrong_output", second.message


@on_gpu("cute", "gluon", "tilelang")
def test_it_is_profiled_and_disassembled_down_to_its_lines(gpu_executor, name):
    source = SOURCES[name]
    code = run_job(gpu_executor, SOFTMAX, source, "disassemble", **KEPT)
    assert code.kernels and code.kernels[0].store_widths, (code.failure, code.note)
    assert "// line " in code.excerpt.text
    profile = run_job(gpu_executor, SOFTMAX, source, "profile", **KEPT)
    assert profile.kernels, profile.failure
    # Stalls are sampled, so a kernel this short may have none.
    counters = profile.kernels[0].counters
    assert counters.global_stores.ratio >= 1
    assert all(
        source.split("\n")[hot.line - 1].split()[0] in hot.text for hot in counters.hot_lines
    )


@on_gpu("cute", "gluon", "tilelang")
def test_it_is_exported(name, tmp_path):
    (path,) = kettle.export("core/softmax", SOURCES[name], out=tmp_path, timing=False)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    x = torch.randn(16, 256, device="cuda")
    torch.testing.assert_close(module.ModelNew()(x), x.softmax(dim=-1))
    assert (module.counts.kernel, module.counts.original) == (1, 0)


@on_gpu("cute", "gluon", "tilelang")
def test_the_sanitizer_sees_the_whole_call(gpu_executor, name):
    job = Job(task="sanitize", problem=SOFTMAX, solution=SOURCES[name])
    job = job.model_copy(update={"inspection": Inspection(checks=("memcheck",))})
    found = asyncio.run(gpu_executor.submit(job))
    assert [(run.defects, run.unfinished) for run in found.runs] == [((), None)], found.failure
