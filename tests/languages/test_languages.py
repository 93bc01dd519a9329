"""Each kernel language beyond CUDA and Triton takes core/softmax through every tool."""

import asyncio
import importlib.util
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.cases import run_job

import kettle
from kettle.backends.example_job import example_job
from kettle.backends.table import BACKENDS, JITS, detect_backend, lacking
from kettle.compiler.cutlass import include_folders
from kettle.executor.grader import Grader
from kettle.executor.opening import lending
from kettle.problems.catalog import find_problem
from kettle.records.job import Job, Problem, Settings
from kettle.tools.static_check import check
from kettle.tools.table import call_tool
from kettle.tools.workbench import Workbench
from kettle.wire import protocol, replies
from kettle.worker.link import Link
from kettle.worker.programs import jit
from kettle.worker.tracing.own_calls import OwnCalls

SOFTMAX = find_problem("core/softmax")
GEMM = Problem(
    name="gemm",
    source="""import torch
class Model(torch.nn.Module):
    def forward(self, a, b):
        return a @ b.T
get_inputs = lambda: [torch.randn(512, 256), torch.randn(384, 256)]
get_init_inputs = list
""",
)
SOURCES = {
    file.name.partition(".")[0]: file.read_text()
    for file in sorted(Path(__file__).with_name("softmax").glob("*.py.txt"))
}
NVRTC = ("nvrtc", "cupy", "bindings")  # through torch, CuPy and cuda.bindings
LANGUAGES = ("cute", "gluon", "tilelang")
PACKAGES = {"cute": "cutlass", "gluon": "triton", "tilelang": "tilelang", "cupy": "cupy"}
BACKEND_OF = {name: name for name in SOURCES} | dict.fromkeys(NVRTC, "cuda")
CONSTANTS = {"cute": ("UNROLL", 1, 2), "gluon": ("WIDTH", 1, 4), "tilelang": ("THREADS", 128, 64)}
WITHOUT_KETTLE = """
import sys, torch
sys.modules["kettle"] = None
import {module} as exported
x = torch.randn(16, 256, device="cuda")
torch.testing.assert_close(exported.ModelNew()(x), x.softmax(dim=-1))
assert (exported.counts.kernel, exported.counts.original) == (1, 0)
"""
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
        absent = not importlib.util.find_spec(PACKAGES.get(name, "torch"))
        return [pytest.mark.gpu, pytest.mark.skipif(absent, reason=f"needs {name}")]

    return pytest.mark.parametrize("name", [pytest.param(n, marks=marks(n)) for n in names])


def use(executor, tool, name, source=None, **arguments):
    """As a model does, in a task that names the language."""
    grader = Grader(executor, BACKEND_OF[name], backend_required=True)
    bench = Workbench(grader, SOFTMAX, Settings(baselines=("eager",)))
    return asyncio.run(call_tool(bench, tool, {"kernel_code": source or SOURCES[name]} | arguments))


def storing_line(source):
    return next(n for n, line in enumerate(source.split("\n"), 1) if line.endswith(" stores"))


@pytest.mark.parametrize("name", SOURCES)
def test_it_is_recognised_and_lint_finds_nothing(name):
    backend = BACKENDS[BACKEND_OF[name]]
    assert detect_backend(SOURCES[name]) is backend is detect_backend(backend.example)
    assert check(SOURCES[name], SOFTMAX.source, backend=backend.name) == []
    for example in (backend.example, backend.backward_example):
        assert check(example, example_job(backend, "compile").problem.source) == []


