"""LayerNorm, forward and backward. With a residual, it also solves `layer_norm_residual`.

It is laid out like `rms_norm`, which is the one to read first. The variance is taken around the
mean, which costs a second loop: mean(x^2) - mean(x)^2 loses all its digits on shifted inputs.
"""

import itertools

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

FLOATS = (torch.float32, torch.float16, torch.bfloat16)

CPP_SOURCE = r"""
#include <Python.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

// Elements that make it worth waking the other threads.
constexpr int64_t kGrain = 1 << 15;

static inline uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
static inline float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }

static inline float from_half(uint32_t half) {
  const uint32_t exponent = half & 0x7c00, rest = (half & 0x7fff) << 13;
  const uint32_t normal = rest + (exponent == 0x7c00 ? 224 << 23 : 112 << 23);
  const uint32_t subnormal = bits_of(int(half & 0x3ff) * 0x1p-24f);
  return float_of((half & 0x8000) << 16 | (exponent ? normal : subnormal));
}

// Both of these round to the nearest value, and ties to the even one.
static inline uint32_t to_half(float value) {
  const uint32_t size = bits_of(value) & 0x7fffffff;
  const uint32_t normal = std::min((size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13, 0x7c00u);
  const uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
  const uint32_t rounded = value != value ? 0x7e00 : size < 113 << 23 ? subnormal : normal;
  return (bits_of(value) >> 16 & 0x8000) | rounded;
}

static inline uint32_t to_bfloat(float value) {
  const uint32_t bits = bits_of(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// A dense tensor, or none. The arithmetic is written once, for floats: only this knows the types.
struct Tensor {
  enum Type { kFloat, kHalf, kBfloat };  // in the order of FLOATS
  Py_ssize_t address;
  int type;

  explicit operator bool() const { return address; }
  float* floats() const { return reinterpret_cast<float*>(address); }
  uint16_t* shorts() const { return reinterpret_cast<uint16_t*>(address); }

  __attribute__((noinline)) void load(int64_t at, int64_t count, float* to) const {
    const uint16_t* from = shorts() + at;
    if (type == kFloat) std::copy_n(floats() + at, count, to);
    if (type == kHalf) for (int64_t j = 0; j < count; ++j) to[j] = from_half(from[j]);
    if (type == kBfloat) for (int64_t j = 0; j < count; ++j) to[j] = float_of(from[j] << 16);
  }

  __attribute__((noinline)) void store(int64_t at, int64_t count, const float* from) const {
    uint16_t* to = shorts() + at;
    if (type == kFloat) std::copy_n(from, count, floats() + at);
    if (type == kHalf) for (int64_t j = 0; j < count; ++j) to[j] = to_half(from[j]);
    if (type == kBfloat) for (int64_t j = 0; j < count; ++j) to[j] = to_bfloat(from[j]);
  }
};

static int parse(PyObject* pair, Tensor* to) {
  return PyArg_ParseTuple(pair, "ni", &to->address, &to->type);
}

// In many separate sums, since each addition would otherwise wait for the one before.
template <typename Term>
static inline float sum(int64_t count, Term term) {
  float sums[32] = {}, total = 0;
  int64_t j = 0;
  for (; j + 32 <= count; j += 32) {
    for (int k = 0; k < 32; ++k) sums[k] += term(j + k);
  }
#pragma omp simd reduction(+ : total)
  for (int k = 0; k < 32; ++k) total += sums[k];
  for (; j < count; ++j) total += term(j);
  return total;
}

static void add(const Tensor& from, int64_t at, int64_t count, float* to, float* scratch) {
  from.load(at, count, scratch);
  for (int64_t j = 0; j < count; ++j) to[j] += scratch[j];
}

// Stores the sum of the rows that the threads have each filled.
static void store_sum(const std::vector<double>& partials, int64_t width, const Tensor& to) {
  std::vector<float> sums(width);
  for (size_t at = 0; at < partials.size(); at += width) {
    for (int64_t j = 0; j < width; ++j) sums[j] += partials[at + j];
  }
  to.store(0, width, sums.data());
}

static std::vector<float> row_of(const Tensor& from, int64_t width, float absent) {
  std::vector<float> row(width, absent);
  if (from) from.load(0, width, row.data());
  return row;
}

static PyObject* forward(PyObject*, PyObject* arguments) {
  int threads;
  Py_ssize_t size, width;
  Tensor x, residual, weight, bias, out, total, statistics;
  float eps;
  if (!PyArg_ParseTuple(arguments, "innO&O&O&O&O&O&O&f", &threads, &size, &width, parse, &x,
                        parse, &residual, parse, &weight, parse, &bias, parse, &out, parse, &total,
                        parse, &statistics, &eps)) {
    return nullptr;
  }
  if (size == 0) Py_RETURN_NONE;
  const std::vector<float> gains = row_of(weight, width, 1), shifts = row_of(bias, width, 0);

#pragma omp parallel num_threads(threads) if (size > kGrain)
  {
    std::vector<float> buffer(2 * width);
    float* v = buffer.data();
    const float *gain = gains.data(), *shift = shifts.data();
#pragma omp for schedule(static)
    for (int64_t at = 0; at < size; at += width) {
      x.load(at, width, v);
      if (residual) {
        add(residual, at, width, v, v + width);
        total.store(at, width, v);
        total.load(at, width, v);  // as it was rounded
      }
      const float mean = sum(width, [=](int64_t j) { return v[j]; }) / width;
      const float squares = sum(width, [=](int64_t j) { return (v[j] - mean) * (v[j] - mean); });
      const float rstd = 1 / std::sqrt(squares / width + eps);
      if (statistics) {
        statistics.floats()[at / width * 2] = mean;
        statistics.floats()[at / width * 2 + 1] = rstd;
      }
      for (int64_t j = 0; j < width; ++j) v[j] = (v[j] - mean) * rstd * gain[j] + shift[j];
      out.store(at, width, v);
    }
  }
  Py_RETURN_NONE;
}

static PyObject* backward(PyObject*, PyObject* arguments) {
  int threads;
  Py_ssize_t size, width;
  Tensor x, weight, statistics, grad_out, grad_total, grad_x, grad_weight, grad_bias;
  if (!PyArg_ParseTuple(arguments, "innO&O&O&O&O&O&O&O&", &threads, &size, &width, parse, &x,
                        parse, &weight, parse, &statistics, parse, &grad_out, parse, &grad_total,
                        parse, &grad_x, parse, &grad_weight, parse, &grad_bias)) {
    return nullptr;
  }
  if (width == 0) Py_RETURN_NONE;
  const std::vector<float> gains = row_of(weight, width, 1);
  std::vector<double> gain_partials(threads * width), shift_partials(threads * width);

#pragma omp parallel num_threads(threads) if (size > kGrain)
  {
    std::vector<float> buffer(2 * width);
    float *v = buffer.data(), *g = v + width;
    double* grad_gain = gain_partials.data() + omp_get_thread_num() * width;
    double* grad_shift = shift_partials.data() + omp_get_thread_num() * width;
    const float* gain = gains.data();
#pragma omp for schedule(static)
    for (int64_t at = 0; at < size; at += width) {
      x.load(at, width, v);
      grad_out.load(at, width, g);
      const float* saved = statistics.floats() + at / width * 2;
      const float mean = saved[0], rstd = saved[1];
      float level = 0, along = 0;
#pragma omp simd reduction(+ : level, along)
      for (int64_t j = 0; j < width; ++j) {
        v[j] = (v[j] - mean) * rstd;
        grad_gain[j] += g[j] * v[j];
        grad_shift[j] += g[j];
        g[j] *= gain[j];
        level += g[j];
        along += g[j] * v[j];
      }
      level /= width, along /= width;
      for (int64_t j = 0; j < width; ++j) g[j] = (g[j] - level - v[j] * along) * rstd;
      if (grad_total) add(grad_total, at, width, g, v);
      grad_x.store(at, width, g);
    }
  }
  if (grad_weight) store_sum(gain_partials, width, grad_weight);
  if (grad_bias) store_sum(shift_partials, width, grad_bias);
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"forward", forward, METH_VARARGS}, {"backward", backward, METH_VARARGS}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "layer_norm_cpp", nullptr, -1, methods};
#define JOINED(left, right) left##right
#define ENTRY(name) JOINED(PyInit_, name)
PyMODINIT_FUNC ENTRY(TORCH_EXTENSION_NAME)() { return PyModule_Create(&definition); }
"""

