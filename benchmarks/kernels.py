"""Times the `core` solutions with kettle: at `large`, in bf16, forward and backward together.

    python benchmarks/kernels.py --device cuda --rivals FOLDER

FOLDER holds other people's solutions as NAME.py. Each is timed in the same rounds as ours, and is
not graded, so it may overwrite its inputs. The targets are for a GPU: 85 % of the copy rate, and
at most 3 % behind the faster of autotuned torch.compile and the rival.
"""

import argparse
import asyncio
import math
import sys
from pathlib import Path

from common import command_line, outcome_of, run_until

from kettle.executor.local import LocalExecutor
from kettle.problems.catalog import find_problem, shipped_solution
from kettle.problems.source import declared_value
from kettle.records.job import Job, Problem, Settings
from kettle.records.result import Timing

# How often the two passes must move a tensor with all the axes of `large`. kettle's own floor is
# lower, since it reads each tensor once, although backward must read again what forward saved.
MOVES = {
    "rms_norm": 2 + 3,
    "layer_norm": 2 + 3,
    "swiglu_gate": 3 + 5,
    "cross_entropy": 7 / 8 + 7 / 8 + 1,  # an eighth is padding, which is not read
    "rotary_query_key": 2 * (2 + 2) * (1 / 8 + 1 / 32),  # two halves; q and k each lack one axis
    "softmax": 2 + 3,
    "geglu_tanh_gate": 3 + 5,
    "rms_norm_residual": 4 + 4,
    "layer_norm_residual": 4 + 4,
    "geglu_gate": 3 + 5,
    "rotary_embedding": 2 * (2 + 2),
    "linear_cross_entropy": None,  # its matrix products decide
}
HEADER = """\
| problem | ours, μs | of the copy rate | eager | autotuned | rival | targets |
|---|---|---|---|---|---|---|"""


def copy_share(name: str, problem: Problem, timing: Timing) -> float | None:
    if MOVES[name] is None or timing.floor is None:
        return None
    elements = math.prod(declared_value(problem.source, "SIZES")["large"].values())
    copy_us = 2 * elements * MOVES[name] / timing.floor.ceilings.copy_gb_s / 1e3
    return copy_us / timing.solution.median_us


def judged(share: float | None, ours_us: float, others_us: list[float]) -> str:
    if share is None:
        return "none"
    if share < 0.85 or any(ours_us > 1.03 * other_us for other_us in others_us):
        return "**missed**"
    return "met" if others_us else "met where measured"


async def measure(executor: LocalExecutor, name: str, options: argparse.Namespace) -> bool:
    on_gpu = options.device == "cuda"
    problem = find_problem(f"core/{name}")
    if (solution := shipped_solution(problem, "triton" if on_gpu else "cpp")) is None:
        return True
    baselines = ("eager", "autotune") if on_gpu and MOVES[name] else ("eager",)
    settings = Settings(sizes=("large",), precision="bf16", backward=True, baselines=baselines)
    file = options.rivals and options.rivals / f"{name}.py"
    rival = file.read_text() if file and file.exists() else None
    job = Job(task="evaluate", problem=problem, solution=solution, start=rival, settings=settings)
    result = await executor.submit(job)
    if options.results:
        with options.results.open("a") as results:
            print(result.model_dump_json(), file=results)
    if (timing := result.timing) is None:
        print(f"| `{name}` | {outcome_of(result)}: {result.message} |")
        return False
    others_us = [other and other.times.median_us for other in (timing.autotuned, timing.start)]
    ours_us, share = timing.solution.median_us, copy_share(name, problem, timing)
    cells = [
        f"`{name}`",
        f"{ours_us:,.0f}",
        f"{100 * share:.0f} %" if share else "–",
        *(f"{us:,.0f}" if us else "–" for us in (timing.reference.median_us, *others_us)),
        judged(share if on_gpu else None, ours_us, [us for us in others_us if us]),
    ]
    print(f"| {' | '.join(cells)} |", *result.flags)
    return True


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("--problems", nargs="+", choices=MOVES, default=list(MOVES))
    parser.add_argument("--rivals", type=Path)
    parser.add_argument("--judges", type=int, default=1, help="jobs at a time")
    parser.add_argument("--results", type=Path, help="a file to add the whole results to")
    options = parser.parse_args()
    passed = []

    async def measure_all(executor: LocalExecutor) -> None:
        print(HEADER)
        jobs = (measure(executor, name, options) for name in options.problems)
        passed.extend(await asyncio.gather(*jobs))

    with LocalExecutor(options.device, options.judges) as executor:
        finished = run_until(options.deadline, executor, measure_all(executor))
    return 0 if finished and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
