"""Masked broadcast from rank 0, in one CUDA kernel.

Eager PyTorch reads all of x, and rank 0's row again for each rank. Here a thread owns a few columns
of every row. It keeps rank 0's values in registers, and never fetches what a receiver overwrites.
That pays only on large inputs: a load that depends on the mask must wait for it, so small inputs
have a kernel of their own. Both only move bytes, so any dtype will do.
"""

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = r"""
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <cstdint>

constexpr int kThreads = 128;
// Ranks loaded before any is stored. Memory only reaches full speed with many loads in flight.
constexpr int kBatch = 4;
// Below this many words in all, the time is memory's latency, and not its bandwidth.
constexpr int64_t kFewWords = 1 << 18;
// Starting the blocks is then a good part of the time, so they are few and large.
constexpr int kFewThreads = 512, kFewBatch = 2;
constexpr int64_t kGridRows = 65535;  // the limit of a grid's second axis

template <typename Word>
__global__ void __launch_bounds__(kThreads) broadcast_columns_kernel(
    const Word* __restrict__ x, const bool* __restrict__ receives, Word* __restrict__ out,
    int64_t ranks, int64_t words) {
  const int64_t word = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (word >= words) return;
  // A streaming load: nothing is read twice, so the cache may drop it first.
  const Word root = __ldcs(x + word);

#pragma unroll 1
  for (int64_t first = 0; first < ranks; first += kBatch) {
    bool keeps[kBatch];
    Word own[kBatch] = {};
#pragma unroll
    for (int r = 0; r < kBatch; ++r) {
      keeps[r] = !receives[min(first + r, ranks - 1)] & (first + r > 0) & (first + r < ranks);
    }
#pragma unroll
    for (int r = 0; r < kBatch; ++r) {
      if (keeps[r]) own[r] = __ldcs(x + (first + r) * words + word);
    }
#pragma unroll
    for (int r = 0; r < kBatch; ++r) {
      if (first + r < ranks) out[(first + r) * words + word] = keeps[r] ? own[r] : root;
    }
  }
}

// The bits of `set` where the mask has ones, and those of `clear` elsewhere.
template <typename Word>
__device__ Word blend(unsigned mask, Word set, Word clear) {
  return (set & mask) | (clear & ~mask);
}
__device__ uint4 blend(unsigned mask, uint4 set, uint4 clear) {
  return {blend(mask, set.x, clear.x), blend(mask, set.y, clear.y), blend(mask, set.z, clear.z),
          blend(mask, set.w, clear.w)};
}

// It loads both candidates beside the mask: one trip to memory, not two.
template <typename Word>
__global__ void __launch_bounds__(kFewThreads) broadcast_few_kernel(
    const Word* __restrict__ x, const bool* __restrict__ receives, Word* __restrict__ out,
    unsigned words) {
  const unsigned rank = blockIdx.y, first = blockIdx.x * (kFewThreads * kFewBatch) + threadIdx.x;
  if (first >= words) return;
  Word root[kFewBatch], own[kFewBatch];
#pragma unroll
  for (int i = 0; i < kFewBatch; ++i) {
    const unsigned word = min(first + i * kFewThreads, words - 1);
    root[i] = __ldca(x + word);
    own[i] = __ldcs(x + (rank * words + word));
  }
  // Given `receives[rank] ? root : own`, the compiler would make the second load wait for the mask.
  const unsigned mask = -int(reinterpret_cast<const uint8_t*>(receives)[rank]) >> 8;
#pragma unroll
  for (int i = 0; i < kFewBatch; ++i) {
    const unsigned word = first + i * kFewThreads;
    if (word < words) out[rank * words + word] = blend(mask, root[i], own[i]);
  }
}

template <typename Word>
void launch(const torch::Tensor& x, const torch::Tensor& receives, torch::Tensor& out) {
  const Word* from = static_cast<const Word*>(x.data_ptr());
  Word* to = static_cast<Word*>(out.data_ptr());
  const bool* mask = receives.data_ptr<bool>();
  const int64_t ranks = x.size(0), words = x.size(1) * x.element_size() / sizeof(Word);
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  if (ranks * words < kFewWords && ranks <= kGridRows) {
    const dim3 blocks((words + kFewThreads * kFewBatch - 1) / (kFewThreads * kFewBatch), ranks);
    const unsigned threads = words < kFewThreads ? words : kFewThreads;
    broadcast_few_kernel<Word><<<blocks, threads, 0, stream>>>(from, mask, to, words);
  } else {
    const unsigned blocks = (words + kThreads - 1) / kThreads;
    broadcast_columns_kernel<Word><<<blocks, kThreads, 0, stream>>>(from, mask, to, ranks, words);
  }
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

torch::Tensor broadcast(const torch::Tensor& input, const torch::Tensor& mask) {
  TORCH_CHECK(input.is_cuda() && input.dim() == 2, "x must be a matrix on a GPU");
  TORCH_CHECK(mask.device() == input.device() && mask.dim() == 1 && mask.size(0) == input.size(0),
              "receives must hold one boolean for each rank, on the same device as x");
  const c10::cuda::CUDAGuard guard(input.device());
  const torch::Tensor x = input.contiguous(), receives = mask.contiguous();
  torch::Tensor out = at::empty(x.sizes(), x.options());
  if (out.numel() == 0) return out;

  // A load must be aligned to its size, so take the widest word on which every row starts.
  const uintptr_t starts = reinterpret_cast<uintptr_t>(x.data_ptr()) | x.size(1) * x.element_size();
  if (starts % 16 == 0) {
    launch<uint4>(x, receives, out);
  } else if (starts % 4 == 0) {
    launch<uint32_t>(x, receives, out);
  } else if (starts % 2 == 0) {
    launch<uint16_t>(x, receives, out);
  } else {
    launch<uint8_t>(x, receives, out);
  }
  return out;
}
"""

extension = load_inline(
    name="masked_broadcast_cuda",
    cpp_sources="torch::Tensor broadcast(const torch::Tensor& x, const torch::Tensor& receives);",
    cuda_sources=CUDA_SOURCE,
    functions=["broadcast"],
    extra_cuda_cflags=["-O3"],
)


class ModelNew(nn.Module):
    def forward(self, x: torch.Tensor, receives: torch.Tensor) -> torch.Tensor:
        return extension.broadcast(x, receives)
