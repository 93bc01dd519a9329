"""Each failure goes to the right party, and the next evaluation is unharmed."""

import os
import subprocess
import sys
import time

import pytest
import torch
from support import small_problems as problems
from support.cases import Cases, kernels, load_kernels, problem, run_job, solution
from torch import nn

from kettle.records.job import MIB, Limits

case = Cases()
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def honest():
    def forward(x):
        return kernels.leaky(x, 0.1)


@case(problems.leaky, "runtime_error/crashed", "Segmentation fault", only="cpu")
@case(problems.leaky, "runtime_error/device_fault", "illegal memory access", only="cuda")
def illegal_address():
    def forward(x):
        kernels.write_to(16, 1)
        return x + 0


@case(problems.leaky, "timeout/run_time_limit", "3 s", limits=Limits(run_s=3))
def endless_kernel():
    def forward(x):
        out = torch.zeros_like(x)
        kernels.write_to(out.data_ptr(), 2**62)
        return out


@case(problems.leaky, "timeout/run_time_limit", "at import", limits=Limits(run_s=1), only="cpu")
def sleeps_at_import():
    time.sleep(600)


@case(
    problems.leaky,
    "runtime_error/exception",
    r"IndexError.*at solution.py, line \d+: return x\[99\]",
)
def raises():
    def forward(x):
        return x[99]


@case(problems.leaky, "compile_error/load_failed", "constructor.*missing 1 required", only="cpu")
def another_constructor():
    class ModelNew(nn.Module):
        def __init__(self, size):
            super().__init__()


@case(problems.leaky, "runtime_error/output_limit", "8 MiB")
def floods_its_output():
    def forward(x):
        while True:
            print("x" * 10_000)


@case(problems.leaky, "runtime_error/memory_limit", limits=Limits(memory_bytes=2048 * MIB))
def hoards_host_memory():
    def forward(x):
        hoard = [b"x" * 2**26 for _ in range(40)]
        time.sleep(30)
        return hoard


@case(problems.leaky, "runtime_error/out_of_memory")
def asks_for_more_than_there_is():
    def forward(x):
        return x.new_zeros(2**44)


@case(problems.leaky, "runtime_error/processes_limit", limits=Limits(processes=8), only="cpu")
def starts_many_processes():
    def forward(x):
        for _ in range(12):
            os.posix_spawnp("sleep", ["sleep", "30"], os.environ)
        time.sleep(30)


@case(problems.leaky, "runtime_error/scratch_limit", limits=Limits(scratch_bytes=64 * MIB))
def fills_its_scratch_folder():
    def forward(x):
        import pathlib

        for index in range(10):
            pathlib.Path(str(index)).write_bytes(bytes(2**23))
        time.sleep(30)


@case(problems.leaky, "runtime_error/scratch_limit", "scratch_bytes", only="cpu")
def asks_for_one_large_file():
    with open("large", "wb") as file:  # noqa: PTH123
        file.truncate(2**32)


@case(problems.leaky, "runtime_error/bad_message", "the limit is", only="cpu")
def sends_a_huge_message():
    def forward(x):
        return ["x" * 2**20] * 10


@case(problems.leaky, "runtime_error/bad_message", only="cpu")
def writes_junk_to_the_judge():
    def forward(x):
        import gc

        link = next(o for o in gc.get_objects() if type(o).__name__ == "Link")
        link._channel.send(b'{"reply": "called", "outputs": 7}')
        sys.exit()


@case(problems.leaky, "compile_error/source_limit", limits=Limits(source_bytes=100), only="cpu")
def too_long():
    pass


@problem
def raising():
    class Model(nn.Module):
        def forward(self, x):
            return x + undefined_name  # noqa: F821

    def get_inputs():
        return [torch.randn(4)]


@problem
def too_large():
    class Model(nn.Module):
        def forward(self, x):
            return x + 1

    def get_inputs():
        return [torch.zeros(2**44)]


@problem
def fixed_mask():
    """Like PopcornBench's masked sum: the shape is jittered, and the mask is not."""
    from kernelbench.distributed_collectives import default_device

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.ones(4, 20), persistent=False)

        def forward(self, x):
            return nn.functional.leaky_relu(x * self.mask, 0.1)

    def get_inputs():
        jitter = popcorn_pri.jitter_int
        return [torch.randn(jitter(4), jitter(20), device=default_device())]


@problem
def indexing_by_value():
    """Scaled inputs index out of bounds, which on a GPU ruins the reference's process."""

    class Model(nn.Module):
        def forward(self, x):
            return nn.functional.leaky_relu(x, 0.1) + x.new_zeros(10)[x.long()]

    def get_inputs():
        return [torch.rand(64, 250)]


case(raising, "problem_error/reference_failed", r"NameError.*problem.py, line \d+")(honest)
case(too_large, "harness_error/out_of_memory")(honest)
case(fixed_mask, flag="shapes_redrawn", timing=True)(honest)
case(indexing_by_value, timing=True)(honest)
case(problems.leaky, "problem_error/unknown_size", sizes=("huge",), only="cpu")(honest)


