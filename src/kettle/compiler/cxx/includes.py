"""Which headers each part of the split build keeps, and what replaces those that it drops.

A replacement is always a part of what it replaces, so nothing compiles that would not have.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

from kettle.compiler.cxx.lexer import Token

TYPES = "torch/types.h"
CONTEXT = "ATen/cuda/CUDAContext.h"
WIDEST = "torch/extension.h"
EXTENSION = frozenset([WIDEST, "torch/torch.h"])
WHOLE_API = EXTENSION | {"torch/all.h"}
INSIDE_EXTENSION = frozenset(["pybind11/pybind11.h", "pybind11/stl.h", "torch/python.h"])
# Parts of torch/extension.h that are small, and that code leans on without including them.
LEANED_ON = ("cmath", "math.h", "cfloat", "unistd.h")

_TORCH = re.compile(r"(?:torch|ATen|c10|THC|pybind11|caffe2)/|Python\.h")
_TORCH_FOR_KERNELS = re.compile(
    r".*\.cuh|c10/(?:util|macros)/(?:Half|BFloat16|complex|Float8|Macros).*|c10/cuda/CUDAMathCompat\.h"
    r"|ATen/(?:AccumulateType|OpMathType|NumericUtils|core/TensorAccessor)\.h"
)
_ONLY_FOR_NVCC = re.compile(
    r".*\.cuh|(?:cub|thrust|cute|cutlass|cooperative_groups|crt)/.*|cooperative_groups\.h|mma\.h"
    r"|cuda/(?:barrier|pipeline|atomic|ptx|semaphore|annotated_ptr)|cuda_(?:pipeline|awbarrier).*"
    r"|curand_kernel\.h|device_(?:functions|launch_parameters|atomic_functions)\.h|sm_\d+_.*"
    r"|math_functions\.h"
)
_NAMESPACES = {
    "cooperative_groups": "cooperative_groups",
    "mma.h": "nvcuda::wmma",
    "cub/": "cub",
    "cute/": "cute",
}

# Headers by a pattern of the names that call for them.
HALF_TYPES = {
    r"(?:nv_|make_)?half2?|__.*half.*|__h(?!ost__).*|h2?(?:exp|log|r?sqrt|rcp|tanh).*|Half": (
        "cuda_fp16.h"
    ),
    r".*bfloat16.*|BFloat16": "cuda_bf16.h",
}
FOR_KERNELS = HALF_TYPES | {
    r"Half": "c10/util/Half.h",
    r"BFloat16": "c10/util/BFloat16.h",
    r".*PackedTensorAccessor.*|.*PtrTraits": "ATen/core/TensorAccessor.h",
    r"C10_.*|CUDA_KERNEL_ASSERT": "c10/macros/Macros.h",
}
STANDARD = {
    r"min|max|clamp|swap|fill|copy|sort": "algorithm",
    r"numeric_limits": "limits",
    r"is_\w+|(?:conditional|enable_if|decay|integral_constant|remove_\w+)(?:_t)?": "type_traits",
    r"pair|make_pair|move|forward|\w+_sequence": "utility",
    r"tuple|make_tuple|tie": "tuple",
    r"array": "array",
    r"vector": "vector",
    r"string|to_string": "string",
    r"runtime_error|invalid_argument": "stdexcept",
}
EXTENSION_PARTS = {
    r"parallel_\w+|[gs]et_(?>\w*?thread)\w*|in_parallel_region|omp_\w+": "ATen/Parallel.h",
    r"manual_seed|RECORD_FUNCTION|[gs]et_num_\w*threads": "torch/utils.h",
    r"synchronize|is_available|device_count": "torch/cuda.h",
    r"fft": "torch/fft.h",
    r"special": "torch/special.h",
    r"autograd": "torch/autograd.h",
    r"TORCH_VERSION\w*": "torch/version.h",
}


def header_of(token: Token) -> str | None:
    found = token.kind == "directive" and re.match(r'#\s*include\s*[<"](.*?)[>"]', token.text)
    return found[1] if found else None


def headers_of(tokens: Iterable[Token]) -> list[str]:
    return [header for token in tokens if (header := header_of(token))]


def leading_headers(tokens: Sequence[Token]) -> list[str]:
    """Those that come before anything that could change their meaning."""
    leading, depth = [], 0
    for token in tokens:
        if (header := header_of(token)) and not depth:
            leading.append(header)
        elif token.kind == "directive" or token.text == "using":
            break
        depth += (token.text == "{") - (token.text == "}")
    return leading


def is_torch(header: str) -> bool:
    return bool(_TORCH.match(header))


def is_host_only(header: str) -> bool:
    return is_torch(header) and not _TORCH_FOR_KERNELS.fullmatch(header)


def is_device_only(header: str) -> bool:
    return bool(_ONLY_FOR_NVCC.fullmatch(header))


def is_cutlass(header: str) -> bool:
    return header.startswith(("cutlass/", "cute/"))


def is_slow_standard(header: str) -> bool:
    return header in ("iostream", "sstream", "fstream", "vector", "string", "chrono", "memory")


def called_for(table: Mapping[str, str], names: Iterable[str]) -> list[str]:
    text = "\n".join(names)
    return [h for pattern, h in table.items() if re.search(f"^(?:{pattern})$", text, re.MULTILINE)]


def empty_namespaces(headers: Iterable[str]) -> list[str]:
    """Those of device-only headers, for the aliases and using-directives that name them."""
    names = {name for h in headers for start, name in _NAMESPACES.items() if h.startswith(start)}
    return [f"namespace {name} {{}}" for name in sorted(names)]


def include_lines(headers: Iterable[str]) -> list[str]:
    return [f"#include <{header}>" for header in dict.fromkeys(headers)]
