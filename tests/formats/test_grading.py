"""Other benchmarks' problems and solutions, through the judge."""

import asyncio
import json
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import save_file
from support import benchmarks
from support.benchmarks import CASES, KERNEL, MATRIX, grade, manifest, sol, write
from support.episodes import play
from support.model_wire import Chat, Say

from kettle.agent.solution_kinds import solution_kind
from kettle.authoring.export import export_best
from kettle.authoring.export.candidates import find_offers
from kettle.backends.table import BACKENDS
from kettle.cli.traces import write_traces
from kettle.executor.grader import Grader
from kettle.problems.catalog import find_problem
from kettle.problems.formats.table import FORMATS
from kettle.records.job import Job, Settings
from kettle.report.site import write_report

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
NATIVE = {"cpu": "cpp", "cuda": "cuda"}


def both(result):
    return result.reason or result.verdict, result.format_verdict and result.format_verdict.passed


def example(form, device):
    return solution_kind(FORMATS[form], BACKENDS[NATIVE[device]]).example


@pytest.mark.parametrize("device", DEVICES)
def test_destinations_arrive_zeroed_in_a_solution_of_several_files(executor_for_device, tmp_path):
    adding = "from .kernel import gap\ndef fill(b, a, out):\n    gap(a, b, out, add=True)\n"
    sources = {"fast/kernel.py": KERNEL, "fast/main.py": adding}
    write(tmp_path, sol() | {"solution.json": manifest(sources, "fast/main.py::fill")})
    result = grade(executor_for_device, tmp_path, tmp_path / "solution.json")
    assert both(result) == ("correct", True), result.message
    assert (result.backend, [row.name for row in result.workloads]) == ("triton", ["1", "2"])
    assert result.inputs[-1] == ("float32[5, 8]",) * 3


def test_the_two_verdicts_can_differ_either_way(executor, tmp_path):
    close = f"{KERNEL}def run(b, a):\n    return gap(a, b) * (1.005 if len(a) == 3 else SECOND)\n"
    write(tmp_path, sol())
    assert both(grade(executor, tmp_path, f"{close}SECOND = 1.005")) == ("wrong_output", True)
    # kettle stops at the first workload, and their rule fails only at the second.
    assert both(grade(executor, tmp_path, f"{close}SECOND = 1.1")) == ("wrong_output", False)
    write(tmp_path, sol([CASES[0] | {"tolerance": {"max_atol": 0, "max_rtol": 1e-9}}]))
    assert both(grade(executor, tmp_path, close.replace("1.005", "1.000001"))) == ("correct", False)


def test_an_error_names_the_file_and_its_line(executor, tmp_path):
    files = {
        "solution.py": "from util import run\nrun = run",
        "util.py": "\ndef run(b, a):\n 1 / 0",
    }
    result = grade(executor, write(tmp_path / "p", sol()), write(tmp_path / "s", files))
    assert result.reason == "exception" and "at util.py, line 3: 1 / 0" in result.message


def test_a_kernel_for_another_card_is_not_blamed_for_failing(executor, tmp_path):
    def reason(*cards):
        failing = manifest({"kernel.py": "raise OSError"}, target_hardware=cards)
        return grade(executor, write(tmp_path, sol()), failing).reason

    assert (reason("B200"), reason("B200", "LOCAL")) == ("no_hardware", "load_failed")


