"""The prompt's example, `(a - b) ** 2`, with a backward pass."""

from dataclasses import replace

from kettle.backends.backend import Backend

_MODULE = """

class Gap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        a, b = a.contiguous(), b.contiguous()
        ctx.save_for_backward(a, b)
        out = torch.empty_like(a)
        {launch}a, b, out)
        return out

    @staticmethod
    def backward(ctx, dy):
        a, b = ctx.saved_tensors
        da, db = torch.empty_like(a), torch.empty_like(b)
        {launch_backward}a, b, dy.contiguous(), da, db)
        return da, db


class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        return Gap.apply(a, b)
"""
_BY_EXTENSION = _MODULE.format(launch="extension.gap(", launch_backward="extension.gap_backward(")

_CPP = '''\
import torch
from torch.utils.cpp_extension import load_inline

CPP = r"""
using torch::Tensor;
static float* data(Tensor t) { return t.data_ptr<float>(); }

void gap(Tensor a, Tensor b, Tensor out) {
  float *x = data(a), *y = data(b), *z = data(out);
  for (int64_t i = 0, n = a.numel(); i < n; ++i) z[i] = (x[i] - y[i]) * (x[i] - y[i]);
}

void gap_backward(Tensor a, Tensor b, Tensor upstream, Tensor da, Tensor db) {
  float *x = data(a), *y = data(b), *dz = data(upstream), *dx = data(da), *dy = data(db);
  for (int64_t i = 0, n = a.numel(); i < n; ++i) dy[i] = -(dx[i] = 2 * (x[i] - y[i]) * dz[i]);
}
"""
FLAGS = ["-O3", "-fopenmp", "-march=native"]
extension = load_inline("gap", CPP, functions=["gap", "gap_backward"], extra_cflags=FLAGS)
'''

_CUDA = '''\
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

_TRITON = """\
import torch
import triton
import triton.language as tl


@triton.jit
def gap_kernel(a, b, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    difference = tl.load(a + i, mask=i < n) - tl.load(b + i, mask=i < n)
    tl.store(out + i, difference * difference, mask=i < n)


@triton.jit
def gap_backward_kernel(a, b, dy, da, db, n, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    difference = tl.load(a + i, mask=i < n) - tl.load(b + i, mask=i < n)
    gradient = 2 * difference * tl.load(dy + i, mask=i < n)
    tl.store(da + i, gradient, mask=i < n)
    tl.store(db + i, -gradient, mask=i < n)


def launch(kernel, a, *others):
    kernel[(triton.cdiv(a.numel(), 1024),)](a, *others, a.numel(), BLOCK=1024)
"""

_EXAMPLES = {
    "cpp": _CPP + _BY_EXTENSION,
    "cuda": _CUDA + _BY_EXTENSION,
    "triton": _TRITON
    + _MODULE.format(launch="launch(gap_kernel, ", launch_backward="launch(gap_backward_kernel, "),
}


_AROUND_FORWARD = """

class Gap(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return launch(a.detach(), b.detach())

    @staticmethod
    def backward(ctx, dy):
        a, b = ctx.saved_tensors
        da = 2 * (a - b) * dy  # launch a second kernel here in the same way
        return da, -da


class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        return Gap.apply(a, b)
"""


def with_backward(backend: Backend) -> Backend:
    """A backend without an example here gets its forward one, and PyTorch's backward."""
    wrapped = backend.function_example.replace("def run(", "def launch(") + _AROUND_FORWARD
    return replace(backend, example=_EXAMPLES.get(backend.name, wrapped))
