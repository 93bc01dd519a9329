"""C++ for the CPU, through `load_inline`."""

from kettle.backends.backend import Backend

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

CPP = Backend(
    name="cpp",
    language="C++",
    device="cpu",
    is_used=lambda names, _: bool(names & {"load_inline", "cpp_extension"}),
    instruction="Build the C++ code with `torch.utils.cpp_extension.load_inline`.",
    example=_EXAMPLE,
)