def test_stored_custom_and_scalar_inputs_reach_the_reference(executor, tmp_path):
    reference = """
import torch
def get_inputs(axes, device):
    return {"pages": torch.arange(axes["rows"], device=device), "gain": 0.5}
def run(pages, gain):
    assert pages.tolist() == [0, 1, 2] and gain == 0.5
    return pages * gain, len(pages)
"""
    stored = {"type": "safetensors", "path": "data/set/blob/pages.safetensors", "tensor_key": "p"}
    inputs = [
        {"pages": stored, "gain": {"type": "scalar", "value": 0.5}},
        {"pages": {"type": "custom"}, "gain": {"type": "custom"}},
    ]
    number = {"shape": None, "dtype": "float32"}
    files = sol(
        [{"axes": {"rows": 3}, "inputs": each} for each in inputs],
        inputs={"pages": {"shape": ["rows"], "dtype": "int64"}, "gain": number},
        outputs={"out": MATRIX | {"shape": ["3"]}, "count": number},
        reference=reference,
        custom_inputs_entrypoint="get_inputs",
    )
    write(
        tmp_path, files | {"blob/pages.safetensors": "version https://git-lfs.github.com/spec/v1"}
    )
    missing = grade(executor, tmp_path, "", "check_problem").failure
    assert (missing.verdict, missing.reason) == ("problem_error", "missing_file")
    assert "pages.safetensors" in missing.message and "git lfs pull" in missing.message
    save_file({"p": torch.arange(3)}, tmp_path / "blob/pages.safetensors")
    assert grade(executor, tmp_path, "", "check_problem").failure is None


@pytest.mark.parametrize("device", DEVICES)
def test_an_episode_asks_for_an_extension_which_is_timed_and_traced(
    executor_for_device, tmp_path, device
):
    write(tmp_path, benchmarks.flashinfer())
    problem = find_problem(str(tmp_path / "definitions/elementwise/gap.json"))
    reply = Say(text=f"Here:\n```cpp\n{example('flashinfer', device)}```")
    run = tmp_path / "run"
    played = play(executor_for_device, run, Chat, [reply], problem=problem, tools="one_shot")
    started, result = played.events[0], played.ended.result
    assert example("flashinfer", device) in started.system_prompt
    assert "load_inline" not in started.system_prompt and "- 2: rows=5" in started.user_prompt
    assert started.problem == problem and both(result) == ("correct", True), result.message
    page = write_report([run], run / "report")
    assert any("workload.jsonl" in each.read_text() for each in page.parent.rglob("*.html"))
    if result.lacks_quiet_timing:
        pytest.skip("the machine is too busy to time")

    speedups = [timing.speedup for timing in result.timings]
    assert result.format_verdict.score == pytest.approx(sum(speedups) / 2)
    job, path = Job(task="evaluate", problem=problem), tmp_path / "traces.jsonl"
    path.write_text("{}")
    asyncio.run(write_traces(path, "mine", job, result, Grader(executor_for_device)))
    kept, *traces = map(json.loads, path.read_text().splitlines())
    assert (kept, [trace["workload"] for trace in traces]) == ({}, CASES)
    assert [t["evaluation"]["performance"]["speedup_factor"] for t in traces] == speedups


def test_each_workload_gets_its_own_trace_after_a_failure(executor, tmp_path):
    problem = find_problem(str(write(tmp_path, sol())))
    source = f"{KERNEL}def run(b, a):\n    return gap(a, b)[:2] if len(a) == 3 else gap(a, b) + 1\n"
    job = Job(task="evaluate", problem=problem, solution=source, settings=Settings(timing=False))
    result, path = asyncio.run(executor.submit(job)), tmp_path / "traces.jsonl"
    asyncio.run(write_traces(path, "mine", job, result, Grader(executor)))
    first, second = (json.loads(line)["evaluation"] for line in path.read_text().splitlines())
    assert (first["status"], first["correctness"]) == ("INCORRECT_SHAPE", None)
    assert (second["status"], second["performance"]) == ("INCORRECT_NUMERICAL", None)
    assert second["correctness"]["max_absolute_error"] == pytest.approx(1, abs=1e-4)


