"""Timed verdicts on a folder of solutions: how many an hour, and how long single ones take.

Each NAME.solution.py has its NAME.problem.py beside it. They are graded in an order that depends
only on their names. Use a cache that holds the precompiled headers and nothing else. The clock
starts once the judges have each graded a solution. A solution's own time leaves out its wait
for the device. With --one-at-a-time there is none, and its build has the cores to itself. The
judges then take turns, so each has its next workers ready, as when a model thinks between calls.
"""

import asyncio
import contextlib
import hashlib
import math
import sys
import time
from collections import Counter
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

from kettle.executor.opening import open_executor
from kettle.executor.pool import Pool
from kettle.problems.arguments import problem_from
from kettle.records.job import Limits

SUFFIX = ".solution.py"


async def measure(
    pool: Pool, device: str, files: list[Path], seconds: float, seed: int | None, *, singly: bool
) -> None:
    (jobs,) = (await pool.capacity()).values()
    problem, source = masked_sum_problem(), new_solution(device)
    firsts = [evaluate(pool, problem, source, timing=index == 0) for index in range(jobs)]
    for result in await asyncio.gather(*firsts):
        expect(result)
    jobs = 1 if singly else jobs
    waiting, outcomes, took_s, device_s = iter(files), Counter(), [], []
    start = time.monotonic()

    async def keep_busy() -> None:
        for file in waiting:
            name, began = file.name.removesuffix(SUFFIX), time.monotonic()
            problem = problem_from(file.with_name(f"{name}.problem.py"))
            result = await evaluate(
                pool, problem, file.read_text(), limits=Limits(run_s=25), seed=seed
            )
            outcomes[outcome_of(result)] += 1
            device_s.append(result.spent.device_s)
            if result.verdict != "timeout":
                took_s.append(time.monotonic() - began - result.spent.queue_s)
            print(
                f"{name}: {outcome_of(result)} in {time.monotonic() - began:.1f} s (building "
                f"{result.build.seconds:.1f}, on the device {result.spent.device_s:.1f}, waiting "
                f"{result.spent.queue_s:.1f}) {' '.join(result.flags)}"
            )

    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*(keep_busy() for _ in range(jobs))), seconds)
    elapsed_s, done = time.monotonic() - start, outcomes.total()
    print(f"{done} of {len(files)} in {elapsed_s:.0f} s, {jobs} at a time: {dict(outcomes)}")
    print(f"{done / elapsed_s * 3600:,.0f} an hour; {sum(device_s):.0f} s on the device")
    for share in (0.5, 0.95, 1) if took_s else ():
        print(
            f"{share:.0%} took at most {sorted(took_s)[math.ceil(share * len(took_s)) - 1]:.1f} s"
        )


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", type=int, help="at a time; by default what suits the host")
    parser.add_argument("--one-at-a-time", action="store_true")
    parser.add_argument("--seconds", type=float, default=3000, help="then the rest is left out")
    parser.add_argument("--seed", type=int)
    options = parser.parse_args()
    files = sorted(
        options.folder.glob(f"*{SUFFIX}"),
        key=lambda file: hashlib.sha256(file.name.encode()).digest(),
    )
    with open_executor(options.device, jobs=options.jobs) as pool:
        work = measure(
            pool, options.device, files, options.seconds, options.seed, singly=options.one_at_a_time
        )
        return int(not run_until(options.deadline, pool, work))


if __name__ == "__main__":
    sys.exit(main())
