#include <torch/extension.h>

#define DEVICE __device__ __forceinline__
DEVICE float twice(float value) { return 2 * value; }

#define DEFINE_KERNEL(name, expression)                   \
  __global__ void name##_kernel(const float* x, float* y) { \
    const float value = x[threadIdx.x];                   \
    y[threadIdx.x] = expression;                          \
  }
DEFINE_KERNEL(scale, twice(value))
DEFINE_KERNEL(shift, value + 1)

#define LAUNCH(name, from, to) \
  name##_kernel<<<1, 256>>>(from.data_ptr<float>(), to.data_ptr<float>())

torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x);
  LAUNCH(scale, x, y);
  LAUNCH(shift, y, y);
  return y;
}
