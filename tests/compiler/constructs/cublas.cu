#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <cublas_v2.h>

__global__ void ones(float* y) { y[threadIdx.x] = 1; }

torch::Tensor run(torch::Tensor x) {
  auto y = torch::empty_like(x);
  ones<<<1, 256, 0, at::cuda::getCurrentCUDAStream()>>>(y.data_ptr<float>());
  const float two = 2;
  const cublasStatus_t status = cublasSaxpy(at::cuda::getCurrentCUDABlasHandle(), 256, &two,
                                            x.data_ptr<float>(), 1, y.data_ptr<float>(), 1);
  TORCH_CHECK(status == CUBLAS_STATUS_SUCCESS);
  return y;
}
