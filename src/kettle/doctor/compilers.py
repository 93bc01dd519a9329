"""The compilers, each tried inside the sandbox, as a judge would run it."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from kettle.compiler.toolchain import Toolchain
from kettle.doctor.check import Check, ProgramFailed, Status, lacking, likely_cause, ok
from kettle.records.job import Limits
from kettle.sandbox.command import Command
from kettle.sandbox.sandbox import Sandbox

_TIMEOUT_S = 300
_OPENMP_PROGRAM = "#include <Python.h>\n#include <omp.h>\nint f() { return omp_get_max_threads(); }"


def check_compiler(toolchain: Toolchain) -> Check:
    build = (*toolchain.compiler, toolchain.standard, *toolchain.include_flags(with_cuda=False))
    build += ("-shared", "-fPIC", "-x", "c++", "probe.cu", "-o", "probe.so")
    with _sandbox() as sandbox:
        try:
            _run(sandbox, toolchain, "#include <Python.h>\n#include <string_view>\n", *build)
            version = _run(sandbox, toolchain, "", *toolchain.compiler, "--version").split("\n")[0]
        except ProgramFailed as error:
            found = f"{toolchain.compiler[0]} cannot build in the sandbox: {error}"
            return lacking("compiler", "failed", found, "Install a recent g++, or name one in CXX.")
        try:
            _run(sandbox, toolchain, _OPENMP_PROGRAM, *build, "-fopenmp")
        except ProgramFailed as error:
            found = f"{version} lacks OpenMP, which most C++ kernels use: {error}"
            remedy = "Use g++, or install libomp-dev for clang."
            return lacking("compiler", "warning", found, remedy)
    return ok("compiler", version)


def check_toolkit(toolchain: Toolchain, torch_cuda: str, capability: str | None) -> Check:
    """`torch_cuda` is the version that torch was built with, and `capability` such as "90"."""
    name = "cuda toolkit"
    install = f"Install the CUDA {torch_cuda} toolkit, and put its nvcc on PATH or set CUDA_HOME."
    if toolchain.cuda_home is None:
        found = "nvcc was not found, so CUDA kernels cannot be built. Triton needs none."
        return lacking(name, "failed" if capability else "absent", found, install)
    status: Status = "failed" if capability else "warning"
    major, minor = toolchain.cuda_version // 1000, toolchain.cuda_version % 1000 // 10
    found = f"{major}.{minor} in {toolchain.cuda_home}; torch was built with {torch_cuda}"
    if major != Version(torch_cuda).major:
        return lacking(name, status, f"{found}. The major versions must agree.", install)
    nvcc = (*toolchain.nvcc, toolchain.standard, *[f"-arch=sm_{capability}"] * bool(capability))
    headers = (*toolchain.compiler, toolchain.standard, *toolchain.include_flags(with_cuda=True))
    with _sandbox() as sandbox:
        try:
            _run(sandbox, toolchain, "__global__ void probe() {}\n", *nvcc, "-c", "probe.cu")
        except ProgramFailed as error:
            remedy = f"{install} If nvcc refuses your gcc, name one that it supports in CC and CXX."
            return lacking(name, status, f"{found}. It cannot build a kernel: {error}", remedy)
        try:
            source = "#include <ATen/cuda/CUDAContext.h>\n"
            _run(sandbox, toolchain, source, *headers, "-M", "-x", "c++", "probe.cu", "-o", "list")
        except ProgramFailed as error:
            remedy = (
                "Install the whole toolkit: torch needs the headers of cuBLAS, cuSPARSE and "
                "cuSOLVER. With conda, add cuda-libraries-dev."
            )
            return lacking(name, status, f"{found}. A header is missing: {error}", remedy)
    return ok(name, found)


@contextlib.contextmanager
def _sandbox() -> Iterator[Sandbox]:
    with (
        tempfile.TemporaryDirectory(prefix="kettle-") as root,
        contextlib.closing(Sandbox(None, Path(root))) as sandbox,
    ):
        yield sandbox


def _run(sandbox: Sandbox, toolchain: Toolchain, source: str, *argv: str) -> str:
    scratch = sandbox.make_scratch()
    (scratch / "probe.cu").write_text(source)
    command = Command(argv, scratch, _TIMEOUT_S, toolchain.readable, toolchain.env)
    done = sandbox.run(command, Limits())
    if done.limit:
        raise ProgramFailed(f"it passed the {done.limit} limit")
    if done.status:
        raise ProgramFailed(likely_cause(done.output, done.status))
    return done.output
