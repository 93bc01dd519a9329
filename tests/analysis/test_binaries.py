"""The real compilers and disassemblers, the latter confined. These need no GPU."""

import importlib.util
import subprocess
import sys

import pytest
from support.building import cuda_request
from support.planted import planted_lines, triton_job

from kettle.compiler.flags import sort_flags
from kettle.compiler.toolchain import find_toolchain
from kettle.judge.tasks.binaries.disassembler import Disassembler
from kettle.judge.tasks.binaries.disassembly import describe_code
from kettle.judge.tasks.binaries.machine_code import SolutionLines
from kettle.judge.tasks.nvidia_tools import Unavailable, find_program
from kettle.records.analysis import Launch
from kettle.records.job import Inspection
from kettle.tools.disassemble import describe_disassembly
from kettle.wire.replies import Work

CUDA_HOME = find_toolchain().cuda_home
pytestmark = pytest.mark.skipif(
    not (find_program("cuobjdump") and find_program("nvdisasm")), reason="needs the disassemblers"
)

SOURCE = """#include <mma.h>
using namespace nvcuda::wmma;
__device__ inline float4 fetch(const float4* from) {
  return __ldcs(from);  // planted
}
extern "C" __global__ void wide(const float4* x, float* y, int n) {
  float sum = 0;
#pragma unroll 16
  for (int i = 0; i < n; ++i) {
    const float4 v = fetch(x + i * 32);
    sum += v.x * v.y + v.z * v.w;
  }
  y[threadIdx.x] = sum;
}
extern "C" __global__ void indexed(const short* x, double* y, int n) {
  short values[256];
  for (int i = 0; i < n; ++i) values[i] = x[i];  // planted
  y[0] = values[x[0]];
}
extern "C" __global__ void product(const half* x, float* y) {
  fragment<matrix_a, 16, 16, 16, half, row_major> a;
  fragment<matrix_b, 16, 16, 16, half, col_major> b;
  fragment<accumulator, 16, 16, 16, float> c;
  load_matrix_sync(a, x, 16), load_matrix_sync(b, x, 16), fill_fragment(c, 0);
  mma_sync(c, a, b, c);
  store_matrix_sync(y, c, 16, mem_row_major);
}"""
SOLUTION = f'import torch\n\n\nSOURCE = """\n{SOURCE}\n"""\n'
REQUEST = cuda_request(SOURCE, no_implicit_headers=True)
FETCH_LINE, LOCAL_LINE = planted_lines(SOLUTION)

COMPILE_TRITON = """
import solution, triton
from triton.backends.compiler import GPUTarget
types = {"x": "*fp32", "y": "*fp32", "stride": "i32", "BLOCK": "constexpr"}
for warps in (4, 8):
    source = triton.compiler.ASTSource(solution.affine, types, {"BLOCK": 512})
    triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps})
"""


@pytest.fixture(scope="module")
def disassembler(runner, tmp_path_factory):
    return lambda capability=(9, 0): Disassembler(
        runner, lambda: tmp_path_factory.mktemp("é"), capability
    )


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if CUDA_HOME is None:
        pytest.skip("needs nvcc")
    folder = tmp_path_factory.mktemp("cuda")
    (folder / "cuda.cu").write_text(SOURCE)
    flags = sort_flags(REQUEST, (9, 0)).device
    subprocess.run([CUDA_HOME / "bin/nvcc", *flags, "-c", "cuda.cu"], cwd=folder, check=True)
    return folder / "cuda.o"


@pytest.fixture(scope="module")
def kernels(disassembler, library):
    found = disassembler().of_library(library, SolutionLines(SOLUTION, REQUEST))
    return {code.symbol: code for code in found}


def test_widths_spills_and_tensor_cores_are_told_apart(kernels):
    wide, indexed, product = (
        kernels[name].describe(name) for name in ("wide", "indexed", "product")
    )

    assert (list(wide.load_widths), wide.store_widths) == ([16], {4: 1})
    assert (list(indexed.load_widths), indexed.store_widths) == ([2], {8: 1})
    assert (wide.local_bytes, wide.local_stores, wide.local_line) == (0, 0, None)
    assert (indexed.local_bytes, indexed.local_loads, indexed.local_line) == (512, 1, LOCAL_LINE)
    assert [code.tensor_instructions for code in (wide, indexed, product)] == [0, 0, 2]
    assert wide.architecture == "sm_90" and 16 <= wide.registers <= 255


