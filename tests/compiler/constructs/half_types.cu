#include <torch/extension.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

static __global__ void affine(const __half* x, __nv_bfloat16* y, __half scale) {
  y[threadIdx.x] = __float2bfloat16(__half2float(__hmul(x[threadIdx.x], scale)) + 1);
}

torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x, torch::kBFloat16);
  x = x.to(torch::kHalf);
  affine<<<1, 256>>>(reinterpret_cast<const __half*>(x.data_ptr<at::Half>()),
                     reinterpret_cast<__nv_bfloat16*>(y.data_ptr()), __float2half(2.0f));
  return y.to(torch::kFloat);
}
