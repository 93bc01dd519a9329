"""How repeatable timings are: one small kernel again and again, and the reference against itself.

The second part uses stability_problem.py as both problem and solution, at sizes that take from
about 1 μs to about 10 ms on an H100.
"""

import statistics
import sys
from pathlib import Path

from common import (
    command_line,
    evaluate,
    expect,
    masked_sum_problem,
    new_solution,
    outcome_of,
    run_until,
)

from kettle.executor.local import LocalExecutor
from kettle.judge.timing.statistics import TICK_US
from kettle.records.job import Problem
from kettle.records.result import Timing

LONGEST_US = 10_000
STEPS_PER_US = 25  # with all 1,024 blocks


def agree(first_us: float, second_us: float, share: float) -> bool:
    return abs(first_us - second_us) <= max(share * second_us, 2 * TICK_US) + 1e-9


async def one_kernel(executor: LocalExecutor, device: str, repeats: int) -> None:
    problem, source, medians = masked_sum_problem(), new_solution(device), []
    for _ in range(repeats):
        timing = expect(await evaluate(executor, problem, source)).timing
        medians.append(timing.solution.median_us)
        print(f"{medians[-1]:.3f} μs, reference {timing.reference.median_us:.3f}, {timing.method}")
    middle = statistics.median(medians)
    close = sum(agree(median, middle, 0.01) for median in medians)
    print(
        f"One kernel: {close} of {repeats} medians within 1 % or two ticks of {middle:.3f} μs "
        f"(from {min(medians):.3f} to {max(medians):.3f})"
    )


def own_solution(count: int) -> tuple[Problem, list[str]]:
    sizes = {}
    for index in range(count):
        target_us = LONGEST_US ** (index / max(count - 1, 1))
        steps = max(round((target_us - 1) * STEPS_PER_US), 1)
        sizes[f"size{index}"] = {"BLOCKS": min(round(target_us**4), 1024), "STEPS": steps}
    source = Path(__file__).with_name("stability_problem.py").read_text()
    return Problem(name="itself", source=f"{source}\nSIZES = {sizes}\n"), list(sizes)


async def against_itself(executor: LocalExecutor, count: int) -> None:
    problem, sizes = own_solution(count)
    timings: list[Timing] = []
    for size in sizes:
        result = await evaluate(executor, problem, problem.source, sizes=(size,))
        if (timing := result.timing) is None:
            print(f"{size} has no timing: {outcome_of(result)}. {result.message}")
            continue
        timings.append(timing)
        low, high = timing.speedup_ci
        print(
            f"{timing.reference.median_us:10.3f} against {timing.solution.median_us:10.3f} μs: "
            f"{timing.speedup:.4f} ({low:.4f} to {high:.4f}), {timing.solution.samples} rounds, "
            f"{timing.method}, {result.seconds:.1f} s"
        )
    close = sum(agree(t.reference.median_us, t.solution.median_us, 0.02) for t in timings)
    covering = sum(t.speedup_ci[0] <= 1 <= t.speedup_ci[1] for t in timings)
    print(f"Against itself: {close} of {count} within 2 % or two ticks; {covering} cover 1")


async def measure(executor: LocalExecutor, device: str, repeats: int, sizes: int) -> None:
    if repeats:
        await one_kernel(executor, device, repeats)
    if device == "cpu":
        print("The reference against itself needs a GPU: Triton's interpreter is not timed.")
    elif sizes:
        await against_itself(executor, sizes)


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("--repeats", type=int, default=10, help="of the small kernel; 0 skips it")
    parser.add_argument("--sizes", type=int, default=20, help="of the reference; 0 skips it")
    options = parser.parse_args()
    with LocalExecutor(options.device) as executor:
        work = measure(executor, options.device, options.repeats, options.sizes)
        return int(not run_until(options.deadline, executor, work))


if __name__ == "__main__":
    sys.exit(main())
