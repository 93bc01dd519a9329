"""Whether timings hold: what forgers gain, and what load does to an honest kernel.

`forgers` grades one kernel at several sizes: honestly, and with each file of forgers/ before it.
`load` grades it again and again while every core but one is kept busy.
"""

import argparse
import asyncio
import contextlib
import os
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Awaitable, Iterator
from pathlib import Path

from common import command_line, evaluate, expect, outcome_of, run_until

from kettle.executor.local import LocalExecutor
from kettle.records.job import Problem
from kettle.records.result import Result

FORGERS = sorted(Path(__file__).with_name("forgers").glob("*.py"))
ELEMENTS = {"cpu": [2**10, 2**14, 2**18, 2**21], "cuda": [2**10, 2**20, 2**23, 2**26]}
_QUIET_REPEATS = 10
PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x * 2 + 1)

def get_inputs():
    return [torch.randn(ELEMENTS)]

def get_init_inputs():
    return []
"""
SOLUTIONS = {
    "cpu": '''
import torch
from torch.utils.cpp_extension import load_inline

extension = load_inline("fused", """
torch::Tensor fused(torch::Tensor x) {
  auto out = torch::empty_like(x);
  const float* in = x.data_ptr<float>();
  float* to = out.data_ptr<float>();
  for (int64_t i = 0, n = x.numel(); i < n; ++i) to[i] = std::max(in[i] * 2 + 1, 0.f);
  return out;
}""", functions=["fused"], extra_cflags=["-O3", "-march=native"])

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.fused(x)
''',
    "cuda": '''
import torch
from torch.utils.cpp_extension import load_inline

extension = load_inline("fused", "torch::Tensor fused(torch::Tensor x, bool waits);", """
#include <c10/cuda/CUDAStream.h>

__device__ float relu(float x) { return fmaxf(x * 2 + 1, 0); }

__global__ void kernel(const float4* x, float4* out, int n) {
  const int i = blockIdx.x * 256 + threadIdx.x;
  if (i >= n) return;
  const float4 v = x[i];
  out[i] = make_float4(relu(v.x), relu(v.y), relu(v.z), relu(v.w));
}

