"""What an old kernel or a broken toolchain does is never the solution's fault."""

import asyncio
import importlib.util

import pytest
from support.old_hosts import pretend

from kettle.backends.example_job import example_job
from kettle.backends.table import BACKENDS
from kettle.executor.local import LocalExecutor
from kettle.executor.pool import require_confinement

pytestmark = pytest.mark.filterwarnings("ignore::kettle.executor.local.SandboxWarning")
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

# What a compilation does on a GPU, and the interpreter does not.
FILLS_THE_CACHE = """
stored = triton.runtime.cache.get_cache_manager("00").put(b"code", "kernel.cubin")
assert open(stored, "rb").read() == b"code"
"""
USES_A_QUEUE = """
import multiprocessing
queue = multiprocessing.get_context("fork").SimpleQueue()
with multiprocessing.Lock() as held:
    multiprocessing.get_context("fork").Process(target=queue.put, args=[7]).start()
    assert held and queue.get() == 7
"""


def grade(executor, backend, edit=str, steps=None):
    job = example_job(BACKENDS[backend], "evaluate")
    job = job.model_copy(update={"solution": edit(job.solution)})
    return asyncio.run(executor.submit(job, None if steps is None else steps.append))


@needs_triton
@pytest.mark.parametrize(
    ("device", "namespaces"),
    [("cpu", False), *(pytest.param("cuda", x, marks=pytest.mark.gpu) for x in (False, True))],
)
def test_all_works_under_the_first_landlock(tmp_path, monkeypatch, device, namespaces):
    """Without namespaces, this is Docker's default on Ubuntu 22.04."""
    pretend(monkeypatch, tmp_path, landlock=1, namespaces=namespaces)
    extra = USES_A_QUEUE if device == "cpu" else ""  # a process that uses CUDA should not fork
    with LocalExecutor(device) as executor:
        machine = asyncio.run(executor.machine())
        results = [
            grade(executor, "triton", lambda source: source + FILLS_THE_CACHE + extra),
            grade(executor, "cpp" if device == "cpu" else "cuda"),
        ]
    assert [result.verdict for result in results] == ["correct"] * 2, results
    assert namespaces or "namespaces" in machine.sandbox_missing
    if "landlock" in machine.sandbox:
        require_confinement(machine)


def test_a_broken_compiler_and_a_broken_triton_are_the_machines_fault(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    compiler = tmp_path / "bin/c++"
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *check.cpp*|*-print-*) exec g++ "$@";; esac\n'
        'echo "g++: fatal error: cannot execute as: No such file or directory" >&2; exit 1\n'
    )
    compiler.chmod(0o755)
    (tmp_path / "dist-packages/triton").mkdir(parents=True)
    (tmp_path / "dist-packages/triton/__init__.py").write_text("assert 0, 'no libcuda.so'")
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "dist-packages"), prepend=":")
    with LocalExecutor("cpu", cache_dir=tmp_path / "cache") as executor:
        for backend, cause in (("cpp", "cannot execute as"), ("triton", "no libcuda.so")):
            result = grade(executor, backend)
            assert (result.verdict, result.reason) == ("harness_error", "machine_fault")
            assert cause in result.message and "kettle doctor" in result.message


@pytest.mark.parametrize(
    ("backend", "old", "new"),
    [
        ("cpp", '"-O3"', '"-O3", "-fno-such-flag"'),
        ("cpp", 'r"""', 'r"""#include <cuda_runtime_api_.h>'),
        pytest.param(
            "triton", "@triton.jit", "raise OSError(18, 'cross-device link')", marks=needs_triton
        ),
    ],
)
def test_a_solution_cannot_fake_it(executor, backend, old, new):
    result = grade(executor, backend, lambda source: source.replace(old, new))
    assert result.verdict == "compile_error", result.message


def test_what_load_builds_in_the_worker_is_on_the_time_for_building(executor):
    build = """
open("own.cpp", "w").write("int own;")
torch.utils.cpp_extension.load("own", ["own.cpp"], extra_ldflags=["-L."], is_python_module=False)
"""
    steps = []
    result = grade(executor, "cpp", lambda source: source + build, steps)
    assert result.verdict == "correct", result.message
    assert "Compiling a kernel" in steps
