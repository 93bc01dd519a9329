"""activation(gate) * up, forward and backward. It also solves `geglu_gate` and `geglu_tanh_gate`.

Each activation is v P(v) for some distribution function P, and one exponential gives both P and
its slope. The C library's exp takes one number at a time, so it is written out in a form that
the compiler turns into vector instructions.
"""

import itertools

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
ACTIVATIONS = ("silu", "gelu", "gelu_tanh")

CPP_SOURCE = r"""
#include <Python.h>

#include <algorithm>
#include <cmath>
#include <cstdint>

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

constexpr int64_t kTile = 512;
// PyTorch's 1 + erf and 1 + tanh cancel below this, so there GELU is 0, and here too.
constexpr float kLeast = 0x1p-26f;
enum Activation { kSilu, kGelu, kGeluTanh };  // in the order of ACTIVATIONS

// For x <= 0. With x = k ln 2 + r, this is 2^k times a short series in r.
static inline float exponential(float x) {
  // Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the lowest bits.
  const float shifted = x * 1.44269504f + 12582912.0f;
  const float r = x - (shifted - 12582912.0f) * 0.69314718f;
  const float high = ((r * (1.0f / 720) + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6;
  const float series = ((high * r + 0.5f) * r + 1) * r + 1;
  return x > -87 ? series * float_of((bits_of(shifted) + 127) << 23) : 0;
}

// With -|v| in the exponent, nothing overflows.
static inline void logistic(float v, float& p, float& slope) {
  const float small = exponential(-std::fabs(v)), upper = 1 / (1 + small);
  p = v > 0 ? upper : small * upper;
  slope = small * upper * upper;
}

// P(v) and its slope, for a whole tile.
static void distribution(int kind, const float* __restrict v, float* __restrict p,
                         float* __restrict slope) {
  if (kind == kSilu) {
    for (int j = 0; j < kTile; ++j) logistic(v[j], p[j], slope[j]);
  } else if (kind == kGeluTanh) {  // (1 + tanh(u)) / 2 is the logistic function of 2 u
    for (int j = 0; j < kTile; ++j) {
      logistic(v[j] * (1.5957691216f + 0.0713548163f * v[j] * v[j]), p[j], slope[j]);
      slope[j] *= 1.5957691216f + 0.2140644488f * v[j] * v[j];
      slope[j] = p[j] < kLeast ? 0 : slope[j];
      p[j] = p[j] < kLeast ? 0 : p[j];
    }
  } else {  // Abramowitz and Stegun's 26.2.17, which is within 7.5e-8
    for (int j = 0; j < kTile; ++j) {
      slope[j] = 0.3989422804f * exponential(-0.5f * v[j] * v[j]);
      const float t = 1 / (1 + 0.2316419f * std::fabs(v[j]));
      const float high = (1.330274429f * t - 1.821255978f) * t + 1.781477937f;
      const float tail = slope[j] * t * ((high * t - 0.356563782f) * t + 0.319381530f);
      p[j] = v[j] > 0 ? 1 - tail : tail < kLeast ? 0 : tail;
    }
  }
}

static PyObject* forward(PyObject*, PyObject* arguments) {
  int threads;
  Py_ssize_t size;
  Tensor gate, up, out;
  int kind;
  if (!PyArg_ParseTuple(arguments, "inO&O&O&i", &threads, &size, parse, &gate, parse, &up,
                        parse, &out, &kind)) {
    return nullptr;
  }

#pragma omp parallel num_threads(threads) if (size > kGrain)
  {
    float v[kTile] = {}, u[kTile], p[kTile], slope[kTile];
    std::fill_n(u, kTile, 1.0f);
#pragma omp for schedule(static)
    for (int64_t at = 0; at < size; at += kTile) {
      const int64_t count = std::min<int64_t>(kTile, size - at);
      gate.load(at, count, v);
      if (up) up.load(at, count, u);
      distribution(kind, v, p, slope);
      for (int j = 0; j < kTile; ++j) p[j] = v[j] * p[j] * u[j];
      out.store(at, count, p);
    }
  }
  Py_RETURN_NONE;
}

static PyObject* backward(PyObject*, PyObject* arguments) {
  int threads;
  Py_ssize_t size;
  Tensor gate, up, grad_out, grad_gate, grad_up;
  int kind;
  if (!PyArg_ParseTuple(arguments, "inO&O&O&O&O&i", &threads, &size, parse, &gate,
                        parse, &up, parse, &grad_out, parse, &grad_gate, parse, &grad_up, &kind)) {
    return nullptr;
  }

#pragma omp parallel num_threads(threads) if (size > kGrain)
  {
    float v[kTile] = {}, g[kTile] = {}, u[kTile], p[kTile], slope[kTile];
    std::fill_n(u, kTile, 1.0f);
#pragma omp for schedule(static)
    for (int64_t at = 0; at < size; at += kTile) {
      const int64_t count = std::min<int64_t>(kTile, size - at);
      gate.load(at, count, v);
      grad_out.load(at, count, g);
      if (up) up.load(at, count, u);
      distribution(kind, v, p, slope);
      for (int j = 0; j < kTile; ++j) {
        slope[j] = g[j] * u[j] * (p[j] + v[j] * slope[j]);
        p[j] = g[j] * (v[j] * p[j]);
      }
      grad_gate.store(at, count, slope);
      if (grad_up) grad_up.store(at, count, p);
    }
  }
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"forward", forward, METH_VARARGS}, {"backward", backward, METH_VARARGS}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "swiglu_gate_cpp", nullptr, -1, methods};
#define JOINED(left, right) left##right
#define ENTRY(name) JOINED(PyInit_, name)
PyMODINIT_FUNC ENTRY(TORCH_EXTENSION_NAME)() { return PyModule_Create(&definition); }
"""

