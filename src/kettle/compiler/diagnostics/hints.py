"""The likely fix for the slips that are made most often."""

import re
from collections.abc import Mapping

from kettle.common.extras import install_command
from kettle.compiler.diagnostics.origins import origin_of
from kettle.compiler.diagnostics.parsing import Diagnostic, unknown_name
from kettle.compiler.request import MAIN, is_cuda

_MOST_CHARS = 2000  # the patterns take more than linear time
_HEADERS = {
    r"get(?:Current|Default)CUDAStream|getStreamFromPool|CUDAStream|getCurrentDeviceProperties"
    r"|getCurrentCUDABlas\w*Handle": "ATen/cuda/CUDAContext.h",
    r"(?:Optional)?CUDA(?:Stream)?Guard": "c10/cuda/CUDAGuard.h",
    r"C10_CUDA_(?:KERNEL_LAUNCH_)?CHECK": "c10/cuda/CUDAException.h",
    r"AT_CUDA_CHECK": "ATen/cuda/Exceptions.h",
    r"gpuAtomic\w+": "ATen/cuda/Atomic.cuh",
    r"acc_type": "ATen/AccumulateType.h",
    r"parallel_(?:for|reduce)": "ATen/Parallel.h",
    r"CUDART_[A-Z0-9_]+_F|CUDART_(?:INF|NAN|PI)": "math_constants.h",
    r"(?:FLT|DBL)_(?:MAX|MIN|EPSILON)": "cfloat",
    r"(?:__)?half2?|__float2half\w*|__half2float": "cuda_fp16.h",
    r"(?:__)?nv_bfloat162?": "cuda_bf16.h",
    r"__nv_fp8\w+": "cuda_fp8.h",
    r"cublasLt\w+": "cublasLt.h",
    r"cublas\w+|CUBLAS_\w+": "cublas_v2.h",
    r"curand\w*": "curand_kernel.h",
    r"__pipeline_\w+": "cuda_pipeline.h",
    r"cooperative_groups": "cooperative_groups.h",
    r"nvcuda|wmma": "mma.h",
    r"cub": "cub/cub.cuh",
    r"cudaStream_t|cudaError_t|dim3": "cuda_runtime.h",
    r"omp_\w+": "omp.h",
    r"__m(?:128|256|512)[di]?|_mm(?:256|512)?_\w+": "immintrin.h",
}
_MESSAGES = {
    r"calling a __host__ function|__device__ function.*from a __host__": (
        "Mark a function that kernels call with __device__. Tensors and their methods exist only "
        "on the host: pass pointers and sizes."
    ),
    r"(?:Half|BFloat16) ?\*.*(?:half|bfloat16)|(?:half|bfloat16) ?\*.*(?:Half|BFloat16)": (
        "Cast the pointer, as in reinterpret_cast<__half*>(x.data_ptr<at::Half>())."
    ),
    r"^(?!.*\*)(?=.*(?:operator|conver|constructor)).*\b(?:__half|half|__nv_bfloat16)2?\b": (
        "PyTorch turns off the operators and implicit conversions of half types. Convert with "
        "__half2float and __float2half, or use intrinsics such as __hadd."
    ),
    r"(?:redefinition|multiple definition).*(?:PyInit_|pybind11_)": (
        "`functions=` writes a PYBIND11_MODULE of its own. Keep only one of the two."
    ),
    r"undefined symbol: .*data_ptr<": (
        "data_ptr knows only PyTorch's own types. Cast its result, as in "
        "reinterpret_cast<__half*>(x.data_ptr<at::Half>())."
    ),
    r"undefined symbol": (
        "Give the prototype and the definition the same parameter types, const and & included, "
        'and put extern "C" on both or neither.'
    ),
    r"multiple definition": "Define it in one source, and only declare it in the other.",
    r"DeprecatedTypeProperties": "Give AT_DISPATCH x.scalar_type(), not x.type().",
    r"(?:for call to '|overloaded function \")(?:std::)?(?:min|max)\b": (
        "Give min and max two arguments of one type, as in std::min<int64_t>(a, b)."
    ),
    r"too much shared data": (
        "Static shared memory ends at 48 KiB. Use less, or use extern __shared__ memory with "
        "cudaFuncAttributeMaxDynamicSharedMemorySize."
    ),
    r"not supported on \.target 'sm_(?:9|1\d)\d'": (
        "Instructions of one architecture, such as wgmma, need its own target. Before load_inline, "
        'set os.environ["TORCH_CUDA_ARCH_LIST"] to the compute capability and an a, as in "9.0a".'
    ),
    r"^assembler: |^ptxas .*(?:known instruction|[Pp]arsing error)": (
        "Check the instructions and operands in asm(...): host code takes this CPU's assembly, and "
        "device code takes PTX."
    ),
    r"Killed|internal compiler error|died due to signal|without naming an error": (
        "The compiler may have crashed or run out of memory. Unroll and instantiate less, and "
        "remove unusual flags."
    ),
    r'namespace "cub\S*" has no member "(?:Max|Min|Sum)"': (
        "CUDA 13 removed these from CUB. Use cuda::maximum<>{}, cuda::minimum<>{} or "
        "cuda::std::plus<>{}, from <cuda/functional>."
    ),
    r"Unsupported gpu architecture": (
        "Leave out -arch, -gencode and TORCH_CUDA_ARCH_LIST: the build is for the GPU that is "
        "present."
    ),
    r"target specific option mismatch": "Add -march=native to extra_cflags.",
    r"unrecognized command.line option": "extra_cflags go to g++; nvcc's go in extra_cuda_cflags.",
    r"C\+\+\d+ or later": "Remove the -std flag: PyTorch sets the standard that it needs.",
    r"\"#\" not expected|stray '#'": "A directive such as #pragma must have a line of its own.",
    r"no entry point": "Pass `functions`, or write PYBIND11_MODULE(TORCH_EXTENSION_NAME, m).",
    r"^(?!ld).*No such file or directory": (
        "Only the headers of the system, CUDA, PyTorch and CUTLASS can be included, and those that "
        "the solution brings. Put your own code in the source strings."
    ),
    r"missing (?:terminating \"|closing quote)": (
        'Python may have turned a \\n into a line break: write the source as r"""...""".'
    ),
}


