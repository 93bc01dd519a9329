"""The compilers and headers that the stock build would use, found without importing torch.

Importing torch.utils.cpp_extension asks the driver for devices, which would start CUDA.
"""

import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from kettle.common.errors import MachineError
from kettle.sandbox.policy import COMPILER_SETTINGS

NATIVE = Path(__file__).parent / "native"


@dataclass(frozen=True)
class Toolchain:
    compiler: tuple[str, ...]
    torch: Path
    python_include: Path
    standard: str  # such as -std=c++17
    nvcc_defaults: tuple[str, ...]
    cuda_home: Path | None
    env: dict[str, str]
    identity: str  # changes with anything here

    @property
    def cuda(self) -> Path:
        if self.cuda_home is None:
            raise MachineError(
                "CUDA's compiler, nvcc, was not found. Install the CUDA toolkit, and put nvcc on "
                "PATH or set CUDA_HOME."
            )
        return self.cuda_home

    @property
    def nvcc(self) -> list[str]:
        host_compiler = ["-ccbin", self.env["CC"]] if "CC" in self.env else []
        return [str(self.cuda / "bin" / "nvcc"), *host_compiler]

    @property
    def cuda_include(self) -> Path:
        return _headers_of(self.cuda) or self.cuda / "include"

    @property
    def cuda_libraries(self) -> Path:
        return self.cuda / ("lib64" if (self.cuda / "lib64/libcudart.so").exists() else "lib")

    @property
    def cuda_version(self) -> int:
        """As in CUDA_VERSION: 12080 for 12.8."""
        header = self.cuda_include / "cuda.h"
        text = header.read_text(errors="replace") if header.exists() else ""
        found = re.search(r"#define CUDA_VERSION (\d+)", text)
        return int(found[1]) if found else 0

    @property
    def readable(self) -> list[Path]:
        """What the sandbox may not know of, beside the system's folders and the toolkit's."""
        return [self.torch, self.python_include]

    def include_flags(self, with_cuda: bool) -> list[str]:
        folders = [self.torch / "include", self.torch / "include/torch/csrc/api/include"]
        if with_cuda:
            folders.append(self.cuda_include)
            if "CUDA_INC_PATH" in self.env:
                folders.append(Path(self.env["CUDA_INC_PATH"]))
            if "CUDNN_HOME" in self.env:
                folders.append(Path(self.env["CUDNN_HOME"], "include"))
        folders.append(self.python_include)
        # Naming /usr/include as a system folder breaks the standard headers' #include_next.
        named = [folder for folder in dict.fromkeys(folders) if folder != Path("/usr/include")]
        return [word for folder in named for word in ("-isystem", str(folder))]


def find_toolchain() -> Toolchain:
    env = {name: os.environ[name] for name in ("PATH", *COMPILER_SETTINGS) if os.environ.get(name)}
    program, *options = shlex.split(env.get("CXX", "c++"))
    compiler = shutil.which(program)
    if compiler is None:
        raise MachineError(f"The C++ compiler, {program}, was not found. Install g++, or set CXX.")
    python_include = Path(sysconfig.get_path("include", scheme="posix_prefix"))
    if not (python_include / "Python.h").exists():
        raise MachineError(
            f"Python's C headers are not in {python_include}. Install them (python3-dev on Debian)."
        )
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise MachineError("PyTorch is not installed.")
    torch = Path(spec.origin).parent
    recipe = (torch / "utils" / "cpp_extension.py").read_text(encoding="utf-8")
    standard = re.search(r"'-fPIC', '(-std=c\+\+\d+)'", recipe)
    nvcc_defaults = re.search(r"^COMMON_NVCC_FLAGS = \[(.*?)\]", recipe, re.DOTALL | re.MULTILINE)
    if standard is None or nvcc_defaults is None:
        raise MachineError(f"kettle cannot read the compiler flags of the PyTorch in {torch}.")

    cuda_home = _find_cuda_home(env)
    programs = [Path(compiler), torch / "version.py"]
    if cuda_home:
        env["CUDA_HOME"] = str(cuda_home)
        programs.append(cuda_home / "bin" / "nvcc")
        if (headers := _headers_of(cuda_home)) != cuda_home / "include":
            env.setdefault("CUDA_INC_PATH", str(headers))  # how the stock build can find them
    if "CC" in env and "NVCC_PREPEND_FLAGS" in env:
        # conda names a compiler in both. CC wins, but nvcc would warn, and lose its quick path.
        env["NVCC_PREPEND_FLAGS"] = re.sub(r"(?<!\S)-ccbin[= ]\S+", "", env["NVCC_PREPEND_FLAGS"])
    settings = {name: value for name, value in env.items() if name != "PATH"}
    stamps = [(p.resolve(), p.stat().st_size, p.stat().st_mtime_ns) for p in programs]
    identity = repr((stamps, settings, python_include, sys.version, _processor()))
    return Toolchain(
        compiler=(compiler, *options),
        torch=torch,
        python_include=python_include,
        standard=standard[1],
        nvcc_defaults=tuple(re.findall(r"'(-[^']+)'", nvcc_defaults[1])),
        cuda_home=cuda_home,
        # pip puts ninja beside Python, which need not be on PATH.
        env=env | {"PATH": f"{env.get('PATH', os.defpath)}:{Path(sys.executable).parent}"},
        identity=hashlib.sha256(identity.encode()).hexdigest(),
    )


def _find_cuda_home(env: dict[str, str]) -> Path | None:
    if chosen := env.get("CUDA_HOME") or env.get("CUDA_PATH"):
        homes = [Path(chosen)]
    else:  # the nvcc on PATH may be a link or a wrapper, far from its toolkit
        nvcc = Path(shutil.which("nvcc") or "/")
        homes = [nvcc.parent.parent, nvcc.resolve().parent.parent, Path("/usr/local/cuda")]
    return next(filter(_is_toolkit, homes), None)


def _is_toolkit(home: Path) -> bool:
    return (home / "bin" / "nvcc").exists() and _headers_of(home) is not None


def _headers_of(home: Path) -> Path | None:
    """conda has them only under targets, where NVIDIA's own layout links to."""
    target = "x86_64" if platform.machine() == "x86_64" else "[as]*"  # aarch64 or sbsa
    folders = (home / "include", *sorted(home.glob(f"targets/{target}-linux/include")))
    return next((folder for folder in folders if (folder / "cuda_runtime.h").exists()), None)


def _processor() -> str:
    """What -march=native depends on: machines with other processors may share the cache."""
    text = Path("/proc/cpuinfo").read_text(errors="replace").split("\n\n")[0]
    lines = re.findall(r"^(?:flags|Features|model name|CPU part)\s*:.*", text, re.MULTILINE)
    return " ".join([platform.machine(), *lines])
