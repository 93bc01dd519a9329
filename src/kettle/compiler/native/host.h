// What nvcc gives the host code of a .cu file, for g++ to compile that code without it.
#ifndef KETTLE_HOST_H
#define KETTLE_HOST_H

#include <assert.h>
#include <cuda_runtime_api.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vector_functions.h>

// cuda_runtime.h keeps its overloads that take a kernel for nvcc alone. The three guards leave out
// the device-only headers that would come with them.
#define __COMMON_FUNCTIONS_H__
#define __DEVICE_FUNCTIONS_H__
#define __DEVICE_LAUNCH_PARAMETERS_H__
#define __CUDACC__
#include <cuda_runtime.h>
#undef __CUDACC__

#ifndef __launch_bounds__
#define __launch_bounds__(...)
#endif
#ifndef __maxnreg__
#define __maxnreg__(...)
#endif
#ifndef __cluster_dims__
#define __cluster_dims__(...)
#endif
#ifndef __grid_constant__
#define __grid_constant__
#endif
#define KETTLE_DEVICE_ONLY __attribute__((error("host code calls a __device__ function")))

// torch declares this one for nvcc alone.
namespace torch::headeronly {
template <typename T>
struct RestrictPtrTraits {
  using PtrType = T* __restrict__;
};
}  // namespace torch::headeronly
namespace at {
using torch::headeronly::RestrictPtrTraits;
}

extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block = 1, size_t shared_bytes = 0,
                                                struct CUstream_st* stream = 0);

// Exactly CUDA's overloads, so that a call with other mixed types is as ambiguous as it is there.
#define KETTLE_PAIR(Result, A, B, smaller, larger)               \
  static inline Result min(A x, B y) {                           \
    const Result a = x, b = y;                                   \
    return smaller;                                              \
  }                                                              \
  static inline Result max(A x, B y) {                           \
    const Result a = x, b = y;                                   \
    return larger;                                               \
  }
#define KETTLE_OVERLOADS(Narrow, Wide, smaller, larger) \
  KETTLE_PAIR(Narrow, Narrow, Narrow, smaller, larger)  \
  KETTLE_PAIR(Wide, Wide, Wide, smaller, larger)        \
  KETTLE_PAIR(Wide, Narrow, Wide, smaller, larger)      \
  KETTLE_PAIR(Wide, Wide, Narrow, smaller, larger)
KETTLE_OVERLOADS(int, unsigned, a < b ? a : b, a > b ? a : b)
KETTLE_OVERLOADS(long, unsigned long, a < b ? a : b, a > b ? a : b)
KETTLE_OVERLOADS(long long, unsigned long long, a < b ? a : b, a > b ? a : b)
KETTLE_OVERLOADS(float, double, fmin(a, b), fmax(a, b))
#undef KETTLE_OVERLOADS
#undef KETTLE_PAIR

#if !__GLIBC_PREREQ(2, 42)
static inline double rsqrt(double x) { return 1.0 / sqrt(x); }
static inline float rsqrtf(float x) { return static_cast<float>(rsqrt(static_cast<double>(x))); }
#endif
static inline float rsqrt(float x) { return rsqrtf(x); }

#endif
