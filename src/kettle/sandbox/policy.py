"""What a confined process may see and use: files, devices and environment variables."""

import math
import os
import site
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from kettle.records.base import Record
from kettle.sandbox.host_limits import SLURM_VARIABLES, host_limits

Layer = Literal["namespaces", "landlock", "seccomp", "rlimits"]
LAYERS: tuple[Layer, ...] = ("namespaces", "landlock", "seccomp", "rlimits")

_PLAIN_DEVICES = ("null", "zero", "full", "random", "urandom")
# After NVIDIA's usual ones come WSL2's, and then Jetson's.
_GPU_DEVICES = ("nvidia*", "dxg", "nvmap", "nvgpu", "nvhost-*gpu", "nvhost-ctrl")
# The variables that set up a toolchain, by what they name.
HEADER_FOLDERS = (
    *("CPATH", "CPLUS_INCLUDE_PATH", "CUDA_INC_PATH"),
    *("TRITON_CUDACRT_PATH", "TRITON_CUDART_PATH"),
)
LIBRARY_FOLDERS = ("LD_LIBRARY_PATH", "LIBRARY_PATH", "TRITON_LIBCUDA_PATH")
TOOL_FILES = (
    *("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_LIBDEVICE_PATH"),
    *("TRITON_CUOBJDUMP_PATH", "TRITON_NVDISASM_PATH"),
)
# These decide what a compiler makes, so they are part of every build's key.
COMPILER_SETTINGS = (
    *("CXX", "CC", "CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH"),
    *("CUDA_HOME", "CUDA_PATH", "CUDA_INC_PATH", "CUDNN_HOME"),
    *("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN"),
)
_PASSED_ON = (
    *("PATH", "PYTHONPATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"),
    *(*COMPILER_SETTINGS, *HEADER_FOLDERS, *LIBRARY_FOLDERS, *TOOL_FILES, *SLURM_VARIABLES),
)


class Policy(Record):
    layers: tuple[Layer, ...]
    scratch: Path
    readable: tuple[Path, ...]
    hidden: tuple[Path, ...]  # unreadable even where they lie inside a readable folder
    devices: tuple[Path, ...]
    memory_bytes: int
    processes: int
    scratch_bytes: int
    output_bytes: int
    loopback: bool = False  # a private one, for ranks
    children_use_gpu: bool = False


def left_exposed(layers: Collection[str]) -> list[str]:
    """What a solution can reach when only these layers hold."""
    if "namespaces" in layers:
        return []
    # Landlock alone lets it change a file's mode, and before Linux 6.2 empty the file.
    needs = {"your files": ("landlock", "seccomp"), "the network": ("seccomp",)}
    return [what for what, needed in needs.items() if not all(x in layers for x in needed)]


def device_paths(*, gpu: bool) -> tuple[Path, ...]:
    paths = [Path("/dev", name) for name in _PLAIN_DEVICES]
    if gpu:
        paths += [path for pattern in _GPU_DEVICES for path in Path("/dev").glob(pattern)]
    return tuple(path for path in paths if path.exists())


def clean_environment() -> dict[str, str]:
    """What finds Python, the compilers and the device; nothing else of the user's."""
    env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH", os.defpath)])
    if "PYTHONPATH" in env:
        env["PYTHONPATH"] = os.pathsep.join(
            str(Path(entry).absolute()) for entry in env["PYTHONPATH"].split(os.pathsep) if entry
        )
    env["TMPDIR"] = tempfile.gettempdir()  # where the scratch folders are
    if site.ENABLE_USER_SITE:  # it is found through HOME, which is not passed on
        env["PYTHONUSERBASE"] = site.getuserbase()
    if (cores := math.ceil(host_limits().cores)) < len(os.sched_getaffinity(0)):
        env["OMP_NUM_THREADS"] = str(cores)  # more threads would be throttled, and timed wrongly
    return env | {"LC_ALL": "C.UTF-8", "PYTHONUNBUFFERED": "1"}
