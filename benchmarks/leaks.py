"""Memory, descriptors and processes over many evaluations in a row on one judge.

Of every five solutions, two are correct and timed, one is wrong, one raises and one ends its
process. Such rounds are graded singly and as a group in turn, and the problem changes after every
thirty. The first row comes after two rounds, when all that is loaded lazily has been loaded.
"""

import asyncio
import contextlib
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from common import command_line, expect, masked_sum_problem, new_solution, run_until

from kettle.executor.grader import Grader
from kettle.executor.local import LocalExecutor
from kettle.records.job import Job, Settings
from kettle.records.result import Result

CALL = "extension.masked_sum(x)"
ROUND = (
    (CALL, "correct"),
    (f"{CALL} + 1", "incorrect"),
    (f"{CALL}[99]", "runtime_error"),
    ("__import__('os')._exit(1)", "runtime_error"),
    (f"({CALL})", "correct"),
)
ROUNDS_FOR_A_PROBLEM = 30
SETTLE_S = 5  # for the judge to end the last workers and start the next


def children_by_parent() -> dict[int, list[int]]:
    children = defaultdict(list)
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # it has just ended
            parent = int(stat.read_text(errors="replace").rpartition(")")[2].split()[1])
            children[parent].append(int(stat.parent.name))
    return children


def usage(process: int) -> str:
    status = Path(f"/proc/{process}/status").read_text()
    resident_kib, threads = (
        int(re.search(rf"{field}:\s+(\d+)", status)[1]) for field in ("VmRSS", "Threads")
    )
    descriptors = len(list(Path(f"/proc/{process}/fd").iterdir()))
    return f"{resident_kib / 1024:.1f} MiB, {descriptors} fds, {threads} threads"


def snapshot(device: str) -> str:
    children, family = children_by_parent(), [os.getpid()]
    for process in family:
        family += children[process]
    # Breadth first, so the front, its only judge and that judge's fork server lead.
    cells = [*map(usage, family[:3]), str(len(family)), "none"]
    if device == "cuda":
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader"]
        used = subprocess.run(query, capture_output=True, text=True, timeout=30).stdout
        cells[-1] = ", ".join(used.splitlines())
    return " | ".join(cells)


async def measure(executor: LocalExecutor, device: str, count: int, settings: Settings) -> None:
    problem, source, grader = masked_sum_problem(), new_solution(device), Grader(executor)
    print("| evaluations | front | judge | fork server | processes | GPU memory |")
    print("|---|---|---|---|---|---|")
    rounds = count // len(ROUND)
    for done in range(1, rounds + 1):
        text = f"{problem.source}# {done // ROUNDS_FOR_A_PROBLEM}\n"
        current = problem.model_copy(update={"source": text})
        sources = [source.replace(CALL, call) for call, _ in ROUND]
        jobs = [
            Job(task="evaluate", problem=current, solution=each, settings=settings)
            for each in sources
        ]
        if done % 2:
            results = [await grader.run(job, Result) for job in jobs]
        else:
            results = await grader.grade_many(jobs)
        for result, (_, verdict) in zip(results, ROUND, strict=True):
            expect(result, verdict)
        if done in (2, rounds) or done % max(rounds // 5, 2) == 0:
            await asyncio.sleep(SETTLE_S)
            print(f"| {done * len(ROUND)} | {snapshot(device)} |")


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("--evaluations", type=int, help="by default 1,000, or 100 on a GPU")
    parser.add_argument("--no-timing", action="store_true")
    options = parser.parse_args()
    count = options.evaluations or (1000 if options.device == "cpu" else 100)
    with LocalExecutor(options.device) as executor:
        work = measure(executor, options.device, count, Settings(timing=not options.no_timing))
        return int(not run_until(options.deadline, executor, work))


if __name__ == "__main__":
    sys.exit(main())