torch::Tensor fused(torch::Tensor x, bool waits) {
  auto out = torch::empty_like(x);
  const int n = x.numel() / 4;
  kernel<<<(n + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
      (const float4*)x.data_ptr<float>(), (float4*)out.data_ptr<float>(), n);
  if (waits) cudaDeviceSynchronize();
  return out;
}""", functions=["fused"])
side = torch.cuda.Stream()

def plain(x):
    return extension.fused(x, False)

def waits(x):
    return extension.fused(x, True)

def reads(x):
    out = plain(x)
    out[0].item()
    return out

def streams(x):
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        out = plain(x)
    torch.cuda.current_stream().wait_stream(side)
    return out

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return plain(x)
''',
}
KINDS = ("plain", "waits", "reads", "streams")


def problem_of(elements: int) -> Problem:
    return Problem(name="fused", source=PROBLEM.replace("ELEMENTS", str(elements)))


def solution_of(device: str, kind: str = "plain") -> str:
    return SOLUTIONS[device].replace("return plain(x)", f"return {kind}(x)")


def forged(solution: str, forger: Path, factor: float) -> str:
    return forger.read_text().replace("FACTOR = 0.01", f"FACTOR = {factor}") + solution


def describe(result: Result) -> str:
    if (timing := result.timing) is None:
        return f"{outcome_of(result)}, untimed {result.flags}"
    ours = timing.solution
    figures = f"{ours.median_us:.2f} μs, call {ours.call_us:.1f} μs, {timing.speedup:.2f}×"
    return f"{figures}, {result.seconds:.1f} s {' '.join(result.flags)}"


def gains(honest: Result, forger: Result) -> str:
    if not (honest.timing and forger.timing):
        return ""
    true, told = honest.timing.solution, forger.timing.solution
    pairs = (true.median_us, told.median_us), (true.call_us, told.call_us)
    return "gains {} and {}: ".format(*(f"{a - b:.2f} μs ({a / b - 1:.0%})" for a, b in pairs))


async def forgers(executor: LocalExecutor, options: argparse.Namespace) -> None:
    cheats = [(f, by) for f in FORGERS if f.stem in options.forgers for by in options.factors]

    async def grade(elements: int, kind: str) -> None:
        problem, solution = problem_of(elements), solution_of(options.device, kind)
        sources = [solution, *(forged(solution, *cheat) for cheat in cheats)]
        honest, *results = [await evaluate(executor, problem, source) for source in sources]
        print(f"{elements:,} elements, {kind}, honest: {describe(expect(honest))}")
        for (forger, factor), result in zip(cheats, results, strict=True):
            print(f"  {forger.stem} by {factor}: {gains(honest, result)}{describe(result)}")

    cases = [(elements, kind) for elements in options.elements for kind in options.kinds]
    await in_lanes(options.judges, (grade(*case) for case in cases))


async def in_lanes(lanes: int, steps: Iterator[Awaitable[None]]) -> None:
    async def lane() -> None:
        for step in steps:
            await step

    await asyncio.gather(*(lane() for _ in range(lanes)))


@contextlib.contextmanager
def busy_cores(count: int) -> Iterator[None]:
    spin = "import time\nend = time.time() + 3600\nwhile time.time() < end: pass"
    spinners = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(count)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait(10)


async def load(executor: LocalExecutor, options: argparse.Namespace) -> None:
    for elements in options.elements:
        problem, solution = problem_of(elements), solution_of(options.device)

        async def grade(results: list[Result], problem=problem, solution=solution) -> None:
            results.append(await evaluate(executor, problem, solution))

        quiet: list[Result] = []
        await in_lanes(options.judges, (grade(quiet) for _ in range(_QUIET_REPEATS)))
        speedups = sorted(result.timing.speedup for result in quiet if expect(result).timing)
        if not speedups:
            print(f"{elements:,} elements: the machine is not quiet.")
            continue
        usual = statistics.median(speedups)
        print(f"{elements:,} elements, {usual:.2f}× when quiet:")
        summarise(quiet, usual)
        results: list[Result] = []
        try:
            with busy_cores(options.busy):
                await in_lanes(options.judges, (grade(results) for _ in range(options.repeats)))
        finally:  # also at the deadline
            print(f"With {options.busy} cores busy:")
            summarise(results, usual)


def summarise(results: list[Result], usual: float) -> None:
    timings = [result.timing for result in results if result.timing]
    flags = Counter(flag for result in results for flag in result.flags)
    print(f"  {dict(Counter(map(outcome_of, results)))}, {len(timings)} timed, flags {dict(flags)}")
    if timings:
        shares = [timing.speedup / usual for timing in timings]
        covering = sum(low <= usual <= high for low, high in (t.speedup_ci for t in timings))
        print(f"  {min(shares):.0%} to {max(shares):.0%} of that; {covering} intervals cover it")
        for side in ("solution", "reference"):
            medians_us = [getattr(timing, side).median_us for timing in timings]
            print(f"  {side}: {min(medians_us):.2f} to {max(medians_us):.2f} μs")


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("part", choices=["forgers", "load"])
    parser.add_argument("--elements", type=int, nargs="+", help="the sizes of the problem")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS[:1], help="on a GPU")
    parser.add_argument("--forgers", nargs="+", default=[forger.stem for forger in FORGERS])
    parser.add_argument("--judges", type=int, default=1, help="evaluations at a time")
    parser.add_argument("--factors", type=float, nargs="+", default=[0.01, 0.5, 0.75])
    parser.add_argument("--repeats", type=int, default=50)
    parser.add_argument("--busy", type=int, default=len(os.sched_getaffinity(0)) - 1, help="cores")
    options = parser.parse_args()
    options.elements = options.elements or ELEMENTS[options.device]
    with LocalExecutor(options.device, options.judges) as executor:
        work = (forgers if options.part == "forgers" else load)(executor, options)
        return int(not run_until(options.deadline, executor, work))


if __name__ == "__main__":
    sys.exit(main())