def argument_of(file: str) -> str:
    return "cuda_sources" if is_cuda(file) else "cpp_sources"


def hint(diagnostic: Diagnostic, sources: Mapping[str, str]) -> str | None:
    source = sources.get(diagnostic.file or "", "")
    line = "".join(source.split("\n")[(diagnostic.line or 1) - 1 :][:1])[:_MOST_CHARS]
    unknown = unknown_name(diagnostic)
    origin = origin_of(source, diagnostic.line or 1)
    if re.match(r"(?:cutlass|cute)/\S+: No such file", diagnostic.message):
        return f"Check its name. kettle finds CUTLASS after: {install_command('cutlass')}"
    by_gcc = diagnostic.file and not is_cuda(diagnostic.file)
    if by_gcc and re.search(r"<<<|\b__(?:global|device)__\b", line):
        if origin:
            return "g++ compiles .cpp files. Kernels and their launches belong in a .cu file."
        return "g++ compiles cpp_sources. Kernels and their launches belong in cuda_sources."
    if unknown and line.startswith("m.def(") and diagnostic.file == MAIN:
        return (
            f"Each name in `functions` must be declared in cpp_sources, also where cuda_sources "
            f"defines it. Add the prototype of {unknown[1]} there."
        )
    if diagnostic.file and (unknown or "namespace name" in diagnostic.message):
        # `at::cuda::CUDAGuard` can fail at its namespace, so the line's other names count too.
        scoped = (
            re.findall(r"(\w+)(?=::)|::(\w+)", line) if not unknown or unknown[1] == "cuda" else []
        )
        for name in [*(unknown[1:] if unknown else ()), *map("".join, scoped)]:
            for pattern, header in _HEADERS.items():
                if re.fullmatch(pattern, name) and header not in source:
                    place = origin[0] if origin else argument_of(diagnostic.file)
                    return f"Add `#include <{header}>` to {place}."
    text = " ".join([diagnostic.message, *diagnostic.notes])[:_MOST_CHARS]
    return next((fix for pattern, fix in _MESSAGES.items() if re.search(pattern, text)), None)
