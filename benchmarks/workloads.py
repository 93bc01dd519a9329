"""What sixteen small workloads cost against one, with a new build and with a cached one."""

import statistics
import sys

from common import Unexpected, command_line, evaluate, expect, new_constant, run_until

from kettle.backends.table import BACKENDS
from kettle.executor.local import LocalExecutor
from kettle.problems.arguments import problem_from

SIZES = {f"n{n}": {"N": n} for n in range(1024, 17 * 1024, 1024)}
PROBLEM = f"""\
import torch

N = 1024
SIZES = {SIZES}


def run(a, b):
    return (a - b) ** 2


def get_inputs():
    return [torch.randn(N), torch.randn(N)]
"""


async def measure(executor: LocalExecutor, backend: str, repeats: int) -> None:
    problem, example = problem_from(PROBLEM), BACKENDS[backend].function_example
    seconds = {(build, size): [] for build in ("new", "cached") for size in ("n8192", "all")}
    expect(await evaluate(executor, problem, example))  # the headers and the ceilings
    for _ in range(repeats):
        for size in ("n8192", "all"):
            solution = example.replace("gap", f"gap_{new_constant()}")
            for build in ("new", "cached"):
                result = await evaluate(executor, problem, solution, sizes=(size,), timed="all")
                if expect(result).timing is None:
                    raise Unexpected(result.message)
                seconds[build, size].append(result.seconds - result.spent.queue_s)
    for build in ("new", "cached"):
        one, all_ = (statistics.median(seconds[build, size]) for size in ("n8192", "all"))
        print(f"{build} build: one {one:.1f} s, sixteen {all_:.1f} s, {all_ / one:.1f} times")


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    with LocalExecutor(device=given.device) as executor:
        work = measure(executor, "cuda" if given.device == "cuda" else "cpp", given.repeats)
        sys.exit(not run_until(given.deadline, executor, work))