@pytest.mark.parametrize(
    ("name", "old", "new", "code"),
    [
        ("cute", "if not compiled:\n            ", "", "compiled_each_call"),
        ("cute", "compiled[0](", "softmax(", "compiled_each_call"),
        ("nvrtc", "if not kernels:\n            ", "", "compiled_each_call"),
        ("tilelang", "T.reduce_sum(", "T.gemm(", "lower_precision"),
        ("tilelang", "softmax(512)", "print(512)", "unused_kernel"),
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


def test_an_error_of_cute_keeps_only_the_advice_that_a_solution_can_follow():
    useful = "error: no\n  note: solution.py(24)\n  suggestion: Give it\n              a value."
    noise = (
        "\n  suggestion: check CUDA_TOOLKIT_PATH, and\n              more"
        "\ncutlass._mlir.ir.MLIRError: Failure\nerror: #llvm.di_subprogram<"
    )
    assert BACKENDS["cute"].jit.tidy(useful + noise) == useful


def test_compiling_is_not_announced_while_the_judge_cannot_answer():
    sent, proceed = [], protocol.Proceed().model_dump_json()
    link = Link(SimpleNamespace(send=sent.append, receive_with_descriptors=lambda: (proceed, [])))
    started = link.announcer(replies.JitStarted())
    with link.unannounced():
        started()
    assert not sent
    started()
    assert len(sent) == 1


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
    told = use(gpu_executor, "run_correctness", name)
    assert (told.outcome.verdict, told.outcome.backend) == ("correct", BACKEND_OF[name]), told.text
    assert told.outcome.launches.own_time_share == 1
    assert told.outcome.build.seconds > 0


@pytest.mark.parametrize("tool", ["benchmark_kernel", "submit_kernel"])
@on_gpu(*SOURCES)
def test_it_is_timed(gpu_executor, name, tool):
    told = use(gpu_executor, tool, name)
    assert told.outcome.verdict == "correct" and told.outcome.timing, told.text
    assert (told.outcome.launches.solution, told.outcome.launches.own_time_share) == (1, 1)


@on_gpu("cute", "nvrtc")
def test_compiling_in_every_call_is_timed_too(gpu_executor, name):
    kept, least_us = {"cute": ("compiled", 10_000), "nvrtc": ("kernels", 1000)}[name]
    source = SOURCES[name].replace(f"if not {kept}:", f"if not {kept}.clear():")
    told = use(gpu_executor, "benchmark_kernel", name, source)
    assert told.outcome.verdict == "correct" and told.outcome.timing, told.text
    assert told.outcome.timing.solution.call_us > least_us


@on_gpu(*LANGUAGES)
def test_it_is_tuned(gpu_executor, name):
    constant, *values = CONSTANTS[name]
    told = use(gpu_executor, "tune_kernel", name, constants=[{"name": constant, "values": values}])
    assert [each.verdict for each in told.variants] == ["correct"] * 2, told.text
    assert all(each.time_us for each in told.variants), told.text


@on_gpu(*SOURCES)
def test_an_error_is_at_its_line(gpu_executor, name):
    source = SOURCES[name].replace("/ total", "/ totl")
    told = use(gpu_executor, "compile_kernel", name, source)
    assert told.outcome.failure.verdict == "compile_error", told.text
    assert "totl" in told.text and "\x1b" not in told.text
    assert name in NVRTC or f"line {storing_line(source)}:" in told.text


@on_gpu(*SOURCES)
def test_another_language_than_the_tasks_is_rejected(gpu_executor, name):
    settings = Settings(timing=False)
    job = Job(task="evaluate", problem=SOFTMAX, solution=SOURCES[name], settings=settings)
    result = asyncio.run(gpu_executor.submit(job.model_copy(update={"backend": "triton"})))
    assert (result.verdict, result.reason) == ("rejected", "wrong_backend"), result.message


@on_gpu(*LANGUAGES)
def test_its_example_is_correct_and_is_compiled_once(gpu_executor, name):
    job = example_job(BACKENDS[name], "evaluate")
    job = job.model_copy(update={"solution": job.solution + WRONG_IF_ALL_WAS_KEPT})
    first, second = (asyncio.run(gpu_executor.submit(job)) for _ in range(2))
    assert (first.verdict, first.backend) == ("correct", name), first.message
    assert second.reason == "wrong_output", second.message


@on_gpu(*LANGUAGES)
def test_its_backward_example_leaves_nothing_to_pytorch(gpu_executor, name):
    job = example_job(BACKENDS[name].with_backward, "evaluate")
    result = run_job(gpu_executor, job.problem, job.solution, backward=True, strict=True)
    assert (result.verdict, result.backend) == ("correct", name), result.message


@on_gpu(*LANGUAGES)
def test_it_is_disassembled_down_to_its_lines(gpu_executor, name):
    told = use(gpu_executor, "disassemble_kernel", name)
    assert told.outcome.kernels and told.outcome.kernels[0].store_widths, told.text
    assert "// line " in told.outcome.excerpt.text


@on_gpu(*LANGUAGES)
def test_it_is_profiled_down_to_its_lines(gpu_executor, name):
    told = use(gpu_executor, "profile_kernel", name)
    assert told.outcome.kernels and (counters := told.outcome.kernels[0].counters), told.text
    assert counters.global_stores.ratio >= 1
    # Stalls are sampled, so a kernel this short may have none.
    lines = SOURCES[name].split("\n")
    assert all(lines[hot.line - 1].split()[0] in hot.text for hot in counters.hot_lines)


@on_gpu(*LANGUAGES)
def test_the_sanitizer_names_the_line_of_a_stray_store(gpu_executor, name):
    source = SOURCES[name].replace("out[row,", "out[row + 1000000,")
    source = source.replace("out + at,", "out + at + 256000000,")
    unguarded = '@tilelang.jit(pass_configs={"tl.disable_safe_memory_legalize": True})'
    source = source.replace("@tilelang.jit", unguarded)
    told = use(gpu_executor, "sanitize_kernel", name, source, checks=["memcheck"])
    lines = {line for run in told.outcome.runs for each in run.defects for line in each.lines}
    assert lines == {storing_line(source)}, told.text


@on_gpu(*LANGUAGES)
def test_its_export_needs_no_kettle(gpu_executor, name, tmp_path):
    with lending(gpu_executor):
        (path,) = kettle.export("core/softmax", SOURCES[name], out=tmp_path, timing=False)
    command = [sys.executable, "-c", WITHOUT_KETTLE.format(module=path.stem)]
    done = subprocess.run(command, cwd=path.parent, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
@pytest.mark.skipif(not include_folders(), reason="needs the extra cutlass")
@pytest.mark.parametrize("beside_torch", [False, True], ids=["apart", "beside_torch"])
def test_a_cutlass_gemm_runs_on_hoppers_own_instructions(gpu_executor, beside_torch):
    if asyncio.run(gpu_executor.machine()).device.gpu.capability != (9, 0):
        pytest.skip("needs an H100 or H200")
    source = Path(__file__).with_name("cutlass_gemm.py.txt").read_text()
    source = source.replace("GLUE, GEMM", "DECLARATION, GEMM + GLUE") if beside_torch else source
    result = run_job(gpu_executor, GEMM, source, precision="bf16")
    assert (result.verdict, result.backend) == ("correct", "cuda"), result.message
    assert bool(result.build.fallback_reason) == beside_torch
    code = run_job(gpu_executor, GEMM, source, "disassemble", precision="bf16")
    assert code.build.path == "cached" and code.kernels[0].architecture == "sm_90a"
    assert code.kernels[0].tensor_instructions