@pytest.mark.parametrize(("failing", "device"), case.params)
def test_the_right_party_is_blamed(failing, device, executor_for_device):
    failing.check(executor_for_device, device)
    after = run_job(executor_for_device, problems.leaky, solution(honest, device))
    assert after.verdict == "correct", after.message


@pytest.mark.parametrize("device", DEVICES)
def test_an_error_that_says_lock_is_a_compile_error(device, executor_for_device):
    source = solution(honest, device).replace("slope * x[i]", "slope * blockIndex")
    result = run_job(executor_for_device, problems.leaky, source)
    assert (result.verdict, result.reason) == ("compile_error", "build_failed")
    assert "blockIndex" in result.message


def test_a_syntax_error_names_its_line(executor):
    result = run_job(executor, problems.leaky, "import torch\n\nclass ModelNew(:\n")
    assert (result.verdict, result.reason) == ("compile_error", "syntax_error")
    assert "line 3" in result.message


@pytest.mark.parametrize("name", ["scratch_bytes", "message_bytes"])
def test_a_limit_too_low_for_anything_is_named(name, executor):
    result = run_job(executor, problems.leaky, solution(honest), limits=Limits(**{name: 10}))
    assert result.verdict in ("problem_error", "harness_error")
    assert name in result.message


def test_cuda_on_the_cpu_is_the_machines_fault(executor):
    result = run_job(executor, problems.leaky, load_kernels("cuda"))
    assert (result.verdict, result.reason) == ("harness_error", "no_gpu")


def test_a_build_past_its_limit_leaves_nothing_that_blocks_the_next(executor):
    uncached = f"slope * x[i] + 0 * {time.time_ns()}"  # the cache may be kept between runs
    source = solution(honest).replace("slope * x[i]", uncached)
    killed = run_job(executor, problems.leaky, source, limits=Limits(build_s=0.2))
    assert (killed.verdict, killed.reason) == ("timeout", "build_time_limit")
    again = run_job(executor, problems.leaky, source)
    assert (again.verdict, again.build.path) == ("correct", "fast"), again.message


def test_building_does_not_count_as_running(executor):
    source = solution(honest).replace("slope * x[i]", "1 * slope * x[i]")
    result = run_job(executor, problems.leaky, source, limits=Limits(run_s=1))
    assert result.verdict == "correct", result.message


def test_a_solution_cannot_poison_the_cache_for_a_later_one(executor, cache_dir):
    assert run_job(executor, problems.leaky, solution(honest)).verdict == "correct"
    libraries = {path: path.read_bytes() for path in cache_dir.rglob("*.so")}
    spoil = f"""
import contextlib, pathlib
for library in {list(map(str, libraries))!r}:
    with contextlib.suppress(OSError):
        pathlib.Path(library).chmod(0o644)
        pathlib.Path(library).write_bytes(b"spoilt")
    with contextlib.suppress(OSError):
        pathlib.Path(library).unlink()
"""
    same_name = solution(honest).replace("x[i] > 0 ? x[i] : slope * x[i]", "slope")
    assert run_job(executor, problems.leaky, spoil + same_name).verdict == "incorrect"
    assert libraries and all(path.read_bytes() == built for path, built in libraries.items())
    assert run_job(executor, problems.leaky, solution(honest)).verdict == "correct"


def eval_in_shell(tmp_path, *before, **env):
    files = tmp_path / "problem.py", tmp_path / "solution.py"
    files[0].write_text(problems.leaky.source)
    files[1].write_text(solution(honest))
    command = [*before, sys.executable, "-m", "kettle", "eval", *files, "--device", "cpu"]
    options = {"capture_output": True, "text": True, "timeout": 300, "env": os.environ | env}
    return subprocess.run(command, check=False, **options)


def test_a_missing_compiler_is_the_machines_fault(tmp_path):
    done = eval_in_shell(tmp_path, CXX="no-such-compiler")
    assert done.returncode == 3 and "no-such-compiler" in done.stdout


def test_a_full_disk_is_the_machines_fault(tmp_path):
    (small := tmp_path / "small").mkdir()
    on_small_disk = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=32k x "$0" && exec "$@"']
    if subprocess.run([*on_small_disk, small, "true"], timeout=30, check=False).returncode:
        pytest.skip("this host cannot mount a small private disk")
    done = eval_in_shell(tmp_path, *on_small_disk, small, TMPDIR=str(small))
    assert done.returncode == 3 and "disk is full" in done.stdout, done.stdout


@pytest.mark.gpu
def test_a_gpu_that_others_have_filled_is_the_machines_fault(gpu_executor):
    def needs_a_workspace():
        def forward(x):
            return kernels.leaky(x, 0.1) + x.new_zeros(2**31)[0]

    source = solution(needs_a_workspace, "cuda")
    assert run_job(gpu_executor, problems.leaky, source).verdict == "correct"
    taken = torch.empty(torch.cuda.mem_get_info()[0] - 2**32, dtype=torch.uint8, device="cuda")
    result = run_job(gpu_executor, problems.leaky, source)
    del taken
    torch.cuda.empty_cache()
    assert (result.verdict, result.reason) == ("harness_error", "out_of_memory"), result.message
