"""What Python, the compilers and the GPU driver need to read."""

import importlib.util
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from kettle.sandbox.policy import HEADER_FOLDERS, LIBRARY_FOLDERS, TOOL_FILES

# Never a whole prefix: people keep their projects in places such as /usr/src/app.
_PREFIX_PARTS = (
    *("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share", "pyvenv.cfg"),
    *("nvvm", "targets", "extras", "compat"),  # the CUDA toolkit's
    *("x86_64-conda-linux-gnu", "aarch64-conda-linux-gnu"),
)
_SYSTEM_FILES = (
    *("/etc/alternatives", "/etc/ld.so.cache", "/etc/localtime", "/etc/os-release"),
    *("/usr/local/nvidia", "/sys"),
    "/etc/nvcc.profile",  # where Debian's nvcc learns of its own parts
)
_LIBRARY = re.compile(r".+\.(?:so(?:\.\d+)*|a|la|o)|cmake|pkgconfig|stubs")
_TIMEOUT_S = 60


def system_paths() -> tuple[Path, ...]:
    programs = _programs()
    prefixes = {"/", "/usr", "/usr/local", "/usr/local/cuda", sys.prefix, sys.base_prefix}
    prefixes.update(os.environ.get(name, "/") for name in ("CUDA_HOME", "CUDA_PATH", "CUDNN_HOME"))
    prefixes.update(prefix for program in programs for prefix in _install_prefixes(program))
    paths = [Path(prefix, part) for prefix in prefixes for part in _PREFIX_PARTS]
    paths += map(Path, _SYSTEM_FILES)
    paths += (Path(sysconfig.get_path(name)) for name in ("stdlib", "include", "purelib"))
    paths += map(Path, site.getsitepackages())
    paths += (Path(p) for p in sys.path if p.endswith(("site-packages", "dist-packages")))
    for package in ("torch", "pydantic"):  # they may come through PYTHONPATH
        if (spec := importlib.util.find_spec(package)) and spec.origin:
            paths.append(Path(spec.origin).parents[1])
    home = Path.home().resolve()
    paths += (p for p in _named(HEADER_FOLDERS) if not home.is_relative_to(p.resolve()))
    paths += filter(Path.is_file, _named(TOOL_FILES))

    known = set(paths)
    for folder in filter(Path.is_dir, _named(LIBRARY_FOLDERS)):
        if known.isdisjoint([folder, *folder.parents]):
            paths += _libraries_in(folder)
    linked = _linked_libraries([Path(sys.executable), *programs])
    paths += (library for library in linked if known.isdisjoint(library.parents))
    return tuple(sorted({path for path in paths if path.is_absolute() and path.exists()}))


def _programs() -> list[Path]:
    """The compilers, and what they start. Spack and the like keep each in a prefix of its own."""
    env = os.environ
    flags = f"{env.get('NVCC_PREPEND_FLAGS', '')} {env.get('NVCC_APPEND_FLAGS', '')}"
    names = [
        *env.get("CXX", "c++").split(),
        *env.get("CC", "cc").split(),
        env.get("NVCC_CCBIN", ""),
    ]
    compilers = _found([*names, *re.findall(r"(?:-ccbin|--compiler-bindir)[= ]+(\S+)", flags)])
    parts = [
        _output_of(compiler, f"-print-prog-name={part}").strip()
        for compiler in _outside_the_system(compilers)
        for part in ("cc1plus", "as", "ld")
    ]
    return [*compilers, *_found(["nvcc", "ninja", *parts])]


def _install_prefixes(program: Path) -> list[str]:
    # ~/bin and ~/.local/bin are no installation: their neighbours are the user's own files.
    homes = (Path.home(), Path.home() / ".local")
    prefixes = {path.parent.parent for path in (program, program.resolve())}
    return [str(prefix) for prefix in prefixes if prefix not in homes]


def _libraries_in(folder: Path) -> list[Path]:
    """A search path may name a project or a home, whose other files stay out of reach."""
    entries = list(folder.iterdir()) if os.access(folder, os.R_OK | os.X_OK) else []
    libraries = [entry for entry in entries if _LIBRARY.fullmatch(entry.name)]
    # One mount is far quicker than many.
    return [folder] if libraries and libraries == entries else list(filter(Path.is_file, libraries))


def _linked_libraries(programs: Iterable[Path]) -> list[Path]:
    listing = _output_of("ldd", *_outside_the_system(programs))
    return [Path(file) for file in re.findall(r"^\t(?:.* => )?(/.*) \(0x", listing, re.MULTILINE)]


def _named(variables: Iterable[str]) -> list[Path]:
    entries = (entry for name in variables for entry in os.environ.get(name, "").split(":"))
    return [Path(entry) for entry in entries if entry.startswith("/") and os.access(entry, os.F_OK)]


def _found(names: Iterable[str]) -> list[Path]:
    return [Path(found) for name in dict.fromkeys(names) if (found := shutil.which(name))]


def _outside_the_system(programs: Iterable[Path]) -> set[Path]:
    return {p for p in programs if not str(p.resolve()).startswith(("/usr/bin/", "/usr/lib/"))}


def _output_of(*command: str | Path) -> str:
    """Empty for a broken program, which a build then reports."""
    try:
        done = subprocess.run(
            command, input=b"", capture_output=True, timeout=_TIMEOUT_S, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return os.fsdecode(done.stdout)
