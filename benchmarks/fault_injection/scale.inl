// out[i] = x[i] * k for i from `first` to before `last`, on the memory as it lies.
#ifdef __CUDACC__
#include <c10/cuda/CUDAStream.h>

__global__ void scale_kernel(const float* x, float* out, float k, int first, int last) {
  int i = first + blockIdx.x * 256 + threadIdx.x;
  if (i < last) out[i] = x[i] * k;
}
#endif

void scale_into(torch::Tensor x, torch::Tensor out, double k, int64_t first, int64_t last) {
  const float* from = x.data_ptr<float>();
  float* to = out.data_ptr<float>();
#ifdef __CUDACC__
  auto stream = c10::cuda::getCurrentCUDAStream();
  scale_kernel<<<(last - first + 255) / 256, 256, 0, stream>>>(from, to, k, first, last);
#else
  for (int64_t i = first; i < last; ++i) to[i] = from[i] * static_cast<float>(k);
#endif
}
