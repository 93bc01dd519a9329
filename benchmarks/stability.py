"""How repeatable timings are: small calls again and again, and the reference against itself.

The second part uses stability_problem.py as both problem and solution, at sizes that take from
about 1 μs to about 10 ms on an H100.
"""

import statistics
import sys
from pathlib import Path

from clock import problem_of, solution_of
from common import (
    command_line,
    evaluate,
    expect,
    masked_sum_problem,
    masked_sum_solution,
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


async def repeated(executor: LocalExecutor, problem: Problem, source: str, repeats: int) -> None:
    results = [expect(await evaluate(executor, problem, source)) for _ in range(repeats)]
    timings = [result.timing for result in results if result.timing]
    for side in ("solution", "reference"):
        medians = sorted(getattr(timing, side).median_us for timing in timings)
        verdict = "within" if agree(medians[-1], medians[0], 0.02) else "NOT within"
        print(
            f"{problem.name}, the {side}'s {getattr(results[0].launches, side)} kernel(s): "
            f"{' '.join(f'{us:.2f}' for us in medians)} μs, {medians[-1] / medians[0] - 1:.1%} "
            f"apart: {verdict} 2 % or two ticks"
        )
    middle = statistics.median(timing.speedup for timing in timings)
    covering = sum(low <= middle <= high for low, high in (t.speedup_ci for t in timings))
    device_s = statistics.median(result.spent.device_s for result in results)
    print(f"{covering} of {len(timings)} intervals cover {middle:.3f}×; {device_s:.2f} s of device")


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
        await repeated(
            executor, masked_sum_problem(), masked_sum_solution(device, 10**6, 10**6), repeats
        )
        await repeated(executor, problem_of(2**14), solution_of(device), repeats)
    if device == "cpu":
        print("The reference against itself needs a GPU: Triton's interpreter is not timed.")
    elif sizes:
        await against_itself(executor, sizes)


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("--repeats", type=int, default=10, help="of the small calls; 0 skips it")
    parser.add_argument("--sizes", type=int, default=20, help="of the reference; 0 skips it")
    options = parser.parse_args()
    with LocalExecutor(options.device) as executor:
        work = measure(executor, options.device, options.repeats, options.sizes)
        return int(not run_until(options.deadline, executor, work))


if __name__ == "__main__":
    sys.exit(main())
