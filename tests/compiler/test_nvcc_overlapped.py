"""Running nvcc's steps side by side changes neither its object nor its errors."""

import shutil
import subprocess
import sys

import pytest

from kettle.compiler.toolchain import NATIVE

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

KERNEL = "__global__ void fill(float* out) { out[threadIdx.x] = 1; }\n"
CASES = {
    "plain": (KERNEL, []),
    "no external name": (f"static {KERNEL}static void* volatile kept = (void*)fill;", []),
    "two architectures": (KERNEL, ["-gencode=arch=compute_80,code=sm_80"]),
    "an error on both sides": (KERNEL.replace("1;", "one;"), []),
    "an error on the device alone": (KERNEL.replace("out[", 'asm("nonsense;"); out['), []),
    "an unknown flag": (KERNEL, ["--nonsense"]),
}


@pytest.mark.parametrize("name", CASES)
def test_it_does_what_nvcc_does(name, tmp_path):
    source, flags = CASES[name]
    nvcc = ["nvcc", "-gencode=arch=compute_90,code=sm_90", *flags, "-c", "cuda.cu", "-o", "part.o"]
    (tmp_path / "cuda.cu").write_text(source)

    def build(*command):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "timeout": 120}
        done = subprocess.run(command, cwd=tmp_path, check=False, **options)
        product = b"" if done.returncode else (tmp_path / "part.o").read_bytes()
        # In the other cases, the object holds names that are made of a process id.
        return done.returncode, done.stdout, product if name == "plain" else bool(product)

    ours = build(sys.executable, "-IS", NATIVE / "nvcc_overlapped.py", *nvcc)
    assert (tmp_path / "device.module_id").exists() or name not in ("plain", "no external name")
    assert ours == build(*nvcc, "--keep")
