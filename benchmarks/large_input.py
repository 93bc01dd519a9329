"""Problems with 6.4 GB of input, graded in the memory of an 80 GB card. It needs Triton.

Each gets a right kernel, one that drops its last five elements, and one that does so only once the
trials are over, which needs the fp64 truth while the timed inputs are held.
"""

import asyncio
import sys

import torch
from common import command_line, evaluate, expect, outcome_of, run_until

from kettle.executor.local import LocalExecutor
from kettle.records.job import Problem
from kettle.records.result import Result

CARD_BYTES = 80 * 2**30
COLUMNS = 2**16
PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x, other):
        return {reference}

def get_inputs():
    x = torch.randn({rows}, {columns})
    return [x, {other}]

def get_init_inputs():
    return []
"""
SOLUTION = """
import torch, triton, triton.language as tl

@triton.jit
def kernel(x, other, out, count, COLUMNS: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    tl.store(out + i, tl.where(i < count, {element}, 7))

class ModelNew(torch.nn.Module):
    calls = 0

    def forward(self, x, other):
        self.calls += 1
        out = torch.empty_like(x)
        count = x.numel() - 5 * (self.calls > {right_calls})
        kernel[(x.numel() // 1024,)](x, other, out, count, {columns})
        return out
"""
# The second input, the reference, and one element of the output.
CASES = {
    "scaled ReLU": (
        "torch.randn(1)",
        "x.relu() * other",
        "tl.maximum(tl.load(x + i), 0) * tl.load(other)",
    ),
    "masked fill": (
        "torch.rand(x.shape) < 0.5",
        "x.masked_fill(other, 0)",
        "tl.where(tl.load(other + i), 0, tl.load(x + i))",
    ),
    "row gather": (
        "torch.randperm(len(x))",
        "x[other]",
        "tl.load(x + tl.load(other + i // COLUMNS) * COLUMNS + i % COLUMNS)",
    ),
}


async def measure(executor: LocalExecutor, name: str, rows: int, on_gpu: bool) -> None:
    other, reference, element = CASES[name]
    source = PROBLEM.format(reference=reference, rows=rows, columns=COLUMNS, other=other)

    async def grade(kind: str, right_calls: int, verdict: str) -> Result:
        solution = SOLUTION.format(element=element, right_calls=right_calls, columns=COLUMNS)
        task = asyncio.create_task(
            evaluate(executor, Problem(name="large", source=source), solution)
        )
        free = []
        while not (await asyncio.wait([task], timeout=0.01))[0]:
            free.append(torch.cuda.mem_get_info()[0] if on_gpu else 0)
        result = task.result()
        took = f"in {result.seconds:.1f} s, with {min(free) / 1e9:.1f} GB free"
        print(f"{name}, {kind}: {outcome_of(result)} {took}", *result.flags)
        return expect(result, verdict)

    right = await grade("right", sys.maxsize, "correct")
    await grade("wrong", 0, "incorrect")
    if right.timing:
        await grade("wrong when timed", right.accuracy.trials_run + 1, "incorrect")


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("--rows", type=int, default=24576, help=f"of {COLUMNS} floats")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    surplus = max(torch.cuda.mem_get_info()[1] - CARD_BYTES, 0) if on_gpu else 0
    ballast = torch.empty(surplus, dtype=torch.uint8, device=options.device)
    print(f"{ballast.nbytes / 1e9:.1f} GB of the device's memory is set aside")

    async def work() -> None:
        for name in options.cases:
            await measure(executor, name, options.rows, on_gpu)

    with LocalExecutor(options.device) as executor:
        return int(not run_until(options.deadline, executor, work()))


if __name__ == "__main__":
    sys.exit(main())
