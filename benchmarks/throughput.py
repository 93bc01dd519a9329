"""Timed verdicts an hour for small solutions of one problem, each with new host code and kernel.

They are graded as `kettle.evaluate_many` does it. The clock starts after one other solution.
"""

import sys
import time
from collections import Counter

from common import (
    command_line,
    evaluate,
    expect,
    masked_sum_problem,
    new_solution,
    outcome_of,
    run_until,
)

from kettle.executor.grader import Grader
from kettle.executor.opening import open_executor
from kettle.executor.pool import Pool
from kettle.records.job import Job
from kettle.records.result import Result


async def measure(pool: Pool, device: str, count: int) -> None:
    problem, (judges,) = masked_sum_problem(), (await pool.capacity()).values()
    expect(await evaluate(pool, problem, new_solution(device)))
    sources = [new_solution(device) for _ in range(count)]
    jobs = [Job(task="evaluate", problem=problem, solution=source) for source in sources]
    start = time.monotonic()

    def show(_: int, result: Result) -> None:
        spent = (
            f"building {result.build.seconds:.1f} s, on the device {result.spent.device_s:.2f} s"
        )
        print(f"{time.monotonic() - start:6.1f} s: {outcome_of(result)} ({spent}) {result.flags}")

    results = await Grader(pool).grade_many(jobs, show)
    seconds, outcomes = time.monotonic() - start, Counter(map(outcome_of, results))
    rate = sum(result.timing is not None for result in results) / seconds * 3600
    print(f"{dict(outcomes)} in {seconds:.1f} s, {judges} at a time: {rate:,.0f} timed an hour")


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("--jobs", type=int, help="at a time; by default what suits the host")
    parser.add_argument("--solutions", type=int, default=128)
    options = parser.parse_args()
    with open_executor(options.device, jobs=options.jobs) as pool:
        work = measure(pool, options.device, options.solutions)
        return int(not run_until(options.deadline, pool, work))


if __name__ == "__main__":
    sys.exit(main())