# With no header of torch or pybind11, even PyTorch's own build takes only seconds. Loops with a
# choice in them become vector code only if their arithmetic may not trap.
extension = load_inline(
    name="layer_norm_cpp",
    cpp_sources=CPP_SOURCE,
    no_implicit_headers=True,
    extra_cflags=["-O3", "-fopenmp", "-march=native", "-fno-trapping-math"],
)


def plain(argument):
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr(), FLOATS.index(argument.dtype)
    return (0, 0) if argument is None else argument


def launcher(name, schema):
    """A function of the extension, on tensors. torch.compile gets it as an operator."""

    def call(x, *rest):
        sizes = torch.get_num_threads(), x.numel(), x.shape[-1]
        getattr(extension, name)(*sizes, plain(x), *map(plain, rest))

    # One process may load this file more than once.
    names = (f"layer_norm_{name}_{count}" for count in itertools.count())
    free = next(each for each in names if not hasattr(torch.ops.tuned_kernels, each))
    torch.library.define(f"tuned_kernels::{free}", schema)
    torch.library.impl(f"tuned_kernels::{free}", "cpu", call)
    operator = getattr(torch.ops.tuned_kernels, free)
    return lambda *given: (operator if torch.compiler.is_compiling() else call)(*given)


launch_forward = launcher(
    "forward",
    "(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor(a!) out,"
    " Tensor(b!)? total, Tensor(c!)? statistics, float eps) -> ()",
)
launch_backward = launcher(
    "backward",
    "(Tensor x, Tensor? weight, Tensor statistics, Tensor grad_out, Tensor? grad_total,"
    " Tensor(a!) grad_x, Tensor(b!)? grad_weight, Tensor(c!)? grad_bias) -> ()",
)


