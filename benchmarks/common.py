"""What the benchmarks of the judge share."""

import argparse
import asyncio
import random
import sys
from collections.abc import Awaitable
from pathlib import Path

from kettle.executor.base import Executor
from kettle.records.job import Job, Problem, Settings
from kettle.records.result import Result

MASKED_SUM_FILE = Path(__file__).parent / "masked_sum" / "problem.py"


class Unexpected(Exception):
    """A verdict that would make the measurement meaningless."""


def command_line(description: str) -> argparse.ArgumentParser:
    sys.stdout.reconfigure(line_buffering=True)
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", required=True, choices=["cpu", "cuda"])
    parser.add_argument("--deadline", type=float, default=3600, help="for all grading, in seconds")
    return parser


def masked_sum_problem() -> Problem:
    return Problem(name="masked_sum", source=MASKED_SUM_FILE.read_text())


def new_constant() -> int:
    """Unseeded, so that no earlier run has left its build in the cache."""
    return random.randrange(10**6, 2 * 10**9)


def masked_sum_solution(device: str, host: int, kernel: int | str) -> str:
    """The constants change the host code and the kernel, and not the result."""
    source = MASKED_SUM_FILE.with_name(f"{device}.py").read_text()
    return source.replace("HOST_CONSTANT", str(host)).replace("KERNEL_CONSTANT", str(kernel))


def new_solution(device: str) -> str:
    return masked_sum_solution(device, new_constant(), new_constant())


async def evaluate(
    executor: Executor, problem: Problem, solution: str, **settings: object
) -> Result:
    chosen = Settings(**settings)
    return await executor.submit(
        Job(task="evaluate", problem=problem, solution=solution, settings=chosen)
    )


def outcome_of(result: Result) -> str:
    return f"{result.verdict}/{result.reason}" if result.reason else result.verdict


def expect(result: Result, verdict: str = "correct") -> Result:
    if result.verdict != verdict:
        raise Unexpected(f"Expected {verdict}, and got {outcome_of(result)}: {result.message}")
    return result


def run_until(deadline_s: float, executor: Executor, work: Awaitable[object]) -> bool:
    """Whether the work came to its end. What it printed before it was stopped still stands."""

    async def run() -> None:
        machine = await executor.machine()
        print(f"{machine.device.name}, torch {machine.versions['torch']}")
        await work

    try:
        asyncio.run(asyncio.wait_for(run(), deadline_s))
    except (TimeoutError, Unexpected) as error:
        print(str(error) or f"Stopped at the deadline of {deadline_s:.0f} s.")
        return False
    return True
