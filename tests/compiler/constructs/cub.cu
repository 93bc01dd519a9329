#include <torch/extension.h>

#include <cub/block/block_reduce.cuh>

constexpr int kThreads = 256;
using Reduce = cub::BlockReduce<float, kThreads>;

__global__ void affine(const float* x, float* y) {
  __shared__ Reduce::TempStorage storage;
  __shared__ float one;
  const float total = Reduce(storage).Sum(1.0f / kThreads);
  if (threadIdx.x == 0) one = total;
  __syncthreads();
  y[threadIdx.x] = 2 * x[threadIdx.x] + one;
}

torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x);
  affine<<<1, kThreads>>>(x.data_ptr<float>(), y.data_ptr<float>());
  return y;
}
