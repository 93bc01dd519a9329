#include <torch/extension.h>

__global__ void affine(const float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x] + 1; }

torch::Tensor run(torch::Tensor x, int threads) {
  auto y = torch::empty_like(x);
  affine<<<1, threads>>>(x.data_ptr<float>(), y.data_ptr<float>());
  return y;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("run", &run, "2x + 1", py::arg("x"), py::arg("threads") = 256);
}
