"""PyTorch, the compilers and NVIDIA's tools. Each is tried, where trying it is quick."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata

from packaging.version import Version

from kettle.backends.backend import Backend, Jit
from kettle.backends.table import BACKENDS
from kettle.common.errors import MachineError
from kettle.common.extras import has_extra, install_command, pip_command
from kettle.compiler.cutlass import include_folders
from kettle.compiler.toolchain import find_toolchain
from kettle.doctor.check import Check, ProgramFailed, Status, lacking, ok, output_of
from kettle.doctor.compilers import check_compiler, check_toolkit
from kettle.executor.gpus import visible_gpus
from kettle.executor.host import select_device
from kettle.judge.tasks import nvidia_tools as programs
from kettle.records.base import Record
from kettle.sandbox.policy import clean_environment

OLDEST_TORCH = "2.11"

_TOOL_USES: dict[programs.NvidiaTool, str] = {
    "ncu": "profiles have no hardware counters",
    "compute-sanitizer": "kettle sanitize cannot run",
    "cuobjdump": "kettle disassemble cannot run",
    "nvdisasm": "kettle disassemble cannot run",
}


class TorchFacts(Record):
    version: str
    cuda: str | None = None
    capability: str | None = None  # such as "90"; None: no GPU is in use
    gpu_fault: str | None = None
    bindings_fault: str | None = None
    cupti_fault: str | None = None
    jit_faults: dict[str, str | None]  # by package


def software_checks(device: str) -> Iterator[Check]:
    env = clean_environment() | select_device(device)[1]
    try:
        answer = output_of(sys.executable, "-P", "-m", "kettle.doctor.probe", env=env)
    except ProgramFailed as error:
        remedy = pip_command("--force-reinstall", f"torch>={OLDEST_TORCH}")
        yield lacking("torch", "failed", f"It cannot be imported: {error}", remedy)
        return
    torch = TorchFacts.model_validate_json(answer.splitlines()[-1])
    yield check_torch(torch)
    toolchain = None
    try:
        toolchain = find_toolchain()
    except MachineError as error:
        found, _, remedy = str(error).partition(". ")
        yield lacking("compiler", "failed", f"{found.rstrip('.')}.", remedy or "Install it again.")
    else:
        yield check_compiler(toolchain)
    yield check_ninja(env)
    kind = "cuda" if torch.capability else "cpu"
    for backend in BACKENDS.values():
        if backend.jit and backend.runs_on(kind):
            yield check_jit(backend, backend.jit, torch)
    if device != "cpu":
        yield check_gpu(torch, _driver_gpus(env), wanted=device != "auto")
        if torch.cuda and toolchain:
            yield check_toolkit(toolchain, torch.cuda, torch.capability)
    if torch.capability:
        yield check_cutlass()
        yield check_cupti(torch)
        yield from check_tools(programs.counters_restricted())


def check_torch(torch: TorchFacts) -> Check:
    build = f"for CUDA {torch.cuda}" if torch.cuda else "for the CPU"
    found = f"{torch.version}, {build}, on Python {sys.version.split()[0]}"
    if Version(torch.version).release < Version(OLDEST_TORCH).release:
        return lacking(
            "torch", "failed", f"{found}: too old.", pip_command(f"torch>={OLDEST_TORCH}")
        )
    if torch.capability and torch.bindings_fault:
        remedy = pip_command(f"cuda-bindings=={str(torch.cuda).partition('.')[0]}.*")
        return lacking("torch", "failed", f"{found}. {torch.bindings_fault}", remedy)
    return ok("torch", found)


def check_ninja(env: dict[str, str]) -> Check:
    if found := shutil.which("ninja", path=env["PATH"]):
        return ok("ninja", found)
    found = "Not found. The stock build needs it, and so does kettle export."
    return lacking("ninja", "failed", found, pip_command("--force-reinstall", "ninja"))


def check_cutlass() -> Check:
    if folders := include_folders():
        return ok("cutlass", f"Its headers, and CuTe's, are in {folders[0]}.")
    found = "Not installed, so CUDA kernels cannot include its headers or CuTe's."
    return lacking("cutlass", "absent", found, install_command("cutlass"))


def check_jit(backend: Backend, jit: Jit, torch: TorchFacts) -> Check:
    name = backend.name
    if (fault := torch.jit_faults[jit.package]) is None:
        installed = metadata.distributions(name=jit.distribution)
        version = next((each.version for each in installed), "present")
        if version != "present" and not has_extra(name):
            found = f"kettle has not been tried with {version}, which may compile holding the GPU."
            return lacking(name, "warning", found, install_command(name))
        interpreted = backend.is_interpreted("cuda" if torch.capability else "cpu")
        return ok(name, version + (", in its untimed interpreter" if interpreted else ""))
    if f"No module named '{jit.package}'" in fault:
        found = f"Not installed, so {backend.language} kernels cannot be graded."
        return lacking(name, "absent", found, install_command(name))
    remedy = f"{install_command(name)} --force-reinstall"
    return lacking(name, "warning", f"It cannot be imported: {fault}", remedy)


def check_gpu(torch: TorchFacts, gpus: list[str], *, wanted: bool) -> Check:
    """`gpus` are those that the driver shows, whatever torch makes of them."""
    if torch.capability:
        return ok("gpu", ", ".join(gpus) or f"sm_{torch.capability}")
    if not gpus:
        remedy = "If there is one, see that nvidia-smi lists it; give a container --gpus all."
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            remedy = f"CUDA_VISIBLE_DEVICES is set, and may hide it. {remedy}"
        if wanted:
            return lacking("gpu", "failed", "The driver shows no such GPU.", remedy)
        found = "None, so kernels are C++. CUDA, CUPTI and ncu are not needed."
        return lacking("gpu", "absent", found, remedy)
    status: Status = "failed" if wanted else "warning"
    if torch.cuda is None:
        found = f"{gpus[0]} is there, but this torch is a CPU build."
        return lacking("gpu", status, found, pip_command("--force-reinstall", "torch"))
    remedy = (
        f"Update the NVIDIA driver to one for CUDA {torch.cuda}, or install a torch that was "
        "built for this driver and GPU. nvidia-smi shows the driver's CUDA version."
    )
    return lacking("gpu", status, f"torch cannot use {gpus[0]}: {torch.gpu_fault}", remedy)


def check_cupti(torch: TorchFacts) -> Check:
    if torch.cupti_fault is None:
        return ok("cupti", "It starts, so device times come from its timestamps.")
    found = f"{torch.cupti_fault}. Times will come from CUDA events, which are coarser."
    remedy = "Run kettle outside any profiler, with an official CUDA build of torch."
    return lacking("cupti", "warning", found, remedy)


def check_tools(counters_restricted: bool | None) -> Iterator[Check]:
    for name, loss in _TOOL_USES.items():
        if (path := programs.find_program(name)) is None:
            remedy = programs.how_to_install(name)
            yield lacking(name, "absent", f"Not found, so {loss}.", remedy)
        elif name == "ncu" and counters_restricted:
            found = f"The driver keeps counters for administrators, so {loss}."
            yield lacking(name, "warning", found, programs.HOW_TO_PERMIT_COUNTERS)
        elif name == "ncu" and counters_restricted is None:
            found = f"{path}. The driver does not say whether it permits counters."
            remedy = f"If kettle profile shows none, {programs.HOW_TO_PERMIT_COUNTERS}"
            yield lacking(name, "warning", found, remedy)
        else:
            yield ok(name, f"{path}, and counters are permitted" if name == "ncu" else str(path))


def _driver_gpus(env: dict[str, str]) -> list[str]:
    try:
        return [gpu.name for gpu in visible_gpus(env)]
    except subprocess.SubprocessError:
        return ["A GPU whose driver does not answer"]