def test_a_kernel_is_exported_as_their_solution(executor, tmp_path):
    def export(source):
        given = Settings(sizes=("1",))
        (offers,) = find_offers(write(tmp_path, sol()), source, given).values()
        arguments = offers, tmp_path / "out", lambda _: executor, None, given
        return asyncio.run(export_best(*arguments, overwrite=True, form="sol"))

    source = f"{KERNEL}def run(b, a, out):\n    gap(a, b, out)\n"
    assert "blocks `load_inline`" in export(BACKENDS["cpp"].function_example).warnings[0]
    assert export(source.replace("gap * gap", "gap")).module is None
    assert not (tmp_path / "out").exists()
    written = json.loads(export(source).module.read_text())
    assert (written["definition"], written["sources"][0]["content"]) == ("gap", source)
    assert written["spec"] == {
        "entry_point": "kernel.py::run",
        "destination_passing_style": True,
        "languages": ["triton"],
        "target_hardware": ["LOCAL"],
    }
    declared = manifest({"kernel.py": source}, languages=["pytorch", "triton"])
    assert json.loads(export(declared).module.read_text())["spec"]["languages"][0] == "pytorch"


@pytest.mark.parametrize("device", DEVICES)
def test_gpu_modes_checker_stands_beside_the_verdict(executor_for_device, tmp_path):
    task = write(tmp_path, benchmarks.GPU_MODE) / "gap_py"
    source = f"from task import input_t\n{KERNEL}def custom_kernel(data):\n    return gap(*data)"
    for factor, expected in [("", ("correct", True)), (" * 1.1", ("wrong_output", False))]:
        result = grade(executor_for_device, task, source + factor, sizes=["test-1"])
        assert both(result) == expected, result.message
        assert "degenerate_problem" not in result.flags  # each draw has a seed of its own


def test_a_checker_that_needs_no_reference_decides(executor, tmp_path):
    either_sign = """
def check_implementation(data, output):
    return "" if close(output.abs(), (data[0] - data[1]) ** 2) else "too far"
"""
    files = dict(benchmarks.GPU_MODE)
    files["gap_py/reference.py"] += either_sign
    task, source = (
        write(tmp_path, files) / "gap_py",
        f"{KERNEL}custom_kernel = lambda d: gap(*d) * ",
    )
    assert both(grade(executor, task, f"{source}-1", sizes=["test-1"])) == ("correct", True)
    assert "too far" in grade(executor, task, f"{source}2", sizes=["test-1"]).message


WITH_A_CACHE = """
import torch

class Cache(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("rows", torch.zeros(2, size, device="cuda"))
        self.layer, self.filled = torch.nn.Linear(size, size, device="cuda"), 0

    def forward(self, row):
        self.rows[self.filled] = row
        self.filled += 1
        return self.rows

def generate_input(size, seed):
    cache = Cache(size)
    cache(torch.randn(size, device="cuda"))
    return torch.randn(size, device="cuda"), cache

def ref_kernel(data):
    return data[1]((data[0] - data[1].layer.bias) ** 2)

def check_implementation(data, output):
    return torch.allclose(output, ref_kernel(data)), "not close"
"""


@pytest.mark.parametrize("device", DEVICES)
def test_a_module_among_the_inputs_is_new_for_each_call(executor_for_device, tmp_path):
    task = write(tmp_path, benchmarks.GPU_MODE | {"gap_py/reference.py": WITH_A_CACHE}) / "gap_py"
    source = f"{KERNEL}custom_kernel = lambda data: data[1](gap(data[0], data[1].layer.bias))"
    result = grade(executor_for_device, task, source, sizes=["test-1"])
    assert both(result) == ("correct", True), result.message


def test_what_cannot_run_here_is_never_the_solutions_fault(executor, tmp_path):
    files = benchmarks.GPU_MODE | benchmarks.flashinfer()
    files["gap_py/task.yml"] = files["gap_py/task.yml"].replace('"size": 7', '"world_size": 8')
    write(tmp_path, files)
    ranks = grade(executor, tmp_path / "gap_py", "")
    idle = grade(executor, tmp_path / "definitions/elementwise/idle.json", "")
    assert ranks.verdict == "harness_error" and "--world-size 8" in ranks.message
    assert idle.verdict == "problem_error" and "has no workloads" in idle.message


