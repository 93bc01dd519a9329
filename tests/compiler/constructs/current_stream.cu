#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>

__global__ void affine(const float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x] + 1; }

torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x);
  const c10::cuda::CUDAGuard guard(x.device());
  affine<<<1, min(256, (int)x.numel()), 0, at::cuda::getCurrentCUDAStream()>>>(
      x.data_ptr<float>(), y.data_ptr<float>());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return y;
}
