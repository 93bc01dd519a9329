"""The doctor, on this machine as it is and with things broken."""

import json
import os
import subprocess
import sys

import pytest

from kettle.compiler.toolchain import find_toolchain
from kettle.doctor import compilers, host, software
from kettle.doctor.software import TorchFacts
from kettle.records.device import Device, Machine

TARGET = "x86_64-linux" if os.uname().machine == "x86_64" else "sbsa-linux"
KEY = "sk-dummy-0123456789abcdef"
ON_GPU = TorchFacts(jit_faults={}, version="2.11.0+cu130", cuda="13.0", capability="90")


def doctor(*arguments, **variables):
    keys = {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": "", "ANTHROPIC_BASE_URL": ""}
    return subprocess.run(
        [sys.executable, "-m", "kettle", "doctor", *arguments],
        env=os.environ | keys | {"OPENAI_BASE_URL": ""} | variables,
        capture_output=True,
        text=True,
        timeout=500,
        check=False,
    )


def checks_of(done):
    return {check["name"]: check for check in json.loads(done.stdout)["checks"]}


def test_a_sound_machine_shows_its_specs_and_ceilings_and_no_key():
    done = doctor("--device", "cpu")
    assert done.returncode == 0, done.stdout
    statuses = {
        line.split()[1]: line.split()[0] for line in done.stdout.split("\n\n")[0].splitlines()
    }
    for name in ("torch", "compiler", "ninja", "judge", "cpp", "rlimits", "OPENAI_API_KEY"):
        assert statuses[name] == "ok"
    assert statuses["ANTHROPIC_API_KEY"] == "absent"
    assert "cores" in done.stdout and "Measured bandwidth" in done.stdout
    assert KEY[-8:] not in done.stdout + done.stderr


def test_it_still_reports_when_torch_and_the_cache_are_broken(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise OSError('libcudnn.so.9: not found')")
    done = doctor(
        "--json",
        PYTHONPATH=os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]),
        KETTLE_CACHE_DIR=str(tmp_path / "torch/__init__.py/cache"),
        OPENAI_BASE_URL=f"http://user:{KEY}@127.0.0.1:1/v1",
    )
    checks = checks_of(done)
    assert done.returncode == 3
    assert [checks[name]["status"] for name in ("torch", "judge", "cache")] == ["failed"] * 3
    assert "libcudnn.so.9" in checks["torch"]["found"] and "pip" in checks["torch"]["remedy"]
    assert "KETTLE_CACHE_DIR" in checks["cache"]["remedy"]
    assert checks["OPENAI_API_KEY"]["status"] == "warning" and KEY[-8:] not in done.stdout
    assert all(check["remedy"] for check in checks.values() if check["status"] != "ok")


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def test_a_compiler_is_tried_inside_the_sandbox(tmp_path, monkeypatch, layers):
    def check(script):
        monkeypatch.setenv("CXX", str(program(tmp_path / "bin/c++", script)))
        return compilers.check_compiler(find_toolchain())

    old = check("echo 'error: unrecognized command-line option' >&2; exit 1")
    assert (old.status, "unrecognized" in old.found, "CXX" in old.remedy) == ("failed", True, True)
    assert check('case "$*" in *-fopenmp*) exit 1;; esac').status == "warning"
    (tmp_path / "licence").touch()
    if {"namespaces", "landlock"} & set(layers):
        assert check(f"cat {tmp_path}/licence").status == "failed"


@pytest.mark.parametrize(
    ("version", "nvcc", "status", "says"),
    [
        (13010, "true", "ok", "13.1 in"),
        (12080, "true", "failed", "major versions must agree"),
        (13000, "echo 'error: unsupported GNU version' >&2; exit 1", "failed", "unsupported GNU"),
        (None, None, "failed", "nvcc was not found"),
    ],
)
@pytest.mark.parametrize(
    "headers", ["include", f"targets/{TARGET}/include"], ids=["usual", "conda"]
)
def test_the_toolkit_is_held_against_torch(
    tmp_path, monkeypatch, headers, version, nvcc, status, says
):
    (tmp_path / headers).mkdir(parents=True)
    (tmp_path / headers / "cuda_runtime.h").touch()
    (tmp_path / headers / "cuda.h").write_text(f"#define CUDA_VERSION {version}\n")
    if nvcc:
        program(tmp_path / "bin/nvcc", nvcc)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    # A stand-in that succeeds only if it is told where the headers are.
    compiler = program(tmp_path / "bin/c++", f'echo "$@" | grep -q "{tmp_path / headers} "')
    monkeypatch.setenv("CXX", str(compiler))
    toolchain = find_toolchain()
    check = compilers.check_toolkit(toolchain, "13.0", "90")
    assert (check.status, says in check.found) == (status, True), check


def test_each_reason_for_an_unused_gpu_has_its_own_remedy():
    def remedy(gpus, **facts):
        return software.check_gpu(
            TorchFacts(jit_faults={}, version="2.11", **facts), gpus, wanted=False
        ).remedy

    assert "nvidia-smi lists it" in remedy([], cuda="13.0")
    assert "--force-reinstall torch" in remedy(["H200"])
    assert "driver to one for CUDA 13.0" in remedy(["H200"], cuda="13.0", gpu_fault="too old")
    assert software.check_torch(TorchFacts(jit_faults={}, version="2.9.1")).status == "failed"
    assert software.check_cupti(ON_GPU.model_copy(update={"cupti_fault": "x"})).status == "warning"


def test_refused_counters_and_layers_have_remedies(tmp_path, monkeypatch):
    program(tmp_path / "ncu", "true")
    (tmp_path / "target").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "NVreg_RestrictProfilingToAdminUsers" in next(software.check_tools(True)).remedy
    assert next(software.check_tools(False)).status == "ok"

    device = Device(kind="cpu", name="any", memory_bytes=1)
    machine = Machine(
        device=device, versions={}, sandbox=("landlock",), sandbox_missing=("namespaces", "seccomp")
    )
    _, namespaces, _, network = host.sandbox_checks(machine)
    assert "apparmor_restrict_unprivileged_userns" in namespaces.remedy
    assert "your files and the network" in network.found


@pytest.mark.gpu
def test_a_gpu_has_its_toolkit_and_cupti():
    done = doctor("--device", "cuda", "--json")
    checks = checks_of(done)
    names = ("gpu", "cuda toolkit", "cupti", "cuda example", "triton example")
    assert [checks[name]["status"] for name in names] == ["ok"] * 5, done.stdout
    assert json.loads(done.stdout)["machine"]["ceilings"]["dram_gb_s"] > 0
