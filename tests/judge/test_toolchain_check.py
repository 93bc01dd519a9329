"""Which failures are worth the seconds that building the example takes."""

import pytest

from kettle.backends.example_job import example_job
from kettle.backends.table import BACKENDS
from kettle.compiler.diagnostics.parsing import parse_diagnostics
from kettle.compiler.errors import CompileError
from kettle.judge.toolchain_check import ToolchainCheck
from kettle.records.job_record import Build, Failure
from kettle.records.result import Compilation

FAILED = Compilation(failure=Failure(verdict="compile_error", reason="build_failed", message=""))


@pytest.mark.parametrize(
    ("log", "by_stock", "stock_builds"),
    [
        ("main.cpp:3:1: error: expected ';'", True, []),
        ("main.cpp:1:1: fatal error: omp.h: No such file or directory", False, [False]),
        ("nvcc fatal   : Unsupported gpu architecture 'compute_120'", False, [False]),
        ("/x/host_config.h:9:2: error: #error unsupported GNU version", True, [False, True]),
    ],
)
def test_only_a_doubtful_error_is_checked_and_only_once(log, by_stock, stock_builds):
    check, ran = ToolchainCheck("cuda"), []
    job = example_job(BACKENDS["cuda"], "compile")
    builds = [CompileError(parse_diagnostics(log), {}, by_stock=by_stock)]
    for _ in range(2):
        assert (
            check.reviewed(job, FAILED, builds, lambda j: ran.append(j) or Compilation()) == FAILED
        )
    assert [example.settings.stock_build for example in ran] == stock_builds


def test_an_error_of_nvrtc_does_not_depend_on_nvcc():
    job = example_job(BACKENDS["cuda"], "compile")
    by_nvrtc = "import torch\ntorch.cuda._compile_kernel('__global__ void k() { no; }', 'k')\n"
    failed = FAILED.model_copy(update={"build": Build(seconds=0.1)})
    for source, fault in ((job.solution, True), (by_nvrtc, False)):
        job = job.model_copy(update={"solution": source})
        reviewed = ToolchainCheck("cuda").reviewed(job, failed, [], lambda _: FAILED)
        assert reviewed.failure.reason == ("machine_fault" if fault else "build_failed")


def test_the_examples_wait_for_the_device_counts_as_waiting():
    job = example_job(BACKENDS["triton"], "compile")
    failed, example = FAILED.after_waiting(1), Compilation().after_waiting(9)
    reviewed = ToolchainCheck("cuda").reviewed(job, failed, [], lambda _: example)
    assert (reviewed.failure, reviewed.spent.queue_s) == (FAILED.failure, 10)