# With no header of torch or pybind11, even PyTorch's own build takes only seconds. Loops with a
# choice in them become vector code only if their arithmetic may not trap.
extension = load_inline(
    name="swiglu_gate_cpp",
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
        getattr(extension, name)(torch.get_num_threads(), x.numel(), plain(x), *map(plain, rest))

    # One process may load this file more than once.
    names = (f"swiglu_gate_{name}_{count}" for count in itertools.count())
    free = next(each for each in names if not hasattr(torch.ops.tuned_kernels, each))
    torch.library.define(f"tuned_kernels::{free}", schema)
    torch.library.impl(f"tuned_kernels::{free}", "cpu", call)
    operator = getattr(torch.ops.tuned_kernels, free)
    return lambda *given: (operator if torch.compiler.is_compiling() else call)(*given)


launch_forward = launcher("forward", "(Tensor gate, Tensor? up, Tensor(a!) out, int kind) -> ()")
launch_backward = launcher(
    "backward",
    "(Tensor gate, Tensor? up, Tensor grad_out, Tensor(a!) grad_gate, Tensor(b!)? grad_up,"
    " int kind) -> ()",
)


def run_forward(gate, up, kind):
    dtype = gate.dtype if up is None else torch.promote_types(gate.dtype, up.dtype)
    out = torch.empty_like(gate, dtype=dtype)
    launch_forward(gate, up, out, kind)
    return out


class Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up, kind):
        ctx.save_for_backward(gate, up)
        ctx.kind = kind
        return run_forward(gate, up, kind)

    @staticmethod
    def backward(ctx, grad_out):
        if torch.is_grad_enabled():
            raise RuntimeError("gated has no second derivative")
        gate, up = ctx.saved_tensors
        grad_gate, grad_up = torch.empty_like(gate), None if up is None else torch.empty_like(up)
        launch_backward(gate, up, grad_out.contiguous(), grad_gate, grad_up, ctx.kind)
        return grad_gate, grad_up, None


def gated(gate, up, activation="silu"):
    """activation(gate) * up, or the activation alone if `up` is None."""
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}")
    other = gate if up is None else up
    if gate.dtype not in FLOATS or other.dtype not in FLOATS or other.shape != gate.shape:
        raise ValueError("gate and up must be float32, float16 or bfloat16, of one shape")
    if not (gate.is_cpu and other.is_cpu):
        raise ValueError("gate and up must be on the CPU")
    kind = ACTIVATIONS.index(activation)
    arguments = gate.contiguous(), None if up is None else up.contiguous(), kind
    if torch.is_grad_enabled() and (gate.requires_grad or other.requires_grad):
        return Gated.apply(*arguments)
    return run_forward(*arguments)


class ModelNew(nn.Module):
    def __init__(self, approximate: str | None = None):
        """The GeGLU problems give GELU's `approximate`, and SwiGLU gives nothing."""
        super().__init__()
        self.activation = {None: "silu", "none": "gelu", "tanh": "gelu_tanh"}[approximate]

    def forward(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return gated(gate, up, self.activation)
