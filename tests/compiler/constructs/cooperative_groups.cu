#include <torch/extension.h>
#include <cooperative_groups.h>

namespace cg = cooperative_groups;

__global__ void affine(float* x, float* y) {
  cg::grid_group grid = cg::this_grid();
  const int i = grid.thread_rank();
  y[255 - i] = 2 * x[255 - i];
  grid.sync();
  y[i] += 1;
}

torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x);
  float *in = x.data_ptr<float>(), *out = y.data_ptr<float>();
  void* arguments[] = {&in, &out};
  TORCH_CHECK(cudaLaunchCooperativeKernel((void*)affine, 4, 64, arguments) == cudaSuccess);
  return y;
}
