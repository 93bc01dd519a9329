#include <torch/extension.h>

#define COUNT 2
__constant__ float coefficients[COUNT];
static __device__ int calls = 0;

__global__ void affine(const float* x, float* y) {
  atomicAdd(&calls, 1);
  y[threadIdx.x] = coefficients[0] * x[threadIdx.x] + coefficients[1];
}

torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x);
  const float values[COUNT] = {2, 1};
  TORCH_CHECK(cudaMemcpyToSymbol(coefficients, values, sizeof(coefficients)) == cudaSuccess);
  affine<<<1, 256>>>(x.data_ptr<float>(), y.data_ptr<float>());
  int seen = 0;
  cudaMemcpyFromSymbol(&seen, calls, sizeof(int));
  TORCH_CHECK(seen >= 256);
  return y;
}
