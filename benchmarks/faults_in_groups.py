"""Whether the faults of faults.py fare the same in a group as one by one, under the same seed.

A group is one kernel with all its faults. Forward and backward faults are both graded, untimed.
"""

import sys
from collections import Counter
from collections.abc import Iterator

from common import Unexpected, command_line, outcome_of, run_until
from fault_injection.backward_family import make_backward_families
from fault_injection.family import make_families
from fault_injection.written import written_calls
from faults import FAULTS

from kettle.executor.grader import Grader
from kettle.executor.local import LocalExecutor
from kettle.records.job import Job, Limits, Problem, Settings
from kettle.records.result import Result

BACKWARD_FAULTS = 60


def groups(device: str, seed: int) -> Iterator[list[Job]]:
    def jobs(problem: Problem, sources: list[str], **more: object) -> list[Job]:
        settings = Settings(timing=False, seed=seed, limits=Limits(run_s=15), **more)
        return [
            Job(task="evaluate", problem=problem, solution=each, settings=settings)
            for each in sources
        ]

    for family in (
        *make_families(device, FAULTS[device], seed),
        *make_backward_families(device, BACKWARD_FAULTS, seed),
    ):
        sources = [family.solution(variant) for variant in family.variants]
        yield jobs(family.problem, sources, backward=family.backward)
    for call in (*written_calls(backward=False), *written_calls(backward=True)):
        sources = [call.solution(device, fault) for fault in (None, *call.faults())]
        yield jobs(call.problem, sources, backward=call.backward, precision=call.precision)


def compared(result: Result) -> tuple[object, ...]:
    trial = result.accuracy and result.accuracy.trials_run
    return outcome_of(result), trial, result.classic_pass, result.flags, result.message


async def measure(grader: Grader, device: str, seed: int) -> None:
    verdicts, differing = Counter(), 0
    for jobs in groups(device, seed):
        singly = [await grader.run(job, Result) for job in jobs]
        together = await grader.grade_many(jobs)
        verdicts.update(result.verdict for result in together)
        print(f"{jobs[0].problem.name}: {len(jobs)} solutions")
        for alone, joined in zip(map(compared, singly), map(compared, together), strict=True):
            if alone != joined:
                differing += 1
                print(f"    alone: {alone}\n    in the group: {joined}")
    print(f"{verdicts.total()} solutions: {dict(verdicts)}")
    if differing:
        raise Unexpected(f"{differing} results differ.")


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--judges", type=int, default=2)
    options = parser.parse_args()
    with LocalExecutor(options.device, options.judges) as executor:
        work = measure(Grader(executor), options.device, options.seed)
        return int(not run_until(options.deadline, executor, work))


if __name__ == "__main__":
    sys.exit(main())
