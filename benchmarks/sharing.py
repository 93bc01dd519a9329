"""Seconds on the device for solutions of one problem: in one group, and one after another.

The solutions are copies of one that differ in a comment, so there is only one build. A first
evaluation, which makes that build and compiles the baselines, is not counted.
"""

import statistics
import sys
from pathlib import Path

from common import command_line, expect, masked_sum_problem, new_solution, run_until

from kettle.executor.grader import Grader
from kettle.executor.opening import open_executor
from kettle.executor.pool import Pool
from kettle.problems.arguments import problem_from
from kettle.records.job import Job, Settings
from kettle.records.result import Result


async def measure(pool: Pool, job: Job, singles: int, together: int) -> None:
    def copies(count: int) -> list[Job]:
        sources = (f"{job.solution}\n# {index}\n" for index in range(count))
        return [job.model_copy(update={"solution": source}) for source in sources]

    def report(how: str, results: list[Result]) -> float:
        mean_s = statistics.fmean(expect(result).spent.device_s for result in results)
        print(f"{job.problem.name}, {len(results)} {how}: {mean_s:.3f} s each on the device")
        return mean_s

    grader = Grader(pool)
    report("first", [await grader.run(job, Result)])
    single_s = report("one after another", [await grader.run(j, Result) for j in copies(singles)])
    if together:
        group_s = report("in a group", await grader.grade_many(copies(together)))
        print(f"The group takes {group_s / single_s:.2f} of the time.")


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("--files", nargs=2, type=Path, metavar=("PROBLEM", "SOLUTION"))
    parser.add_argument("--baseline", default="eager")
    parser.add_argument("--singles", type=int, default=16)
    parser.add_argument("--together", type=int, default=16)
    options = parser.parse_args()
    problem, source = masked_sum_problem(), new_solution(options.device)
    if options.files:
        problem, source = problem_from(options.files[0]), options.files[1].read_text()
    settings = Settings(baselines=options.baseline.split(","))
    job = Job(task="evaluate", problem=problem, solution=source, settings=settings)
    with open_executor(options.device) as pool:
        work = measure(pool, job, options.singles, options.together)
        return int(not run_until(options.deadline, pool, work))


if __name__ == "__main__":
    sys.exit(main())
