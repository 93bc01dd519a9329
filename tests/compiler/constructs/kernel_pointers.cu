#include <torch/extension.h>

__host__ __device__ int shared_bytes(int threads) { return threads * 256; }

template <bool Shifts>
__global__ void step(const float* x, float* y) {
  extern __shared__ float staged[];
  const int slot = shared_bytes(threadIdx.x) / sizeof(float);
  staged[slot] = x[threadIdx.x];
  y[threadIdx.x] = Shifts ? staged[slot] + 1 : 2 * staged[slot];
}

torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x);
  void (*steps[])(const float*, float*) = {step<false>, step<true>};
  const int bytes = shared_bytes(256);
  cudaFuncSetAttribute(steps[0], cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  cudaFuncSetAttribute((const void*)steps[1], cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  steps[0]<<<1, 256, bytes>>>(x.data_ptr<float>(), y.data_ptr<float>());
  (*steps[1])<<<1, 256, bytes>>>(y.data_ptr<float>(), y.data_ptr<float>());
  return y;
}
