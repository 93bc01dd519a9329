"""CUDA through the real, confined compilers. These need nvcc, but no GPU."""

import pytest
import torch
from support.building import CONSTRUCT_NAMES, build_fast, construct, cuda_request, load

from kettle.compiler.builder import Builder
from kettle.compiler.errors import CompileError
from kettle.compiler.toolchain import find_toolchain
from kettle.judge.tasks.binaries.disassembler import Disassembler
from kettle.judge.tasks.binaries.machine_code import SolutionLines
from kettle.judge.tasks.nvidia_tools import find_program

CUDA_HOME = find_toolchain().cuda_home
pytestmark = pytest.mark.skipif(
    not (torch.version.cuda and CUDA_HOME and (CUDA_HOME / "include/cublas_v2.h").exists()),
    reason="needs the CUDA toolkit and a CUDA build of torch",
)

SOURCE = """#include <torch/extension.h>
#include <cuda_fp16.h>
float on_host(float v) { return v; }
__global__ void kernel(float* y) {
  y[0] = 1;
}
torch::Tensor run(torch::Tensor x) {
  kernel<<<1, 1>>>(x.data_ptr<float>());
  return x;
}"""


@pytest.fixture
def programs():
    return []


@pytest.fixture
def builder(cache_dir, runner, tmp_path, programs):
    def run(command):
        programs.append(" ".join(command.argv))
        return runner(command)

    return Builder(cache_dir, tmp_path / "scratch é", run, (9, 0))


@pytest.mark.parametrize("name", CONSTRUCT_NAMES)
def test_construct_takes_the_fast_path_and_loads(builder, name):
    assert callable(load(build_fast(builder, construct(name))).run)


def test_an_edit_inside_a_kernel_compiles_only_the_device_half(builder, programs, tmp_path):
    build_fast(builder, cuda_request(SOURCE))
    programs.clear()
    edited = SOURCE.replace("y[0] = 1;", f'\n\n  printf("{tmp_path.parent.name}");')
    assert build_fast(builder, cuda_request(edited, name="renamed")).path == "fast"
    (compiled,) = [program for program in programs if "-o part.o" in program]
    assert "nvcc" in compiled


@pytest.mark.skipif(not find_program("nvdisasm"), reason="needs the disassemblers")
@pytest.mark.parametrize("blank_lines", [0, 2])
def test_machine_code_maps_to_the_solutions_lines_even_after_it_moves(
    builder, runner, tmp_path_factory, blank_lines
):
    request = cuda_request(SOURCE.replace("  y[0] = 1;", "\n" * blank_lines + "  y[0] = 1;"))
    lines = SolutionLines(f'source = """\n{request.cuda_sources[0]}\n"""', request)
    tools = Disassembler(runner, lambda: tmp_path_factory.mktemp("code"), (9, 0))
    (code,) = tools.of_library(build_fast(builder, request).library, lines)

    (store,) = [each for each in code.sass if each.mnemonic[0] == "STG"]
    assert lines.find(store.places) == 6 + blank_lines


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("y[0] = 1;", "y[idx] = 1;", 'line 6 (cuda_sources): error: identifier "idx" is undefined'),
        ("y[0] = 1;", "y[0] = 1 1;", "line 6 (cuda_sources): error: expected"),
        ("y[0] = 1;", "y[0] = on_host(1);", "Mark a function that kernels call with __device__"),
        ("y[0] = 1;", "half h = 1.0f;", "__float2half"),
        ("y[0] = 1;", "if (y) {", 'error: this "{" has no partner'),
        ("y[0] = 1;", "nvcuda::wmma::fill_fragment(y, 0);", "#include <mma.h>"),
        ("y[0] = 1;", "__shared__ float s[99999]; s[(int)y[1]] = 1; y[0] = s[7];", "48 KiB"),
        ("1, 1>>>", "1, 1, 0, at::cuda::getCurrentCUDAStream()>>>", "<ATen/cuda/CUDAContext.h>"),
        ("return x;", "c10::cuda::CUDAGuard g(0); return x;", "<c10/cuda/CUDAGuard.h>"),
        ("<float>()", "<int>()", "line 9 (cuda_sources): error: cannot convert 'int*'"),
        ("x.data_ptr<float>()", "(float*)x.data_ptr<half>()", "data_ptr knows only"),
        ("run(torch::Tensor x)", "run(const torch::Tensor& x)", "the same parameter types"),
    ],
)
def test_a_mistake_is_reported_without_the_stock_build(builder, old, new, expected):
    source = SOURCE.replace(old, new)
    with pytest.raises(CompileError) as caught:
        build_fast(builder, cuda_request(source))
    assert expected in caught.value.explain(f'source = """\n{source}\n"""')


def test_a_name_that_cub_lacks_and_a_refused_architecture_need_no_stock_build(builder):
    source = SOURCE.replace("cuda_fp16.h", "cub/version.cuh>\n#include <cub/util_type.cuh")
    with pytest.raises(CompileError, match='has no member "Tensor"'):  # a name that torch has
        build_fast(builder, cuda_request(source.replace("= 1;", "= cub::Tensor();")))
    with pytest.raises(CompileError, match="Leave out -arch"):
        build_fast(builder, cuda_request(SOURCE, extra_cuda_cflags=("-arch=sm_20",)))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("y[0] = 1;", "y[0] = c10::complex<float>(1, 2).real();"),
        ("y[0] = 1;", "y[0] = std::gcd(4, 6);"),
        ("return x;", "return x * normcdff(1.0f);"),
        (
            "float on_host",
            "__device__ int d() { return 1; }\nint a() { return d(); }\nfloat on_host",
        ),
    ],
)
def test_what_only_the_stock_build_can_judge_is_left_to_it(builder, old, new):
    with pytest.raises(AssertionError, match="Using the stock build"):
        build_fast(builder, cuda_request(SOURCE.replace(old, new)))
