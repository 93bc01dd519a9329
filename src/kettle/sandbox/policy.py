"""What a confined process may see and use: files, devices and environment variables."""

import importlib.util
import os
import shutil
import site
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Literal

from kettle.records.base import Record

Layer = Literal["namespaces", "landlock", "seccomp", "rlimits"]
LAYERS: tuple[Layer, ...] = ("namespaces", "landlock", "seccomp", "rlimits")

# Never a whole prefix: people keep their projects in places such as /usr/src/app.
_PREFIX_PARTS = (
    *("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share", "pyvenv.cfg"),
    *("nvvm", "targets", "extras", "compat"),  # the CUDA toolkit's
    *("x86_64-conda-linux-gnu", "aarch64-conda-linux-gnu"),
)
_SYSTEM_FILES = (
    *("/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime", "/etc/os-release"),
    *("/usr/local/nvidia", "/sys"),
)
_PLAIN_DEVICES = ("null", "zero", "full", "random", "urandom")
_PASSED_ON = (
    *("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "CC", "CXX"),
    *("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "CUDA_INC_PATH", "CUDNN_HOME"),
    *("CUDA_HOME", "CUDA_PATH", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"),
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


def system_paths() -> tuple[Path, ...]:
    """What Python, the compilers and the GPU driver need to read."""
    prefixes = {"/", "/usr", "/usr/local", "/usr/local/cuda", sys.prefix, sys.base_prefix}
    prefixes.update(os.environ.get(name, "/") for name in ("CUDA_HOME", "CUDA_PATH"))
    for program in ("nvcc", "ninja", os.environ.get("CXX", "c++"), os.environ.get("CC", "cc")):
        if found := shutil.which(program):
            prefixes.update(_install_prefixes(Path(found)))
    paths = [Path(prefix, part) for prefix in prefixes for part in _PREFIX_PARTS]
    paths += map(Path, _SYSTEM_FILES)
    paths += (Path(sysconfig.get_path(name)) for name in ("stdlib", "include", "purelib"))
    paths += map(Path, site.getsitepackages())
    paths += (Path(p) for p in sys.path if p.endswith(("site-packages", "dist-packages")))
    for package in ("torch", "pydantic"):  # they may come through PYTHONPATH
        if (spec := importlib.util.find_spec(package)) and spec.origin:
            paths.append(Path(spec.origin).parents[1])
    paths += map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    return tuple(sorted({path for path in paths if path.is_absolute() and path.exists()}))


def _install_prefixes(program: Path) -> list[str]:
    # ~/bin and ~/.local/bin are no installation: their neighbours are the user's own files.
    homes = (Path.home(), Path.home() / ".local")
    prefixes = {path.parent.parent for path in (program, program.resolve())}
    return [str(prefix) for prefix in prefixes if prefix not in homes]


def device_paths(*, gpu: bool) -> tuple[Path, ...]:
    paths = [Path("/dev", name) for name in _PLAIN_DEVICES]
    if gpu:
        paths += [*Path("/dev").glob("nvidia*"), Path("/dev/dxg")]  # dxg is WSL2's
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
    return env | {"LC_ALL": "C.UTF-8", "PYTHONUNBUFFERED": "1"}
