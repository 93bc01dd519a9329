"""The real Makefile, venv and pip, on a tiny project whose packages are empty wheels in folders."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
[project]
dependencies = ["torch>=2.11"]
"""
BACKEND = """
import shutil
def build_editable(folder, *_, **__):
    shutil.copy("tiny-1-py3-none-any.whl", folder)
    return "tiny-1-py3-none-any.whl"
"""


def write_wheel(folder, name, version, needs=(), command=None):
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    requires = "".join(f"Requires-Dist: {need}\n" for need in needs)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        header = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        wheel.writestr(f"{info}/METADATA", header + requires)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
        if command:
            wheel.writestr(f"{name}-{version}.data/scripts/{command}", "")


@pytest.fixture
def project(tmp_path):
    project = tmp_path / "my project"
    shutil.copytree(ROOT / "scripts", project / "scripts")
    shutil.copy(ROOT / "Makefile", project)
    (project / "pyproject.toml").write_text(PYPROJECT)
    (project / "backend.py").write_text(BACKEND)
    write_wheel(project, "tiny", "1", needs=["torch>=2.11", "ninja"])
    write_wheel(project / "wheels", "ninja", "1", command="ninja")
    write_wheel(project / "wheels", "torch", "2.14.0")
    write_wheel(project / "wheels", "torch", "2.9.0+cpu")
    (project / "bin").mkdir()
    (project / "bin" / "nvidia-smi").symlink_to(shutil.which("false"))
    # A Python with no torch, as if its venv were active.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project / "outer"], check=True)
    return project


def make(project, *arguments, **variables):
    environment = {
        "PATH": os.pathsep.join([f"{project}/bin", f"{project}/outer/bin", os.environ["PATH"]]),
        "HOME": str(project),
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": (project / "empty").as_uri(),
        "PIP_FIND_LINKS": (project / "wheels").as_uri(),
        "TORCH_CPU_INDEX": (project / "cpu").as_uri(),
    }
    return subprocess.run(
        ["make", ".venv/.ready-demo", *arguments],
        cwd=project,
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )


def torch_after(project, done):
    assert done.returncode == 0, done.stderr
    ask = "from importlib.metadata import version; print(version('torch'))"
    return subprocess.check_output([project / ".venv/bin/python", "-c", ask], text=True).strip()


def test_a_cpu_build_that_pip_offers_beats_a_newer_cuda_build(project):
    write_wheel(project / "wheels", "torch", "2.12.0+cpu")
    assert torch_after(project, make(project)) == "2.12.0+cpu"
    assert "is up to date" in make(project).stdout


def test_pytorchs_own_index_comes_next(project):
    write_wheel(project / "cpu/torch", "torch", "2.13.0+cpu")
    link = '<!DOCTYPE html><a href="torch-2.13.0%2Bcpu-py3-none-any.whl">torch</a>'
    (project / "cpu/torch/index.html").write_text(link)
    assert torch_after(project, make(project)) == "2.13.0+cpu"


def test_the_cuda_build_is_the_last_resort(project):
    done = make(project)
    assert torch_after(project, done) == "2.14.0"
    assert "No CPU build" in done.stderr


def test_the_torch_of_an_active_venv_is_reused(project):
    (site,) = project.glob("outer/lib/python*/site-packages")
    write_wheel(project / "installed", "torch", "2.11.5")
    write_wheel(project / "installed", "ninja", "1")
    for wheel in (project / "installed").iterdir():
        shutil.unpack_archive(wheel, site, "zip")
    assert torch_after(project, make(project)) == "2.11.5"
    assert (project / ".venv/bin/ninja").exists()


def test_a_missing_python_or_compiler_is_named_before_any_work(project):
    assert make(project, "PYTHON=false").stderr.startswith("kettle needs Python 3.11 or later")
    assert make(project, CXX="no-such-g++").stderr.startswith("No C++ compiler: no-such-g++")
    assert not (project / ".venv").exists()
