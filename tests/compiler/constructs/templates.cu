#include <torch/extension.h>

namespace {

enum class Mode { Scale, Shift };

struct Shift {
  float by;
  __host__ __device__ explicit Shift(float by) : by{by} {}
  __device__ __forceinline__ float operator()(float value) const { return value + by; }
};

template <int Threads, Mode mode, class Operation>
__global__ void __launch_bounds__(Threads) apply(const float* x, float* y, Operation operation) {
  const float value = x[threadIdx.x];
  y[threadIdx.x] = mode == Mode::Scale ? 2 * value : operation(value);
}

template <int Threads>
void launch(const float* x, float* y) {
  apply<Threads, Mode::Scale><<<1, Threads>>>(x, y, Shift(0));
  apply<Threads, Mode::Shift><<<1, Threads>>>(y, y, Shift(1));
}

}  // namespace

torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x);
  launch<256>(x.data_ptr<float>(), y.data_ptr<float>());
  return y;
}
