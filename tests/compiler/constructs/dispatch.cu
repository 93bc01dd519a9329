#include <torch/extension.h>
#include <ATen/AccumulateType.h>

template <typename scalar_t>
__global__ void affine(const scalar_t* __restrict__ x, scalar_t* __restrict__ y) {
  at::acc_type<scalar_t, true> value = x[threadIdx.x];
  y[threadIdx.x] = static_cast<scalar_t>(2 * value + 1);
}

torch::Tensor run(torch::Tensor x) {
  x = x.to(torch::kBFloat16);
  auto y = torch::empty_like(x);
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "affine", [&] {
    affine<scalar_t><<<1, 256>>>(x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>());
  });
  return y.to(torch::kFloat);
}
