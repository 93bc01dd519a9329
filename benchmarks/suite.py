"""Measures the tuned solutions with kettle, and writes their section of docs/performance.md.

    python benchmarks/suite.py --device cuda
    python benchmarks/suite.py --device cpu

Each measurement is added to the results file as it arrives, and replaces an earlier one of the same
case on the same machine. The page is made from that file, so runs add up, and `--steps` with no
step only redraws it.
"""

import argparse
import asyncio
import sys
from pathlib import Path

from common import command_line, outcome_of, run_until
from suite_report import LAYERED, PROBLEMS, SIZES, Row, add_row, read_rows, section, write_page

from kettle.executor.local import LocalExecutor
from kettle.problems.catalog import find_problems, shipped_solution
from kettle.records.baselines import BASELINES
from kettle.records.job import Job, Problem, Settings
from kettle.records.options import read_names
from kettle.records.result import Result

HERE = Path(__file__).parent
STEPS = ("check", *SIZES, "sanitize")
BACKENDS = {"cuda": ("cuda", "triton"), "cpu": ("cpp",)}
# Appended to a problem, this keeps its inputs and asks only for a copy of the first.
COPY_MODEL = """
class Model(nn.Module):
    def forward(self, x, *rest):
        return x.clone()

del least_bytes
"""


def figures_of(result: Result) -> dict[str, object]:
    figures = {
        "outcome": outcome_of(result),
        "message": "" if result.verdict == "correct" else result.message,
        "flags": result.flags,
        "launches": result.launches and result.launches.solution,
    }
    if (timing := result.timing) is None:
        return figures
    return figures | {
        "time_us": timing.solution.median_us,
        "call_us": timing.solution.call_us,
        "eager_us": timing.reference.median_us,
        "eager_call_us": timing.reference.call_us,
        "compile_us": timing.compiled and timing.compiled.times.median_us,
        "autotune_us": timing.autotuned and timing.autotuned.times.median_us,
        "least_bytes": timing.floor and timing.floor.least_bytes,
        "copy_gb_s": timing.floor and timing.floor.ceilings.copy_gb_s,
    }


class Measurer:
    def __init__(self, executor: LocalExecutor, options: argparse.Namespace) -> None:
        self._executor = executor
        self._options = options

    async def run(self) -> None:
        cases = [
            (problem, backend, solution)
            for backend in self._options.backends or BACKENDS[self._options.device]
            for problem in find_problems("collectives")
            if Path(problem.name).name in self._options.problems
            and (solution := shipped_solution(problem, backend))
        ]
        # Matrix products take longest to autotune, so they start first.
        cases.sort(key=lambda case: Path(case[0].name).name not in LAYERED)
        for step in self._options.steps:
            if step == "check":
                settings = Settings(sizes=("awkward", "small"), timing=False)
                await asyncio.gather(*(self._grade(step, *case, settings) for case in cases))
            elif step == "sanitize":
                await asyncio.gather(*(self._sanitize(*c) for c in cases if c[1] == "cuda"))
            elif self._options.device == "cuda":  # they take turns on it, and compile meanwhile
                await asyncio.gather(*(self._time(step, *case) for case in cases))
            else:
                for case in cases:  # one at a time, so that nothing disturbs the clock
                    await self._time(step, *case)

    async def _time(self, size: str, problem: Problem, backend: str, solution: str) -> None:
        settings = Settings(sizes=(size,), baselines=self._options.baseline)
        await self._grade(size, problem, backend, solution, settings)
        if (size, backend) == ("small", "cuda") and Path(problem.name).name not in LAYERED:
            copying = problem.model_copy(update={"source": problem.source + COPY_MODEL})
            kernel = (HERE / "suite_copy.py").read_text()
            await self._grade(size, copying, "copy", kernel, Settings(sizes=(size,)))

    async def _grade(
        self, step: str, problem: Problem, backend: str, solution: str, settings: Settings
    ) -> None:
        job = Job(task="evaluate", problem=problem, solution=solution, settings=settings)
        await self._keep(step, problem, backend, **figures_of(await self._executor.submit(job)))

    async def _sanitize(self, problem: Problem, backend: str, solution: str) -> None:
        settings = Settings(sizes=("awkward",))
        job = Job(task="sanitize", problem=problem, solution=solution, settings=settings)
        found = await self._executor.submit(job)
        defects = [defect.message for run in found.runs for defect in run.defects]
        obstacles = [run.unfinished for run in found.runs if run.unfinished]
        obstacles += [found.failure.message] if found.failure else []
        outcome = "defects" if defects else "unfinished" if obstacles else "clean"
        message = "; ".join(defects + obstacles)
        await self._keep("sanitize", problem, backend, outcome=outcome, message=message)

    async def _keep(self, step: str, problem: Problem, backend: str, **figures: object) -> None:
        machine = await self._executor.machine()
        cores = f", {machine.device.cpu.cores} cores" if machine.device.cpu else ""
        row = Row(
            device=self._options.device,
            machine=f"{machine.device.name}{cores}, torch {machine.versions['torch']}",
            problem=Path(problem.name).name,
            backend=backend,
            step=step,
            **figures,
        )
        add_row(self._options.results, row, set(BASELINES) - {"eager", *self._options.baseline})
        times = f" {row.time_us:.2f} μs, eager {row.eager_us:.2f}" if row.time_us else ""
        times += f", autotuned {row.autotune_us:.2f}" if row.autotune_us else ""
        print(f"{step} {row.problem}.{backend}: {row.outcome}{times}", *row.flags, row.message)


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("--steps", nargs="*", choices=STEPS, default=STEPS)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=PROBLEMS)
    parser.add_argument("--backends", nargs="+", choices=["cuda", "triton", "cpp"])
    parser.add_argument("--baseline", type=read_names, default=BASELINES, metavar="NAME[,NAME]")
    parser.add_argument("--judges", type=int, default=2, help="jobs at a time")
    parser.add_argument("--results", type=Path, default=HERE / "suite_results.jsonl")
    parser.add_argument("--page", type=Path, default=HERE.parent / "docs" / "performance.md")
    options = parser.parse_args()
    if not set(options.baseline) <= set(BASELINES):
        parser.error(f"--baseline takes {', '.join(BASELINES)}")
    finished = True
    if options.steps:
        with LocalExecutor(options.device, options.judges) as executor:
            finished = run_until(options.deadline, executor, Measurer(executor, options).run())
    rows = read_rows(options.results)
    print(section(rows))
    write_page(options.page, rows)
    return 0 if finished and all(row.passed for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
