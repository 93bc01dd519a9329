"""Toolchains in unusual places work, and the variables that find them open nothing else."""

import contextlib
import subprocess
from pathlib import Path

import pytest

from kettle.records.job import Limits
from kettle.sandbox.command import Command
from kettle.sandbox.sandbox import Sandbox


@pytest.fixture
def shell(tmp_path_factory):
    """In a sandbox that starts with the environment as it is at the call."""

    def run(script):
        with contextlib.closing(Sandbox(None, tmp_path_factory.mktemp("scratch"))) as sandbox:
            if not {"namespaces", "landlock"} & set(sandbox.layers):
                pytest.skip("this host cannot confine files")
            command = Command(["sh", "-c", script], sandbox.make_scratch(), 60)
            return sandbox.run(command, Limits()).output

    return run


def build(source, target, *flags):
    target.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-xc", "-", "-o", target, *flags]
    subprocess.run(command, input=source, text=True, timeout=120, check=True)


@pytest.mark.parametrize("variable", ["LD_LIBRARY_PATH", "LIBRARY_PATH"])
def test_a_search_path_opens_only_its_libraries(shell, tmp_path, monkeypatch, variable):
    (tmp_path / "libown.so.1").write_text("library\n")
    (tmp_path / ".env").write_text("hunter2\n")
    monkeypatch.setenv(variable, f":{tmp_path}:/no/such/folder", prepend=":")
    assert shell(f"cat {tmp_path}/libown.so.1 {tmp_path}/.env 2> /dev/null") == "library\n"


def test_a_path_for_headers_never_opens_the_home(shell, tmp_path, monkeypatch):
    (tmp_path / "include").mkdir()
    (tmp_path / "include/own.h").write_text("header\n")
    (tmp_path / ".env").write_text("hunter2\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CPATH", f"{tmp_path}:{tmp_path}/include")
    assert shell(f"cat {tmp_path}/include/own.h {tmp_path}/.env 2> /dev/null") == "header\n"


def test_a_compiler_finds_its_parts_and_their_libraries_in_other_prefixes(
    shell, tmp_path, monkeypatch
):
    library, part = tmp_path / "mpfr/lib/libown.so", tmp_path / "binutils/bin/as"
    build('const char* word() { return "found"; }', library, "-shared", "-fPIC")
    source = "#include <stdio.h>\nconst char* word(); int main() { puts(word()); }"
    build(source, part, f"-L{library.parent}", "-lown", f"-Wl,-rpath,{library.parent}")
    compiler = tmp_path / "gcc/bin/g++"
    compiler.parent.mkdir(parents=True)
    compiler.write_text(f'#!/bin/sh\n[ -n "$1" ] && echo {part} || exec {part}\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("NVCC_PREPEND_FLAGS", f" -ccbin={compiler}")
    assert shell("${NVCC_PREPEND_FLAGS#*=}") == "found\n"


def test_triton_may_have_another_assembler(shell, tmp_path, monkeypatch):
    (tmp_path / "ptxas").write_text("assembler\n")
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(tmp_path / "ptxas"))
    assert shell("cat $TRITON_PTXAS_PATH") == "assembler\n"


def test_the_fork_server_starts_no_cuda_even_for_a_mig_slice(tmp_path, monkeypatch):
    """torch asks the driver itself wherever NVML cannot count the devices."""
    (tmp_path / "as_if_cuda.py").write_text(
        "import os, torch\n"
        "asked = []\n"
        "torch.cuda._is_compiled = lambda: True\n"
        "torch._C._cuda_getDeviceCount = lambda: asked.append(1) or 1\n"
        "torch.cuda.is_available()\n"
        "preload = lambda: lambda _: print(asked, os.environ['CUDA_VISIBLE_DEVICES'])\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-aa")
    (scratch := Path(tmp_path, "scratch")).mkdir()
    with contextlib.closing(Sandbox("as_if_cuda", scratch)) as sandbox:
        worker = sandbox.start_worker(sandbox.make_scratch(), Limits(), gpu=False, env={})
        assert worker.wait(120).output == "[] MIG-aa\n"