def run_forward(x, weight, bias, residual, eps, dtype, for_backward):
    total = None
    if residual is not None:
        total = torch.empty_like(x, dtype=torch.promote_types(x.dtype, residual.dtype))
    out = torch.empty_like(x if total is None else total, dtype=dtype)
    statistics = x.new_empty((*x.shape[:-1], 2), dtype=torch.float32) if for_backward else None
    launch_forward(x, residual, weight, bias, out, total, statistics, eps)
    return out, total, statistics


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, residual, eps, dtype):
        out, total, statistics = run_forward(x, weight, bias, residual, eps, dtype, True)
        ctx.save_for_backward(x if total is None else total, weight, bias, statistics)
        return out if total is None else (out, total)

    @staticmethod
    def backward(ctx, grad_out, grad_total=None):
        if torch.is_grad_enabled():
            raise RuntimeError("layer_norm has no second derivative")
        x, weight, bias, statistics = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        upstream = grad_out.contiguous(), None if grad_total is None else grad_total.contiguous()
        launch_backward(x, weight, statistics, *upstream, grad_x, grad_weight, grad_bias)
        return grad_x, grad_weight, grad_bias, None if grad_total is None else grad_x, None, None


def checked(name, tensor, shape):
    if tensor is None:
        return None
    if tensor.dtype not in FLOATS or tensor.shape != shape:
        raise ValueError(f"{name} must be float32, float16 or bfloat16, of shape {tuple(shape)}")
    if not tensor.is_cpu:
        raise ValueError(f"{name} must be on the CPU")
    return tensor.contiguous()


def layer_norm(x, weight, bias, eps, residual=None, dtype=None):
    """(x - mean) / sqrt(variance + eps) * weight + bias over the last axis. Either may be None.

    With a `residual`, it normalises x + residual, and returns that sum as well. The result has the
    input's type, unless `dtype` names another.
    """
    shape = x.shape
    x, residual = checked("x", x, shape), checked("residual", residual, shape)
    weight, bias = checked("weight", weight, (shape[-1],)), checked("bias", bias, (shape[-1],))
    arguments = x, weight, bias, residual, eps, dtype
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in arguments[:4]):
        return LayerNorm.apply(*arguments)
    out, total, _ = run_forward(*arguments, False)
    return out if total is None else (out, total)


class ModelNew(nn.Module):
    def __init__(self, hidden: int):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden))
        self.bias = nn.Parameter(torch.zeros(hidden))

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None):
        return layer_norm(x, self.weight, self.bias, 1e-5, residual)
