#include <cub/device/device_reduce.cuh>

__global__ void affine(const float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x] + 1; }

void launch(const float* x, float* y) {
  size_t bytes = 0;
  if (cub::DeviceReduce::Sum(nullptr, bytes, x, y, 256) == cudaSuccess) affine<<<1, 256>>>(x, y);
}
