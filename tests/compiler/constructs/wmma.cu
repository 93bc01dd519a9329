#include <torch/extension.h>
#include <mma.h>

using namespace nvcuda;

__global__ void affine(const half* twice, const half* x, float* y) {
  wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> a;
  wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::row_major> b;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> c;
  wmma::fill_fragment(c, 1.0f);
  wmma::load_matrix_sync(a, twice, 16);
  wmma::load_matrix_sync(b, x, 16);
  wmma::mma_sync(c, a, b, c);
  wmma::store_matrix_sync(y, c, 16, wmma::mem_row_major);
}

torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x);
  x = x.to(torch::kHalf);
  auto twice = 2 * torch::eye(16, x.options());
  affine<<<1, 32>>>((half*)twice.data_ptr(), (half*)x.data_ptr(), y.data_ptr<float>());
  return y;
}
