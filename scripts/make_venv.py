"""Make ./.venv and install kettle in it, with the extras named on the command line.

PyTorch is by far the largest download, so the choices are tried from the cheapest: the one that
this Python already has; without a GPU, a CPU build; and only then PyPI's build for CUDA.
TORCH_CPU_INDEX names a mirror of PyTorch's index of CPU builds.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from importlib import metadata
from pathlib import Path

VENV = Path(".venv")
PYTHON = str(VENV / "bin" / "python")
CPU_INDEX = os.environ.get("TORCH_CPU_INDEX", "https://download.pytorch.org/whl/cpu")
# The packages whose commands are run from .venv/bin, by the extra that brings them.
COMMANDS = {
    "": {"ninja": "ninja"},
    "dev": {"ruff": "ruff", "mypy": "mypy", "lint-imports": "import-linter", "pytest": "pytest"},
}


def main(extras: list[str]) -> None:
    check_compiler()
    create_venv()
    provide_torch()
    say("Installing kettle and what it needs.")
    # Python compiles what it imports, which is a small part of these packages.
    install("--no-compile", "--editable", f".[{','.join(extras)}]" if extras else ".")
    # pip takes a package beside a reused PyTorch as installed, but its command is not in .venv.
    borrowed = [
        package
        for extra in ["", *extras]
        for command, package in COMMANDS.get(extra, {}).items()
        if not (VENV / "bin" / command).exists()
    ]
    if borrowed:
        install("--ignore-installed", *borrowed)


def check_compiler() -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
    if not shutil.which(compiler):
        sys.exit(f"No C++ compiler: {compiler} was not found. Install g++, or name one in CXX.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        sys.exit("Python's headers are missing, and kernels need them. Install python3-dev.")


def create_venv() -> None:
    if output_of(PYTHON, "-m", "pip", "--version") is None:
        say(f"Making {VENV}.")
        if output_of(sys.executable, "-m", "venv", str(VENV)) is None:
            sys.exit(f"`{sys.executable} -m venv {VENV}` failed. On Debian, install python3-venv.")


def provide_torch() -> None:
    oldest = oldest_torch()
    ask = "from importlib.metadata import version; print(version('torch'))"
    if release(output_of(PYTHON, "-c", ask) or "") >= oldest:
        return
    if reuse_torch(oldest) or sys.platform != "linux":  # elsewhere, PyPI's build is the small one
        return
    if has_gpu():
        say("There is a GPU, so PyTorch's CUDA build is needed: several gigabytes.")
    elif not install_cpu_torch(oldest):
        say("No CPU build of PyTorch is on offer, so its CUDA build is used: several gigabytes.")


def oldest_torch() -> tuple[int, ...]:
    needs = tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]
    return next(release(need.removeprefix("torch>=")) for need in needs if "torch>=" in need)


def release(version: str) -> tuple[int, ...]:
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def reuse_torch(oldest: tuple[int, ...]) -> bool:
    """Put this Python's packages on the venv's path, behind its own.

    `venv --system-site-packages` would not do: it looks past an active venv, to the Python below.
    """
    try:
        torch = metadata.distribution("torch")
    except metadata.PackageNotFoundError:
        return False
    same_python = output_of(PYTHON, "-c", "import sys; print(sys.version)") == sys.version
    if release(torch.version) < oldest or not same_python:
        say(f"The installed PyTorch {torch.version} is too old or for another Python.")
        return False
    home = Path(str(torch.locate_file(""))).resolve()
    beside = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    site = output_of(PYTHON, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
    Path(str(site), "reused_torch.pth").write_text("\n".join([*beside, str(home), ""]))
    say(f"Reusing PyTorch {torch.version} from {home}.")
    return True


def has_gpu() -> bool:
    return "GPU " in (output_of("nvidia-smi", "--list-gpus") or "")


def install_cpu_torch(oldest: tuple[int, ...]) -> bool:
    """From the places that pip already looks in, or else from PyTorch's own index."""
    ask = [PYTHON, "-m", "pip", "index", "versions", "torch", "--timeout", "8", "--retries", "0"]
    for index in ([], ["--extra-index-url", CPU_INDEX]):
        offered = set(re.findall(r"\b[\d.]+\+cpu\b", output_of(*ask, *index) or ""))
        newest = max(offered, key=release, default="")
        if release(newest) >= oldest:
            say(f"There is no GPU, so installing PyTorch {newest}.")
            if pip_install(f"torch=={newest}", *index):
                return True
    return False


def install(*arguments: str) -> None:
    if not pip_install(*arguments):
        sys.exit(f"`pip install {shlex.join(arguments)}` failed, for the reason above.")


def pip_install(*arguments: str) -> bool:
    command = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    return subprocess.run([*command, *arguments], check=False).returncode == 0


def output_of(*command: str) -> str | None:
    """None if the command is missing, fails or hangs."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
