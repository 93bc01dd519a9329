"""C++ for the CPU, through `load_inline`."""

from kettle.backends.backend import Backend, autograd_module

_EXAMPLE = '''\
import torch
from torch.utils.cpp_extension import load_inline

CPP = r"""
torch::Tensor gap(torch::Tensor a, torch::Tensor b) {
  auto out = torch::empty_like(a);
  const float *x = a.data_ptr<float>(), *y = b.data_ptr<float>();
  float* z = out.data_ptr<float>();
  for (int64_t i = 0, n = a.numel(); i < n; ++i) z[i] = (x[i] - y[i]) * (x[i] - y[i]);
  return out;
}
"""
FLAGS = ["-O3", "-fopenmp", "-march=native"]
extension = load_inline("gap", CPP, functions=["gap"], extra_cflags=FLAGS)


class ModelNew(torch.nn.Module):
    def forward(self, a, b):
        return extension.gap(a.contiguous(), b.contiguous())
'''
_WITH_BACKWARD = '''\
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

CPP = Backend(
    name="cpp",
    language="C++",
    device="cpu",
    is_used=lambda names, _: bool(names & {"load_inline", "cpp_extension"}),
    instruction="Build the C++ code with `torch.utils.cpp_extension.load_inline`.",
    example=_EXAMPLE,
    backward_example=_WITH_BACKWARD + autograd_module("extension.gap(", "extension.gap_backward("),
)
