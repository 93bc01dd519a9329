"""Each construct takes the fast path, and then computes the right thing on a GPU."""

import pytest
import torch
from support.building import CONSTRUCT_NAMES, build_fast, construct, load

from kettle.compiler.builder import Builder
from kettle.compiler.cutlass import include_folders
from kettle.compiler.request import BuildRequest

pytestmark = pytest.mark.gpu


@pytest.fixture
def builder(cache_dir, runner, tmp_path):
    return Builder(cache_dir, tmp_path, runner, torch.cuda.get_device_capability())


@pytest.fixture
def x():
    return (torch.arange(256, device="cuda").reshape(16, 16) % 97 - 40).float()


@pytest.mark.parametrize("name", CONSTRUCT_NAMES)
def test_construct_runs(builder, x, name):
    module = load(build_fast(builder, construct(name)))
    assert torch.equal(module.run(x), 2 * x + 1)


def test_extensions_with_the_same_names_keep_their_own_kernels(builder, x):
    first = construct("templates")
    edited = first.cuda_sources[0].replace("2 * value", "3 * value")
    second = first.model_copy(update={"cuda_sources": (edited,)})
    modules = [load(build_fast(builder, request)) for request in (first, second)]
    assert torch.equal(modules[0].run(x), 2 * x + 1)
    assert torch.equal(modules[1].run(x), 3 * x + 1)


TWICE = """#include <torch/extension.h>
namespace { template <class T> __global__ void twice(T* y) { y[threadIdx.x] *= 2; } }
void first(torch::Tensor y) { twice<<<1, 256>>>(y.data_ptr<float>()); }
"""
PLUS_ONE = """#include <torch/extension.h>
void first(torch::Tensor y);
__global__ void plus_one(float* y) { y[threadIdx.x] += 1; }
torch::Tensor run(torch::Tensor x) {
  auto y = x.clone();
  first(y);
  plus_one<<<1, 256>>>(y.data_ptr<float>());
  return y;
}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }
"""
CUTE = """#include <cute/tensor.hpp>
__global__ void by_cute(float* y) {
  auto tile = cute::make_tensor(y, cute::make_layout(cute::Shape<cute::_16, cute::_16>{}));
  HOPPER
  tile(threadIdx.x) *= 2;
}
void launch(float* y) { by_cute<<<1, 256>>>(y); }
"""
CALLS_CUTE = """#include <torch/extension.h>
void launch(float* y);
void first(torch::Tensor y) { launch(y.data_ptr<float>()); }
"""
THRUST = """#include <torch/extension.h>
#include <thrust/execution_policy.h>
#include <thrust/for_each.h>
struct Twice { __device__ void operator()(float& y) const { y *= 2; } };
void first(torch::Tensor y) {
  thrust::for_each_n(thrust::device, y.data_ptr<float>(), 256, Twice());
}
"""


def files(*cuda, cpp=(), **changes):
    return BuildRequest(name="a", cpp_sources=cpp, cuda_sources=cuda, from_files=True, **changes)


def test_several_files_take_the_fast_path(builder, x):
    request = files(TWICE, PLUS_ONE, extra_cuda_cflags=("-DNDEBUG",))
    assert torch.equal(load(build_fast(builder, request)).run(x), 2 * x + 1)
    assert build_fast(builder, request).path == "cached"


@pytest.mark.skipif(not include_folders(), reason="needs the extra cutlass")
def test_cute_needs_no_path_and_may_use_this_architectures_own_instructions(builder, x):
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    source = CUTE.replace("HOPPER", 'asm volatile("wgmma.fence.sync.aligned;");' * is_hopper)
    request = files(source, PLUS_ONE, cpp=(CALLS_CUTE,), arch_list="9.0a" if is_hopper else None)
    assert torch.equal(load(build_fast(builder, request)).run(x), 2 * x + 1)


def test_a_file_that_cannot_be_split_is_compiled_whole_beside_the_others(builder, x):
    built = builder.build(files(THRUST, PLUS_ONE), 500, print)
    assert built.fallback_reason.startswith("the host half")
    assert torch.equal(load(built).run(x), 2 * x + 1)
