"""Times the fast build beside torch's own `load_inline`, in one run.

    python benchmarks/build_speed.py cpp
    python benchmarks/build_speed.py cuda --capability 9.0

Building for CUDA needs nvcc and a CUDA build of torch, but no GPU.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from kettle.compiler.builder import Builder
from kettle.compiler.errors import CompileError
from kettle.compiler.request import BuildRequest
from kettle.records.job import Limits
from kettle.sandbox.sandbox import Sandbox

TIMEOUT_S = 900

CPP = """
torch::Tensor run{new}(torch::Tensor x) {{
  TORCH_CHECK(x.is_contiguous(), "x must be contiguous");
  auto y = torch::empty_like(x);
  const float* in = x.data_ptr<float>();
  float* out = y.data_ptr<float>();
  at::parallel_for(0, x.numel(), 4096, [&](int64_t begin, int64_t end) {{
    for (int64_t i = begin; i < end; ++i) out[i] = std::exp(in[i]) + {edit};
  }});
  return y;
}}
"""
CUDA = """
#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>

__global__ void kernel{new}(const float* x, float* y, int n) {{
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = expf(x[i]) + {edit};
}}

torch::Tensor run{new}(torch::Tensor x) {{
  TORCH_CHECK(x.is_cuda() && x.is_contiguous(), "x must be a contiguous CUDA tensor");
  auto y = torch::empty_like(x);
  const int n = x.numel();
  kernel{new}<<<(n + 255) / 256, 256, 0, at::cuda::getCurrentCUDAStream()>>>(
      x.data_ptr<float>(), y.data_ptr<float>(), n);
  return y;
}}
"""
STOCK = """
import json, sys, time
from torch.utils.cpp_extension import load_inline
start = time.perf_counter()
load_inline(**json.load(sys.stdin))
print(time.perf_counter() - start)
"""


def request(backend: str, new: int, edit: object = 0) -> BuildRequest:
    """Another `new` changes every part of the extension; another `edit`, only its inner loop."""
    if backend == "cpp":
        sources = {
            "cpp_sources": [CPP.format(new=new, edit=edit)],
            "extra_cflags": ["-O3", "-fopenmp", "-march=native"],
        }
    else:
        sources = {
            "cpp_sources": [f"torch::Tensor run{new}(torch::Tensor x);"],
            "cuda_sources": [CUDA.format(new=new, edit=edit)],
            "extra_cuda_cflags": ["-O3"],
        }
    return BuildRequest(name=f"example{new}", functions={f"run{new}": ""}, **sources)


@contextmanager
def confined_builder(capability: tuple[int, int] | None) -> Iterator[tuple[Sandbox, Builder]]:
    """With an empty cache."""
    with tempfile.TemporaryDirectory() as name:
        cache, scratch = Path(name, "cache"), Path(name, "scratch")
        scratch.mkdir()
        with closing(Sandbox("kettle.worker.main", scratch, [cache])) as sandbox:
            run = partial(sandbox.run, limits=Limits())
            yield sandbox, Builder(cache, scratch, run, capability)


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    with suppress(CompileError):
        action()
    return time.perf_counter() - start


def stock_seconds(wanted: BuildRequest, folder: Path, capability: str) -> float:
    """`load_inline` alone, without the time to import torch."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    settings = {"TORCH_EXTENSIONS_DIR": str(folder), "TORCH_CUDA_ARCH_LIST": f"{capability}+PTX"}
    done = subprocess.run(
        [sys.executable, "-c", STOCK],
        input=json.dumps(wanted.model_dump(exclude_defaults=True)),
        env=os.environ | settings | {"PATH": path},
        stdout=subprocess.PIPE,
        text=True,
        timeout=TIMEOUT_S,
        check=True,
    )
    return float(done.stdout)


def measure(builder: Builder, backend: str, repeats: int) -> dict[str, float]:
    def build(new: int, edit: object) -> None:
        built = builder.build(request(backend, new, edit), TIMEOUT_S, print)
        assert built.fallback_reason is None, built.fallback_reason

    edits = {"new solution": 0, "edit inside the kernel": 1, "same source again": 1}
    times = {case: [] for case in [*edits, "error inside the kernel"]}
    for new in range(repeats):
        for case, edit in edits.items():
            start = time.perf_counter()
            build(new, edit)
            times[case].append(time.perf_counter() - start)
        times["error inside the kernel"].append(seconds(partial(build, new, "undeclared")))
    return {case: statistics.median(samples) for case, samples in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backend", choices=["cpp", "cuda"])
    parser.add_argument("--capability", default="9.0")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    major, minor = map(int, options.capability.split("."))

    capability = (major, minor) if options.backend == "cuda" else None
    with confined_builder(capability) as (sandbox, builder):
        print(f"{len(os.sched_getaffinity(0))} cores; confined by {', '.join(sandbox.layers)}")
        first = request(options.backend, options.repeats)
        once_s = seconds(partial(builder.build, first, TIMEOUT_S, print))
        medians = measure(builder, options.backend, options.repeats)
    with tempfile.TemporaryDirectory() as name:
        stock_s = stock_seconds(request(options.backend, 0), Path(name), options.capability)

    print(f"{'first build, empty cache':26}{once_s:7.2f} s")
    print(f"{'stock load_inline':26}{stock_s:7.2f} s")
    for case, median_s in medians.items():
        print(f"{case:26}{median_s:7.2f} s{stock_s / median_s:8.0f} ×")


if __name__ == "__main__":
    main()