@pytest.mark.parametrize(("listing", "load"), [("sass", "LDG"), ("ptx", "ld.global")])
def test_an_excerpt_is_the_main_loop_with_inlined_code_at_its_own_line(kernels, listing, load):
    excerpt = kernels["wide"].excerpt("wide", listing)

    rows = excerpt.text.split("\n")
    assert excerpt.part == "main_loop" and len(rows) < 70
    marked = (row for row in rows if load in row and "// line" in row)
    assert {row.rpartition(" ")[2] for row in marked} == {str(FETCH_LINE)}


def test_the_tool_shows_what_ran_and_says_what_else_there_is_to_ask_for(kernels):
    ran = [
        Work(name=f"{n}()", symbol=n, own=True, launches=1, time_us=1) for n in ("wide", "indexed")
    ]
    code = {symbol: [each] for symbol, each in kernels.items()}

    def text(**wanted):
        return describe_disassembly(describe_code(ran, code, Inspection(**wanted)))

    assert "product" not in text() and "SASS of the longest inner loop of the first" in text()
    assert "512 B for each thread; 1 loads and" in text(kernel="index")
    assert "wide" not in text(kernel="index") and len(text()) < 6000
    assert text(kernel="nope").endswith("The call launches: wide, indexed.")


def test_code_for_another_family_is_not_passed_off_as_what_runs(disassembler, library):
    assert disassembler((10, 0)).of_library(library, SolutionLines("")) == []


def test_a_kernel_is_known_by_its_length_without_its_padding(kernels):
    code = kernels["wide"]
    last_exit = max(at for at, each in enumerate(code.sass) if each.mnemonic[0] == "EXIT")

    assert [n for n in range(999) if code.has_length(n)] == [last_exit + 1, len(code.sass)]


def test_a_library_without_device_code_has_no_kernels(disassembler):
    assert disassembler().of_library(find_program("cuobjdump"), SolutionLines("")) == []


def test_a_file_that_is_no_cubin_is_refused_with_the_tools_words(disassembler, tmp_path):
    (tmp_path / "k.cubin").write_bytes(b"\x7fELF" + bytes(60))
    (tmp_path / "link.cubin").symlink_to(tmp_path / "k.cubin")
    files = sorted(tmp_path.iterdir())

    with pytest.raises(Unavailable, match="File 'binary' does not contain device code"):
        disassembler().of_jit(files, "k", None, SolutionLines(""))
    with pytest.raises(Unavailable, match="not a plain file"):
        disassembler().of_jit(files, "link", None, SolutionLines(""))
    (by_cupy := tmp_path / "cached.cubin").write_text("0" * 40 + "\x7fELF .text.k\0")
    assert disassembler().of_jit([by_cupy], "k", None, SolutionLines("")) == []


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.slow
def test_of_an_autotuners_variants_the_launched_one_is_read(disassembler, tmp_path, monkeypatch):
    solution = triton_job("profile").solution
    (tmp_path / "solution.py").write_text(solution)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "jit"))
    subprocess.run([sys.executable, "-c", COMPILE_TRITON], cwd=tmp_path, check=True)
    files, lines = sorted(tmp_path.rglob("*.cubin")), SolutionLines(solution)

    variants = disassembler().of_jit(files, "affine", None, lines)
    (narrow,) = [code for code in variants if code.describe("").load_widths == {4: 2}]
    launch = Launch(
        grid=(1, 1, 1),
        block=(256, 1, 1),
        registers=narrow.resources.registers,
        shared_bytes=0,
        local_bytes=0,
    )
    (chosen,) = disassembler().of_jit(files, "affine", launch, lines)

    assert len(variants) == 2 and chosen.sass == narrow.sass
    for listing in ("sass", "ptx"):
        text = chosen.excerpt("affine", listing).text
        assert all(f"// line {line}" in text for line in planted_lines(solution))
