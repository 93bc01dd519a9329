"""What an expert would measure before writing a kernel, for the model's prompt."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator

from kettle.agent.plan import Plan
from kettle.agent.providers.table import find_provider
from kettle.common.cache import make_key
from kettle.common.units import duration, figure, size
from kettle.executor.base import Executor, Progress
from kettle.executor.grader import Grader
from kettle.records.analysis import Profile
from kettle.records.description import DescribedWorkload, Description
from kettle.records.job import Inspection, Problem
from kettle.tools.compiled_reference import compile_reference, compiled_baselines, describe_time
from kettle.tools.device import describe_floor
from kettle.tools.phrases import METHODS, kernel_name
from kettle.tools.table import BENCHMARK, select_tools
from kettle.tools.workbench import Workbench

MOST_PARTS = 8


class Briefings:
    """A problem is measured once on a device, so that its episodes get the same prompt."""

    def __init__(self) -> None:
        self._known: dict[str, str] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def of(
        self, problem: Problem, plan: Plan, executor: Executor, progress: Progress | None
    ) -> str:
        """Empty where the model is to see no times, or reads no prompt."""
        provider = find_provider(plan.model.spec)
        if BENCHMARK not in select_tools(plan.tool_set) or (provider and not provider.is_paid):
            return ""
        device = (await executor.machine()).device.name
        key = make_key(problem, plan.settings, plan.hide_speedup, device)
        async with self._locks[key]:
            if key not in self._known:
                bench = Workbench(Grader(executor), problem, plan.settings, progress)
                self._known[key] = await _measure(bench, plan.hide_speedup)
            return self._known[key]


async def _measure(bench: Workbench, hide_speedup: bool) -> str:
    """What fails is left out. The episode's own jobs will meet that fault, and give the blame."""
    if bench.progress:
        bench.progress(f"measuring {bench.problem.name}")
    described = await bench.run_job("describe", "", Description)
    parts = ["\n".join(_workload(each)) for each in described.workloads]
    if parts and bench.settings.timing:
        inspection = Inspection(of_reference=True, counters=False)
        profile = await bench.run_job("profile", "", Profile, inspection)
        parts.append("\n".join(_reference(profile, hide_speedup)))
        # The episode's own timings then find these compiled.
        rows = [] if hide_speedup else compiled_baselines(bench.settings.baselines)
        times = [describe_time(await compile_reference(bench, row), row) for row in rows]
        parts.append("\n".join(filter(None, times)))
    return "\n\n".join(["## Measured on this device", *filter(None, parts)]) if parts else ""


def _workload(workload: DescribedWorkload) -> Iterator[str]:
    at = f' at the size "{workload.name}"' if workload.name else ""
    yield f"One draw of the inputs{at}:"
    yield from (f"- {each}" for each in workload.inputs)
    if floor := workload.floor:
        work = f" and {figure(floor.operations / 1e9)} GFLOP" if floor.operations else ""
        yield f"The floor for {size(floor.least_bytes)}{work} is {describe_floor(floor)}."


def _reference(profile: Profile, hide_speedup: bool) -> Iterator[str]:
    if profile.time_us is None or profile.method is None:
        return
    if not hide_speedup:
        yield f"Eager PyTorch takes {duration(profile.time_us)}, by {METHODS[profile.method]}."
    if total_us := sum(kernel.time_us for kernel in profile.kernels):
        yield "Where the reference spends its time:"
        for kernel in profile.kernels[:MOST_PARTS]:
            name = kernel_name(kernel.name)
            yield f"- {kernel.time_us / total_us:.0%} in {kernel.launches} run(s) of {name}"
