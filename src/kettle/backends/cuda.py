"""CUDA, through `load_inline`, `load` or NVRTC."""

import ast
from collections.abc import Sequence
from types import ModuleType

from kettle.backends.backend import Backend, Hooks, autograd_module
from kettle.backends.cpp import CPP

_EXAMPLE = '''\
import torch
from torch.utils.cpp_extension import load_inline

CUDA = r"""
#include <ATen/cuda/CUDAContext.h>

__global__ void gap_kernel(const float* a, const float* b, float* out, int64_t n) {
  int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
  if (i < n) out[i] = (a[i] - b[i]) * (a[i] - b[i]);
}

torch::Tensor gap(torch::Tensor a, torch::Tensor b) {
  auto out = torch::empty_like(a);
  int64_t n = a.numel();
  gap_kernel<<<(n + 255) / 256, 256, 0, at::cuda::getCurrentCUDAStream()>>>(
      a.data_ptr<float>(), b.data_ptr<float>(), out.data_ptr<float>(), n);
  return out;
}
"""
DECLARATION = "torch::Tensor gap(torch::Tensor a, torch::Tensor b);"
extension = load_inline("gap", DECLARATION, CUDA, functions=["gap"], extra_cuda_cflags=["-O3"])


class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        return extension.gap(a.contiguous(), b.contiguous())
'''
_WITH_BACKWARD = '''\
import torch
from torch.utils.cpp_extension import load_inline

CUDA = r"""
#include <ATen/cuda/CUDAContext.h>

__global__ void gap_kernel(float* a, float* b, float* out, int64_t n) {
  int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
  if (i < n) out[i] = (a[i] - b[i]) * (a[i] - b[i]);
}

__global__ void gap_backward_kernel(float* a, float* b, float* dy, float* da, float* db,
                                    int64_t n) {
  int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
  if (i < n) db[i] = -(da[i] = 2 * (a[i] - b[i]) * dy[i]);
}

static float* data(torch::Tensor t) { return t.data_ptr<float>(); }

void gap(torch::Tensor a, torch::Tensor b, torch::Tensor out) {
  gap_kernel<<<(a.numel() + 255) / 256, 256, 0, at::cuda::getCurrentCUDAStream()>>>(
      data(a), data(b), data(out), a.numel());
}

void gap_backward(torch::Tensor a, torch::Tensor b, torch::Tensor dy, torch::Tensor da,
                  torch::Tensor db) {
  gap_backward_kernel<<<(a.numel() + 255) / 256, 256, 0, at::cuda::getCurrentCUDAStream()>>>(
      data(a), data(b), data(dy), data(da), data(db), a.numel());
}
"""
DECLARATIONS = """
void gap(torch::Tensor, torch::Tensor, torch::Tensor);
void gap_backward(torch::Tensor, torch::Tensor, torch::Tensor, torch::Tensor, torch::Tensor);
"""
extension = load_inline("gap", DECLARATIONS, CUDA, functions=["gap", "gap_backward"])
'''
# In torch, cuda-bindings, CuPy and cuda-core.
_NVRTC_NAMES = ("_compile_kernel", "_nvrtc_compile", "nvrtc", "RawKernel", "RawModule", "Program")


def _asks_for_nvcc(node: ast.AST) -> bool:
    match node:
        case ast.keyword("cuda_sources", ast.Constant(None | "") | ast.List([])):
            return False
        case ast.keyword("cuda_sources") | ast.keyword("with_cuda", ast.Constant(True)):
            return True
        case ast.Constant(str(text)):
            return "__global__" in text or text.endswith(".cu")
    return False


def _is_used(names: set[str], nodes: Sequence[ast.AST]) -> bool:
    builds = CPP.is_used(names, nodes) or not names.isdisjoint(_NVRTC_NAMES)
    return builds and any(map(_asks_for_nvcc, nodes))


def _hook_torchs_nvrtc(utils: ModuleType, hooks: Hooks) -> None:
    hooks.compiles(utils, "_nvrtc_compile")
    hooks.count_launches(utils._CudaKernel, "__call__")


CUDA = Backend(
    name="cuda",
    language="CUDA",
    device="cuda",
    is_used=_is_used,
    instruction="Build the CUDA code with `torch.utils.cpp_extension.load_inline`.",
    example=_EXAMPLE,
    backward_example=_WITH_BACKWARD + autograd_module("extension.gap(", "extension.gap_backward("),
    hooks={
        "torch.cuda._utils": _hook_torchs_nvrtc,
        "cuda.bindings.nvrtc": lambda nvrtc, hooks: hooks.compiles(nvrtc, "nvrtcCompileProgram"),
        "cupy.cuda.compiler": lambda cupy, hooks: hooks.compiles(cupy._NVRTCProgram, "compile"),
    },
)
