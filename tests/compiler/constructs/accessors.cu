#include <torch/extension.h>

using Matrix = torch::PackedTensorAccessor32<float, 2, torch::RestrictPtrTraits>;

__global__ void affine(const Matrix x, Matrix y) {
  y[threadIdx.y][threadIdx.x] = std::max(2 * x[threadIdx.y][threadIdx.x] + 1, -FLT_MAX);
}

torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x);
  affine<<<1, dim3(16, 16)>>>(x.packed_accessor32<float, 2, torch::RestrictPtrTraits>(),
                              y.packed_accessor32<float, 2, torch::RestrictPtrTraits>());
  return y;
}