@pytest.mark.parametrize("device", DEVICES)
def test_only_kernelbench_com_takes_a_solution_named_model(executor_for_device, tmp_path):
    folder = write(tmp_path, benchmarks.KERNELBENCH_COM) / "01_gap"
    source = (folder / "solution.py").read_text(encoding="utf-8-sig")
    result = grade(executor_for_device, folder, f"{source}\n# torch.square")
    assert both(result) == ("correct", False), result.message
    assert result.inputs == (("float32[3, 8]",), ("float32[2, 16]",))
    assert result.eval_mode and "degenerate_problem" not in result.flags
    assert both(grade(executor_for_device, folder, folder, sizes=["1"])) == ("correct", True)
    (folder / "problem.yaml").unlink()
    assert grade(executor_for_device, folder / "reference.py", source).reason == "no_model_new"


BACKWARD = """
@triton.jit
def slope_kernel(x, centre, upstream, out, n, width):
    i = tl.arange(0, 64)
    gap = tl.load(x + i, i < n) - tl.load(centre + i % width)
    tl.store(out + i, 2 * gap * tl.load(upstream + i, i < n), i < n)

def backward(x, centre, upstream):
    out = torch.empty_like(x)
    slope_kernel[(1,)](x, centre, upstream, out, x.numel(), len(centre))
    return out, -out.sum(0)
"""


@pytest.mark.parametrize("device", DEVICES)
def test_robust_kbench_takes_a_function_for_either_pass(executor_for_device, tmp_path):
    folder, one = write(tmp_path, benchmarks.ROBUST) / "gap", {"sizes": ["multi-1"]}
    forward = grade(
        executor_for_device, folder / "func_forward.py", f"{KERNEL}forward = gap", **one
    )
    assert both(forward) == ("correct", True), forward.message
    task, right = folder / "func_backward.py", KERNEL + BACKWARD
    backward = grade(executor_for_device, task, right, **one)
    assert both(backward) == ("correct", True), backward.message
    wrong = grade(executor_for_device, task, right.replace("-out", "out"), **one)
    assert both(wrong) == ("wrong_output", False) and "['centre'] is wrong" in wrong.message


def test_robust_kbench_does_not_mind_a_leading_axis_of_one(executor, tmp_path):
    task = write(tmp_path, benchmarks.ROBUST) / "gap/func_forward.py"
    for axis, passes in [("[None]", True), ("[None] + 1", False), ("[:, None]", False)]:
        source = f"{KERNEL}forward = lambda x, centre: gap(x, centre){axis}"
        assert both(grade(executor, task, source, sizes=["single-1"])) == ("wrong_shape", passes)


def test_a_model_that_takes_no_values_is_given_none(executor, tmp_path):
    def failure(parameters):
        files = dict(benchmarks.ROBUST)
        files["gap/func_forward.py"] = files["gap/func_forward.py"].replace(
            "self, width, spread=1.0):", f"{parameters}):\n        width, spread = 8, 1"
        )
        task = write(tmp_path, files) / "gap/func_forward.py"
        return grade(executor, task, "", "check_problem", sizes=["single-1"]).failure

    assert failure("self") is None
    assert "unexpected keyword argument 'width'" in failure("self, wdith=8").message


TVM_FFI = """
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

void gap(tvm::ffi::TensorView b, tvm::ffi::TensorView a, tvm::ffi::TensorView out) {
  const float *x = (float*)a.data_ptr(), *y = (float*)b.data_ptr();
  float* z = (float*)out.data_ptr();
  for (int64_t i = 0; i < a.numel(); ++i) z[i] = (x[i] - y[i]) * (x[i] - y[i]);
}
TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, gap);
"""


def test_tvm_ffi_binds_a_solution_or_is_asked_for(executor, tmp_path):
    source = manifest({"gap.cc": TVM_FFI}, "gap.cc::run", languages=[], language="cpp")
    result = grade(executor, write(tmp_path, sol()), source, sizes=["1"])
    if find_spec("tvm_ffi"):
        assert both(result) == ("correct", True), result.message
    else:
        assert result.reason == "no_package" and "pip install apache-tvm-ffi" in result.message
