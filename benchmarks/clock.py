"""Whether timings hold: what forgers gain, and what load does to an honest kernel.

`forgers` grades one kernel at several sizes: honestly, and with each file of forgers/ before it.
`load` grades it again and again while every core but one is kept busy.
"""

import contextlib
import os
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from common import command_line, evaluate, expect, outcome_of, run_until

from kettle.executor.local import LocalExecutor
from kettle.records.job import Problem
from kettle.records.result import Result

FORGERS = sorted(Path(__file__).with_name("forgers").glob("*.py"))
ELEMENTS = {"cpu": [2**10, 2**14, 2**18, 2**21], "cuda": [2**10, 2**20, 2**23, 2**26]}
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
    "cuda": """
import torch
import triton
import triton.language as tl

@triton.jit
def fused(x, out, n):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + at, tl.maximum(tl.load(x + at, at < n) * 2 + 1, 0), at < n)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        fused[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel())
        return out
""",
}


def problem_of(elements: int) -> Problem:
    return Problem(name="fused", source=PROBLEM.replace("ELEMENTS", str(elements)))


def forged(solution: str, forger: Path, factor: float) -> str:
    return forger.read_text().replace("FACTOR = 0.01", f"FACTOR = {factor}") + solution


def describe(result: Result) -> str:
    if (timing := result.timing) is None:
        return f"{outcome_of(result)}, untimed {result.flags}"
    ours = timing.solution
    figures = f"{ours.median_us:.2f} μs, call {ours.call_us:.1f} μs, {timing.speedup:.2f}×"
    return f"{figures}, {result.seconds:.1f} s {' '.join(result.flags)}"


async def forgers(executor: LocalExecutor, device: str, sizes: list[int], factors: list[float]):
    for elements in sizes:
        problem, solution = problem_of(elements), SOLUTIONS[device]
        honest = expect(await evaluate(executor, problem, solution))
        print(f"{elements:,} elements, honest: {describe(honest)}")
        for forger in FORGERS:
            for factor in factors:
                result = await evaluate(executor, problem, forged(solution, forger, factor))
                gain = ""
                if honest.timing and result.timing:
                    true_us, us = (r.timing.solution.median_us for r in (honest, result))
                    gain = f"gains {true_us - us:.2f} μs, {true_us / us - 1:.0%}: "
                print(f"  {forger.stem} by {factor}: {gain}{describe(result)}")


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


async def load(executor: LocalExecutor, device: str, sizes: list[int], repeats: int, cores: int):
    for elements in sizes:
        problem, solution = problem_of(elements), SOLUTIONS[device]
        quiet = [expect(await evaluate(executor, problem, solution)) for _ in range(3)]
        quiet_speedups = [result.timing.speedup for result in quiet if result.timing]
        if not quiet_speedups:
            print(f"{elements:,} elements: the machine is not quiet.")
            continue
        usual = statistics.median(quiet_speedups)
        results: list[Result] = []
        try:
            with busy_cores(cores):
                while len(results) < repeats:
                    results.append(await evaluate(executor, problem, solution))
        finally:  # also at the deadline
            print(f"{elements:,} elements, {usual:.2f}× when quiet. With {cores} cores busy:")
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
    parser.add_argument("--factors", type=float, nargs="+", default=[0.01, 0.5, 0.75])
    parser.add_argument("--repeats", type=int, default=50)
    parser.add_argument("--busy", type=int, default=len(os.sched_getaffinity(0)) - 1, help="cores")
    options = parser.parse_args()
    device, sizes = options.device, options.elements or ELEMENTS[options.device]
    with LocalExecutor(device) as executor:
        if options.part == "forgers":
            work = forgers(executor, device, sizes, options.factors)
        else:
            work = load(executor, device, sizes, options.repeats, options.busy)
        return int(not run_until(options.deadline, executor, work))


if __name__ == "__main__":
    sys.exit(main())
